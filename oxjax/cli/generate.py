"""`generate`: text from a model, for one prompt or in a loop.

A text on a terminal, with each token's background showing how unsure the model was, and then how surprised.
"""

import argparse
import codecs
import contextlib
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from oxjax.cli.arguments import add_device, add_model, given, model_of
from oxjax.config.fields import build
from oxjax.console import printable
from oxjax.errors import UserError
from oxjax.inference.sampling import TokenScore
from oxjax.tokenizer import Tokenizer


def coloured(tokenizer: Tokenizer, scores: Sequence[TokenScore]) -> str:
    """Both measures are of the prediction for a token, so the first has neither."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    texts = [printable(decoder.decode(tokenizer.spellings[s.id], i == len(scores))) for i, s in enumerate(scores, 1)]
    entropies, losses = [s.entropy for s in scores], [None if s.logprob is None else -s.logprob for s in scores]
    return _shaded("Entropy", "red", texts, entropies) + "\n" + _shaded("Loss", "blue", texts, losses)


def _shaded(title: str, colour: str, texts: list[str], values: list[float | None]) -> str:
    known = [value for value in values if value is not None] or [0.0]
    low, high = min(known), max(known)

    def shade(text: str, value: float | None) -> str:
        if value is None:
            return text
        pale = round(255 - 175 * (value - low) / (high - low or 1))  # Black stays legible on the deepest.
        rgb = f"255;{pale};{pale}" if colour == "red" else f"{pale};{pale};255"
        return re.sub(".+", lambda line: f"\x1b[38;2;0;0;0m\x1b[48;2;{rgb}m{line[0]}\x1b[0m", text)

    return f"\n{title} in nats, from {low:.2f} (white) to {high:.2f} ({colour}):\n" + "".join(map(shade, texts, values))


if TYPE_CHECKING:
    from oxjax.inference.sampling import Sampler
    from oxjax.model.trained import TrainedModel
    from oxjax.tokenizer.chat import Messages

log = logging.getLogger(__name__)

SAMPLING = {
    "max_tokens": (int, "default: 100"),
    "temperature": (float, "0 is greedy (default: 0.7)"),
    "top_k": (int, "0 is off (default: 40)"),
    "top_p": (float, "1 is off (default: 0.9)"),
    "min_p": (float, "a share of the likeliest token's probability (default: 0)"),
    "repetition_penalty": (float, "on the tokens of prompt and answer; 1 is off (default: 1)"),
    "frequency_penalty": (float, "off a logit for each use in the answer (default: 0)"),
    "presence_penalty": (float, "off a logit for any use in the answer (default: 0)"),
    "seed": (int, "default: a new one each time"),
}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("generate", aliases=["inference"], help="continue a prompt, or chat")
    add_model(parser)
    parser.add_argument("--prompt", help="without it, each line of standard input is a prompt")
    text = "prompts are a user's turns (default: without --prompt, if the model has a chat template)"
    parser.add_argument("--chat", action=argparse.BooleanOptionalAction, help=text)
    parser.add_argument("--system", metavar="TEXT", help="chat, with this system message")
    for name, (kind, text) in SAMPLING.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N" if kind is int else "X", help=text)
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    parser.add_argument("--inspect", action="store_true", help="then colour each token by entropy and by loss")
    add_device(parser)
    parser.set_defaults(run=generate)


def decoding_model(args: argparse.Namespace) -> "TrainedModel":
    from oxjax.inference.engine import for_decoding

    return for_decoding(model_of(args))


def generate(args: argparse.Namespace) -> None:
    from oxjax.inference.sampling import Sampler

    if args.system is not None and args.chat is False:
        raise UserError("--system begins a chat: leave out --no-chat")
    sampler, model = build(Sampler, given(args, *SAMPLING, "stop")), decoding_model(args)
    by_default = args.prompt is None and model.tokenizer and model.tokenizer.chat_template
    chat = (args.system is not None or by_default) if args.chat is None else args.chat
    history = [] if args.system is None else [{"role": "system", "content": args.system}]
    typing = args.prompt is None and sys.stdin.isatty()
    for prompt in _prompts() if args.prompt is None else [args.prompt]:
        messages = [*history, {"role": "user", "content": prompt}]
        try:
            answer = _answer(model, messages if chat else prompt, sampler, args.inspect)
        except UserError as error:
            if not typing:
                raise
            log.warning("%s", error)
        else:
            history = [*messages, {"role": "assistant", "content": answer}] if chat else []


def _prompts() -> Iterator[str]:
    typing, count = sys.stdin.isatty(), 0
    if typing:
        log.info("Type a prompt. quit, Ctrl-C or Ctrl-D ends.")
    with contextlib.suppress(*[KeyboardInterrupt] * typing):
        while True:
            if typing:
                print("> ", end="", file=sys.stderr, flush=True)
            try:
                line = sys.stdin.readline()
            except UnicodeDecodeError:
                raise UserError(f"standard input is not valid {sys.stdin.encoding}") from None
            if not line:
                break
            if (prompt := line.removeprefix("\ufeff").rstrip("\r\n")).strip().lower() in ("quit", "exit"):
                return
            if prompt:
                count += 1
                yield prompt
    if not count and not typing:
        raise UserError("there is no prompt: give --prompt, or lines on standard input")


def _answer(model: "TrainedModel", prompt: "str | Messages", sampler: "Sampler", inspect: bool) -> str:
    from oxjax.inference.engine import run_request
    from oxjax.inference.generate import encode_prompt
    from oxjax.inference.request import Request

    show, answer, scores = printable if sys.stdout.isatty() else str, "", []
    request = Request(model, encode_prompt(model, prompt), sampler, top=0 if inspect else None, score_prompt=inspect)
    if isinstance(prompt, str):
        print(show(prompt), end="", flush=True)
    for update in run_request(model, request):
        print(show(update.text), end="", flush=True)
        answer += update.text
        scores += update.scores
    print(flush=True)
    if inspect and model.tokenizer:
        print(coloured(model.tokenizer, scores), flush=True)
    return answer

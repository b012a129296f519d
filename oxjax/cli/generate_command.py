"""`generate`: text from a model."""

import argparse
import logging
import sys
from collections.abc import Iterator
from typing import Any

import oxjax
from oxjax.cli.arguments import add_model, given, model_of
from oxjax.config.schema import DTYPES
from oxjax.console import printable
from oxjax.errors import UserError

log = logging.getLogger(__name__)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("generate", help="continue a prompt")
    add_model(parser)
    parser.add_argument("--prompt", help="without it, each line of standard input is a prompt")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="default: 100")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: 0.7)")
    parser.add_argument("--top-k", type=int, metavar="K", help="0 is off (default: 40)")
    parser.add_argument("--top-p", type=float, metavar="P", help="1 is off (default: 0.9)")
    parser.add_argument("--seed", type=int, metavar="N", help="default: a new one each time")
    parser.add_argument("--dtype", default="auto", choices=("auto", *DTYPES), help="the type to compute in")
    parser.set_defaults(run=generate)


def _prompts() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        log.info("Type a prompt. Ctrl-D ends.")
    while True:
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if prompt := line.removeprefix("\ufeff").rstrip("\r\n"):
            yield prompt


def generate(args: argparse.Namespace) -> None:
    model, settings = model_of(args, args.dtype), given(args, "max_tokens", "temperature", "top_k", "top_p", "seed")
    show, prompt = printable if sys.stdout.isatty() else str, None
    for prompt in _prompts() if args.prompt is None else [args.prompt]:
        pieces = oxjax.generate(model, prompt, **settings)
        print(show(prompt), end="", flush=True)
        for piece in pieces:
            print(show(piece), end="", flush=True)
        print()
    if prompt is None and not sys.stdin.isatty():
        raise UserError("there is no prompt: give --prompt, or lines on standard input")

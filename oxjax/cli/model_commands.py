"""The commands that take a trained model: `generate`, `evaluate` and `pack`."""

import argparse
import dataclasses
import json
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import oxjax
from oxjax.cli.arguments import add_model, model_of, model_path
from oxjax.cli.config_flags import READING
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

    parser = commands.add_parser("evaluate", help="loss, perplexity and bits per byte on some data")
    add_model(parser)
    parser.add_argument("-d", "--data", action="append", required=True, metavar="PATH", help="may be repeated")
    for name, flag in READING.items():
        parser.add_argument(name, metavar=flag.metavar, help=flag.help)
    parser.add_argument("--seq-len", type=int, metavar="N", help="tokens in a row (default: as in training)")
    parser.add_argument("--batch-size", type=int, metavar="N", help="rows at a time (default: 4)")
    parser.add_argument("--dtype", default="auto", choices=("auto", *DTYPES), help="the type to compute in")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=evaluate)

    parser = commands.add_parser("pack", help="write a checkpoint as a safetensors folder")
    add_model(parser)
    parser.add_argument("-o", "--output", metavar="DIR", help="default: export/ in the run folder")
    parser.add_argument("--dtype", default="float32", choices=DTYPES, help="of the stored weights (default: float32)")
    parser.set_defaults(run=pack)


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: vars(args)[name] for name in names if vars(args)[name] is not None}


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
    model, settings = model_of(args, args.dtype), _given(args, "max_tokens", "temperature", "top_k", "top_p", "seed")
    show, prompt = printable if sys.stdout.isatty() else str, None
    for prompt in _prompts() if args.prompt is None else [args.prompt]:
        pieces = oxjax.generate(model, prompt, **settings)
        print(show(prompt), end="", flush=True)
        for piece in pieces:
            print(show(piece), end="", flush=True)
        print()
    if prompt is None and not sys.stdin.isatty():
        raise UserError("there is no prompt: give --prompt, or lines on standard input")


def evaluate(args: argparse.Namespace) -> None:
    settings = _given(args, "seq_len", "batch_size", "split", "column", "separator")
    result = oxjax.evaluate(model_of(args, args.dtype), args.data, **settings)
    fields = dataclasses.asdict(result)
    lines = (f"{name:<15}{round(value, 4)}" for name, value in fields.items() if value is not None)
    print(json.dumps(fields) if args.json else "\n".join(lines))


def pack(args: argparse.Namespace) -> None:
    run = Path(model_path(args)).expanduser()
    model = model_of(args)
    if args.output is None and not (run / "checkpoints").is_dir():
        raise UserError(f"{run} is not a run folder: say where to write with --output")
    folder = oxjax.export(model, args.output or run / "export", dtype=args.dtype)
    log.info("Packed step %d in %s", model.step, args.dtype)
    print(printable(str(folder)))

"""`evaluate`: a model's scores."""

import argparse
import dataclasses
import json
from typing import Any

import oxjax
from oxjax.cli.arguments import add_model, given, model_of
from oxjax.cli.config_flags import READING
from oxjax.config.schema import DTYPES


def add_commands(commands: Any) -> None:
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


def evaluate(args: argparse.Namespace) -> None:
    settings = given(args, "seq_len", "batch_size", "split", "column", "separator")
    result = oxjax.evaluate(model_of(args, args.dtype), args.data, **settings)
    fields = dataclasses.asdict(result)
    lines = (f"{name:<15}{round(value, 4)}" for name, value in fields.items() if value is not None)
    print(json.dumps(fields) if args.json else "\n".join(lines))

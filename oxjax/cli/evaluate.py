"""`evaluate`: a model's scores on some data, or on lm-eval's tasks."""

import argparse
import dataclasses
import json
from typing import Any

import oxjax
from oxjax.cli.arguments import Once, add_device, add_model, given, model_of
from oxjax.cli.config_flags import READING
from oxjax.console import printable
from oxjax.errors import UserError, import_extra

OPTIONS = {"data": ("split", "column", "separator"), "tasks": ("limit", "num_fewshot", "include_path")}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("evaluate", help="loss, perplexity and bits per byte on some data, or lm-eval's tasks")
    add_model(parser)
    parser.add_argument("-d", "--data", action="append", metavar="PATH", help="may be repeated")
    for name, flag in READING.items():
        parser.add_argument(name, action=Once, metavar=flag.metavar, help=flag.help)
    parser.add_argument("--tasks", metavar="A,B", help="of lm-eval, such as hellaswag,piqa")
    parser.add_argument("--limit", type=int, metavar="N", help="examples of each task (default: all)")
    parser.add_argument(
        "--num-fewshot", type=int, metavar="N", help="solved examples before each (default: the task's)"
    )
    parser.add_argument("--include-path", metavar="DIR", help="a folder with task files of your own")
    text = "the most tokens that the model sees at once (default: as in training, or by an imported model's context)"
    parser.add_argument("--seq-len", type=int, metavar="N", help=text)
    parser.add_argument("--batch-size", type=int, metavar="N", help="rows at a time (default: 4; for tasks, by length)")
    add_device(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=evaluate)


def evaluate(args: argparse.Namespace) -> None:
    if not given(args, *OPTIONS):
        raise UserError("there is nothing to evaluate on: give --data PATH, or --tasks such as hellaswag,piqa")
    for source, options in OPTIONS.items():
        if not given(args, source) and (idle := given(args, *options)):
            raise UserError(f"--{next(iter(idle)).replace('_', '-')} has no meaning without --{source}")
    utils = None if args.tasks is None else import_extra("lm_eval.utils", "eval", "--tasks")

    model, fields, lines = model_of(args), {}, []
    data, tasks = (given(args, "seq_len", "batch_size", *options) for options in OPTIONS.values())
    if args.data:
        fields = dataclasses.asdict(oxjax.evaluate(model, args.data, **data))
        lines = [f"{name:<15}{round(value, 4)}" for name, value in fields.items() if value is not None]
    if utils:
        fields |= (scores := oxjax.evaluate_tasks(model, args.tasks, **tasks))
        lines.append(utils.make_table(scores).rstrip())
    print(json.dumps(fields, default=lambda number: number.item()) if args.json else printable("\n".join(lines)))

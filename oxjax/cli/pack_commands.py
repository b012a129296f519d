"""`pack`: a checkpoint as a folder that others can load."""

import argparse
import logging
from pathlib import Path
from typing import Any

import oxjax
from oxjax.cli.arguments import add_model, model_of, model_path
from oxjax.config.schema import DTYPES
from oxjax.console import printable
from oxjax.errors import UserError

log = logging.getLogger(__name__)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("pack", help="write a checkpoint as a safetensors folder")
    add_model(parser)
    parser.add_argument("-o", "--output", metavar="DIR", help="default: export/ in the run folder")
    parser.add_argument("--dtype", default="float32", choices=DTYPES, help="of the stored weights (default: float32)")
    parser.set_defaults(run=pack)


def pack(args: argparse.Namespace) -> None:
    run = Path(model_path(args)).expanduser()
    model = model_of(args)
    if args.output is None and not (run / "checkpoints").is_dir():
        raise UserError(f"{run} is not a run folder: say where to write with --output")
    folder = oxjax.export(model, args.output or run / "export", dtype=args.dtype)
    log.info("Packed step %d in %s", model.step, args.dtype)
    print(printable(str(folder)))

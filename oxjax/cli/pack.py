"""`pack`: a checkpoint as a folder that others can load."""

import argparse
import dataclasses
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import oxjax
from oxjax import files
from oxjax.cli import arguments
from oxjax.cli.arguments import PREFIX, add_model, only_one
from oxjax.config.fields import RepoId, build, convert
from oxjax.config.load import as_overrides
from oxjax.config.schema import ExportConfig
from oxjax.console import printable
from oxjax.errors import UserError

PACKED = Path("hf")  # Holds <user>/<name>.
SEARCHED = ("runs", "checkpoints")
log = logging.getLogger(__name__)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("pack", help="write a checkpoint as a folder that transformers loads")
    parser.epilog = f"{PREFIX}export.FIELD=VALUE changes one of the run's export settings."
    add_model(parser)
    add = parser.add_argument
    add("--checkpoint-dir", metavar="DIR", help="without MODEL, where to look for runs (default: runs, checkpoints)")
    add("-o", "--output", metavar="DIR", help="default: hf/USER/NAME, or with no user, export/ in the run folder")
    add("-n", "--name", help="of the model (default: export.model_name, or that of the run folder)")
    add("-u", "--username", metavar="USER", help="on the Hub (default: HF_USERNAME, also from .env)")
    add("--dtype", help="of the stored weights: float32, bfloat16 or float16 (default: the run's export.dtype)")
    add("--format", default="hf", help="hf, the layout of transformers, is the default and the only one")
    add("--verify", action="store_true", help="load the result in transformers, and compare (needs the extra `verify`)")
    parser.set_defaults(run=pack, takes_config=True)


def pack(args: argparse.Namespace) -> None:
    changes, source = _export_settings(args), _source(args)
    user = args.username or (None if args.output else arguments.hub_setting("HF_USERNAME"))
    is_run = files.is_run(Path(source).expanduser())
    if not (args.output or user or is_run):
        raise UserError(f"{source} is not a run folder: say where to write with --output or --username")

    from oxjax.formats import export, verify
    from oxjax.formats.model_card import history_of

    export.require_format(args.format)
    which = args.checkpoint or (_choose_checkpoint(Path(source).expanduser()) if is_run else None)
    model = oxjax.load_model(source, checkpoint=which, tokenizer=args.tokenizer)
    history = history_of(model).with_settings(changes)
    if not history.settings.model_name:
        history = history.with_settings({"model_name": Path(source).resolve().name.partition("@")[0] or None})
    if user:
        repo = convert(RepoId, f"{user}/{slug(history.settings.model_name or '')}", "USER/NAME")
        history = dataclasses.replace(history, repo=repo)
    target = Path(args.output or (PACKED / repo if user else Path(source, "export"))).expanduser()
    if args.verify:
        verify.require_verifiable(model, history.settings)
    export.write_export(model, target, history, args.format)
    log.info("Packed step %d in %s", model.step, history.settings.dtype)
    if args.verify:
        found = verify.verify(model, target, history.settings)
        ids = f", the same {found.text_tokens} ids for a text" if found.text_tokens else ""
        log.info("%s gives logits within %.1e%s, and the same greedy tokens", found.architecture, found.difference, ids)
    print(printable(str(target)))


def _export_settings(args: argparse.Namespace) -> dict[str, Any]:
    if others := [name for name in args.overrides if not name.startswith("export.")]:
        raise UserError(f"pack changes only the export's settings, so {PREFIX}{others[0]} has no meaning")
    flags = {name: x for name, x in (("model_name", args.name), ("dtype", args.dtype)) if x is not None}
    changes = {name.removeprefix("export."): x for name, x in as_overrides(args.overrides).items()}
    if twice := min(changes.keys() & flags.keys(), default=None):
        raise UserError(f"export.{twice} is set both by its short flag and by {PREFIX}export.{twice}: keep one")
    build(ExportConfig, changes | flags, "export.")  # A mistake is reported before the weights are read.
    return changes | flags


def _source(args: argparse.Namespace) -> str:
    if args.first is not None or args.model is not None:
        return only_one("MODEL or --checkpoint-dir", args.first, args.model, args.checkpoint_dir)
    places = [args.checkpoint_dir] if args.checkpoint_dir else SEARCHED
    if runs := [run for place in places for run in _runs_in(Path(place).expanduser())]:
        return str(arguments.one_of("run", runs))
    raise UserError(f"there is no run with a checkpoint in {' or '.join(places)}: give MODEL or --checkpoint-dir")


def _runs_in(place: Path) -> Iterator[Path]:
    for at, inside, _ in os.walk(place.parent if place.name == "checkpoints" and files.is_run(place.parent) else place):
        if files.is_run(Path(at)):
            inside.clear()
            yield from [Path(at)] * bool(files.saved_steps(Path(at, "checkpoints")))


def _choose_checkpoint(path: Path) -> str | None:
    from oxjax.storage.run_folder import RunFolder

    run = RunFolder(path)
    if not arguments.has_terminal() or not (latest := run.latest()):
        return None
    steps, best = files.saved_steps(run.checkpoints)[::-1], f"best, validation loss {latest.best_loss or 0:.3f}"
    marks = [(latest.step, "latest"), (latest.total_steps, "final"), (latest.best_step, best)]
    marks += [(step, "cpt") for step in latest.cpt_steps]
    lines = [", ".join([f"step {step}", *(mark for at, mark in marks if at == step)]) for step in steps]
    return str(steps[arguments.choose(f"Which checkpoint of {path}?", lines)])


def slug(name: str) -> str:
    """As the Hub allows it in a repository's name."""
    if not name.isascii() or not (slug := re.sub(r"[^\w.-]+|[.-]{2,}", "-", name)[:96].strip(".-")):
        raise UserError(f"{name!r} is no name for the Hub, which takes ASCII: use pack's --name or push's --repo")
    return slug

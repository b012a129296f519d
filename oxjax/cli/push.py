"""`push`: an export to the Hub."""

import argparse
import logging
from pathlib import Path
from typing import Any

from oxjax import files
from oxjax.cli import arguments
from oxjax.cli.arguments import only_one
from oxjax.cli.pack import PACKED, slug
from oxjax.config.fields import RepoId, convert
from oxjax.console import printable
from oxjax.errors import UserError

log = logging.getLogger(__name__)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("push", help="upload an export to the Hugging Face Hub")
    add = parser.add_argument
    add("first", nargs="?", metavar="MODEL", help="an export, a run, or USER/NAME under hf/ (default: look in hf/)")
    add("-m", "--model", help="MODEL, as a flag")
    add("--repo", metavar="OWNER/NAME", help="default: as the folder under hf/, or hub.repo, or USER/NAME")
    seen = parser.add_mutually_exclusive_group().add_argument
    seen("--private", action="store_true", default=None, help="only you see it (the default for a new repository)")
    seen("--public", action="store_false", dest="private", help="anyone sees it")
    add("-t", "--token", help="default: HF_TOKEN, also from .env, or the stored login")
    add("-y", "--yes", action="store_true", help="do not ask for confirmation")
    add("--create-repo", action="store_true", help="as in oxidizr: a missing repository is always created")
    parser.set_defaults(run=push)


def push(args: argparse.Namespace) -> None:
    folder = _export_to_push(args)
    asked = convert(RepoId | None, args.repo, "--repo")
    if not args.yes and not arguments.has_terminal():
        raise UserError("push asks before it uploads, and there is no terminal to ask on: give --yes")

    from oxjax.formats.export import published_files, upload_export
    from oxjax.formats.load import describe
    from oxjax.formats.model_card import read_history
    from oxjax.hub import require_token
    from oxjax.storage.store import HubStore
    from oxjax.storage.tensors import Tensors

    step, history, place = describe(folder).step, read_history(folder), folder.absolute()
    Tensors(folder)  # Refuses weights that are missing or cut short.
    token = require_token(args.token or arguments.hub_setting("HF_TOKEN"))
    packed = place.parent.parent.resolve() == PACKED.resolve() and not files.is_run(place.parent)
    repo = asked or ("/".join(place.parts[-2:]) if packed else history.repo)
    if not repo:
        name = slug(history.settings.model_name or (place.parent if files.is_run(place.parent) else place).name)
        repo = f"{arguments.hub_setting('HF_USERNAME') or HubStore(name, token).token_owner()}/{name}"
    store = HubStore(repo, token)
    existing = store.is_private()
    private = args.private is not False if existing is None else existing
    seen = "private" if private else "public"
    if args.private not in (None, private):
        raise UserError(
            f"{repo} exists and is {seen}: change that in its settings on the Hub, or choose another --repo"
        )

    sizes = [path.stat().st_size for path in published_files(folder).values()]
    plan = f"{len(sizes)} files ({sum(sizes) / 1e6:,.1f} MB) of {folder}"
    plan += f" to the {'new' if existing is None else 'existing'} {seen} repository {repo}"
    if not args.yes and arguments.ask(f"Upload {plan}? [y/N]").lower() not in ("y", "yes"):
        log.info("Nothing was uploaded")
        return
    log.info("Uploading %s", plan)
    store.create(private)
    upload_export(store, folder, f"Upload the model at step {step}")
    print(printable(store.address))


def _export_to_push(args: argparse.Namespace) -> Path:
    if args.first is None and args.model is None:
        if found := [folder for folder in PACKED.glob("*/[!.]*") if files.is_export(folder)]:
            return arguments.one_of("export", found)
        raise UserError(f"there is no export in {PACKED}/: give one as MODEL, or run `oxjax pack --username USER`")
    given = Path(only_one("MODEL", args.first, args.model)).expanduser()
    for folder in (given, given / "export", PACKED / given):
        if files.is_export(folder):
            return folder
    raise UserError(f"{given} is not an export, and holds none: `oxjax pack` writes one")

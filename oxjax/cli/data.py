"""The data steps, one at a time: `train-tokenizer`, `preprocess` and `inspect-dataset`."""

import argparse
import json
import logging
import os
import re
import sys
from pathlib import Path
from typing import Any

from oxjax.cli.config_flags import add_config, load, overrides_of
from oxjax.compat import krill
from oxjax.config.fields import RepoId, convert
from oxjax.config_loader import Loaded, Source
from oxjax.console import printable
from oxjax.errors import UserError
from oxjax.files import CONFIG_SUFFIXES, HUB_ID, is_hub_id, is_run, is_tokenizer_name, presets
from oxjax.hub import require_token
from oxjax.storage.store import HubStore

ABOUT_DATA = ("data.", "tokenizer.", "train.seq_len", "model.vocab_size", "init.path", "init.architecture")
SHOWN_TOKENS = 128  # Of a row.
log = logging.getLogger(__name__)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("train-tokenizer", help="train a tokenizer on a sample of the data")
    add_config(parser, "CONFIG|DATA", _about_data)
    parser.add_argument("-o", "--output", metavar="DIR", help="default: tokenizer.path, or else ./tokenizer")
    parser.add_argument("--force", action="store_true", help="replace another tokenizer in that folder")
    parser.add_argument("--push", action="store_true", help="also upload it, to --repo or to krill's tokenizer.hub_id")
    parser.add_argument("--repo", metavar="OWNER/NAME", help="the Hub repository for --push")
    parser.add_argument("--public", action="store_true", help="make a new repository public")
    parser.set_defaults(run=train_tokenizer)

    parser = commands.add_parser("preprocess", help="turn the data into token shards, or check and finish them")
    add_config(parser, "CONFIG|DATA", _about_data)
    parser.add_argument("-o", "--output", metavar="DIR", help="default: data.prepared, or else the cache")
    parser.add_argument("--shard", metavar="I/N", help="do only the I-th of N machines' shares, from 0")
    parser.add_argument("--force", action="store_true", help="replace shards that were made from something else")
    parser.set_defaults(run=preprocess)

    parser = commands.add_parser("inspect-dataset", help="counts, document lengths and the first rows' tokens")
    add_config(parser, "CONFIG|DATA", _about_data)
    parser.add_argument("--rows", type=int, metavar="N", help="rows to show the start of (default: 5)")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")
    parser.set_defaults(run=inspect_dataset)


def _about_data(field: str) -> bool:
    return field.startswith(ABOUT_DATA) and field != "data.prefetch"


def _load(args: argparse.Namespace, **more: str) -> Loaded:
    """With no CONFIG, every field has its default. The first argument may then be the data."""
    overrides, name, first = overrides_of(args), args.config, args.first
    if first and _is_data(first):
        if "data.paths" in overrides:
            raise UserError(f"{first} is data, and so is --data: give each path as --data")
        overrides["data.paths"] = [first]
    elif first and name:
        raise UserError(f"give one CONFIG, not {first} and {name}")
    elif not (name := name or first) and "data.paths" not in overrides:
        raise UserError("give a CONFIG, or --data")
    if twice := more.keys() & overrides.keys():
        raise UserError(f"--output and {twice.pop()} both name the folder: keep one")
    loaded = load(Source(name), args, overrides | more)
    if idle := [field for field in overrides if not _about_data(field)]:
        log.warning("%s has no effect on the data", ", ".join(idle))
    if not loaded.config.data.paths and loaded.translation.trainer:
        raise UserError(f"{name} names no data set: give --data")
    return loaded


def _is_data(name: str) -> bool:
    path = Path(name).expanduser()
    if name in presets() or path.suffix.lower() in CONFIG_SUFFIXES or is_run(path):
        return False
    return path.exists() or not re.fullmatch(r"[\w-]+", name)  # Otherwise a misspelt preset.


def train_tokenizer(args: argparse.Namespace) -> None:
    loaded = _load(args)
    config, name = loaded.config, args.output or loaded.config.tokenizer.path or "tokenizer"
    t = loaded.translation
    if t.trainer and is_hub_id(name) and not args.output and "tokenizer.path" not in t.overrides:
        if t.trainer != krill.NAME:
            raise UserError(
                f"{loaded.path} takes its tokenizer from the Hub: name a folder for a new one with --output"
            )
        name = str(krill.TOKENIZERS / name)
    folder = Path(name).expanduser()
    if folder.is_file() or folder.suffix in (".model", ".json") or is_tokenizer_name(name):
        raise UserError(f"a tokenizer is saved as a folder, and {name} cannot be one: name it with --output")
    store = _tokenizer_store(args, loaded)
    from oxjax.data import sources, vocabulary
    from oxjax.tokenizer import FILE_NAMES, Tokenizer

    found = sources.training_sources(config.data)
    tokenizer = vocabulary.trained_tokenizer(config, found, sources.validation_source(config.data, found))
    if tokenizer is None:
        raise UserError("the data holds token ids, and a tokenizer is trained on text")
    taken = any((folder / file).exists() for file in FILE_NAMES)
    if taken and not args.force and Tokenizer.load(folder).sha256 != tokenizer.sha256:
        raise UserError(f"{folder} holds another tokenizer: choose another --output, or give --force to replace it")
    vocabulary.with_template(tokenizer, config.tokenizer.chat_template).save(folder)
    log.info("Saved a tokenizer of %s tokens", f"{tokenizer.vocab_size:,}")
    if store:
        store.create(private=not args.public)
        saved = {file: folder / file for file in FILE_NAMES if (folder / file).exists()}
        store.commit(saved, FILE_NAMES, message="Upload the tokenizer")
        log.info("Uploaded it to %s", store.repo)
    print(printable(str(folder)))


def _tokenizer_store(args: argparse.Namespace, loaded: Loaded) -> HubStore | None:
    t = loaded.translation
    named = t.given.get("tokenizer.hub_id") if t.trainer == krill.NAME else None
    if not args.push:
        if args.repo or args.public:
            raise UserError("--repo and --public have no meaning without --push")
        if named and HUB_ID.fullmatch(named):
            log.info("Nothing is uploaded to %s without --push", named)
        return None
    if not (repo := args.repo or named):
        raise UserError("--push needs the repository to upload to: give --repo OWNER/NAME")
    return HubStore(convert(RepoId, repo, "--repo"), require_token())


def preprocess(args: argparse.Namespace) -> None:
    share = re.fullmatch(r"(\d+)/(\d+)", args.shard or "0/1")
    if not share or int(share[1]) >= int(share[2]):
        raise UserError(f"--shard {args.shard} must be I/N, with I from 0 to N - 1")
    if args.shard and args.force:
        raise UserError("--force would remove the other machines' shards: delete the folder before they start")
    loaded = _load(args, **({"data.prepared": args.output} if args.output else {}))
    _warn(loaded)
    from oxjax.data.corpus import prepare_share
    from oxjax.data.preprocess import Job

    if corpus := prepare_share(loaded.config, None, Job(int(share[1]), int(share[2]), args.force, verify=True)):
        log.info(
            "%s rows of %s tokens to train on, and %s tokens for validation",
            *(f"{n:,}" for n in (len(corpus.train), corpus.train.seq_len, corpus.held_out.num_tokens)),
        )
        for source in filter(None, [*corpus.sources, corpus.validation]):
            print(printable("\n".join(str(part.path) for part in source.parts)))


def inspect_dataset(args: argparse.Namespace) -> None:
    if args.rows is not None and (args.rows < 0 or args.json):
        raise UserError(f"--rows {args.rows} must be at least 0, and has no meaning with --json")
    _warn(loaded := _load(args))
    from oxjax.data.corpus import prepare_corpus
    from oxjax.tools import inspect

    facts = inspect.facts(corpus := prepare_corpus(loaded.config))
    if args.json:
        return print(json.dumps(facts))
    print(printable("\n".join(inspect.in_words(facts))))
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for source in corpus.sources:
        rows = source.dataset(corpus.train.seq_len)
        for i in range(min(len(rows), 5 if args.rows is None else args.rows)):
            ids = rows[i].tokens.tolist()
            shown = inspect.show_tokens(ids[:SHOWN_TOKENS], corpus.tokenizer, colour)
            print(f"\nRow {i} of {printable(source.name)}\n{shown}{' …' * (len(ids) > SHOWN_TOKENS)}")


def _warn(loaded: Loaded) -> None:
    """Of the command line's settings only. `train` names a foreign config's idle keys."""
    for notice in loaded.idle_overrides():
        log.warning("%s", notice)

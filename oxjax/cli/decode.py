"""`decode`: token ids, given or in files, as text."""

import argparse
import codecs
import io
import re
import sys
from collections.abc import Iterable
from typing import Any

from oxjax.config.schema import DataConfig
from oxjax.console import printable
from oxjax.errors import UserError


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("decode", help="token ids to text")
    text = "a file, a name such as gpt2, or a folder of a model or of shards"
    parser.add_argument("first", nargs="?", metavar="TOKENIZER", help=text)
    parser.add_argument("--tokenizer", "--vocab", "-m", "--model", help="TOKENIZER, as a flag")
    given = parser.add_mutually_exclusive_group()
    given.add_argument("--ids", metavar="1,2,3", help="without it or --data, they are read from standard input")
    given.add_argument("-d", "--data", metavar="PATH", help="a token file, or a folder of shards")
    parser.set_defaults(run=decode)


def decode(args: argparse.Namespace) -> None:
    """Special tokens are written by name, so that the documents can be told apart."""
    from oxjax.data import corpus, sources
    from oxjax.data.shards import Shards
    from oxjax.tokenizer import Tokenizer

    if args.first and args.tokenizer:
        raise UserError(f"give one TOKENIZER, not {args.first} and {args.tokenizer}")
    found = sources.training_sources(DataConfig(paths=(args.data,))) if args.data else []
    if found and found[0].inputs:
        raise UserError(f"--data {args.data} must be token files or shards: `oxjax preprocess` makes them")
    carried = (item.tokenizer() for source in found for item in source.items if isinstance(item, Shards))
    name = args.first or args.tokenizer
    if (tokenizer := Tokenizer.load(name) if name else next(carried, None)) is None:
        raise UserError("give the TOKENIZER that made the ids: a file, a model's folder, or a name such as gpt2")
    blocks: Iterable[list[int]]
    if found:
        stream = corpus.read_whole(found[0], DataConfig(), tokenizer, tokenizer.vocab_size).stream
        blocks = (ids.tolist() for ids in stream.blocks(len(stream)))
    else:
        blocks = [_ids(sys.stdin.read() if args.ids is None else args.ids, tokenizer.vocab_size)]
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():  # A file gets the text itself.
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    show, spellings = printable if sys.stdout.isatty() else str, tokenizer.spellings
    for i, text in enumerate(
        codecs.iterdecode((b"".join(spellings[x] for x in b) for b in blocks), "utf-8", "replace")
    ):
        print(show(text.removeprefix(" ") if tokenizer.adds_space and not i else text), end="")
    if not found or sys.stdout.isatty():
        print()


def _ids(text: str, vocab_size: int) -> list[int]:
    words = re.findall(r"[^\s,\[\]\ufeff]+", text)
    if bad := [word for word in words if not re.fullmatch("[0-9]{1,9}", word) or int(word) >= vocab_size]:
        raise UserError(f"{bad[0][:40]!r} is not a token id of this vocabulary, which has 0 to {vocab_size - 1}")
    if not words:
        raise UserError("there are no ids: give --ids, --data, or numbers on standard input")
    return list(map(int, words))

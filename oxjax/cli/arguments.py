"""What `pack` and `push` learn beyond their flags: answers on a terminal, and two names from `.env`.

What several commands share: the parser, `--config.a.b` overrides, and MODEL.
"""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import oxjax
from oxjax.config.fields import SPELLINGS, fields_of
from oxjax.config.schema import DTYPES, Config
from oxjax.console import printable
from oxjax.errors import UserError

if TYPE_CHECKING:
    from oxjax.model.trained import TrainedModel

PREFIX = "--config."
MODEL = "a run folder, a model's folder, a Hub id, or the config that trains it"
FLAG = re.compile(r"-[-A-Za-z]")  # Which a negative number is not.


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)  # An abbreviation would break when a flag is added.

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


class Once(argparse.Action):
    """For a flag that other commands let one repeat, so that the last value does not win in silence."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(args, self.dest) is not None:
            parser.error(f"{flag} is given twice, and here one value holds for all the data")
        setattr(args, self.dest, value)


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Takes out `--config.a.b=value` and `--config.a.b value`. With no value, the field is set to true."""
    rest, overrides, words = [], {}, list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith(PREFIX):
            rest.append(word)
            continue
        name, equals, value = word.removeprefix(PREFIX).partition("=")
        overrides[name] = value if equals else words.pop(0) if words and _is_value(words[0], name) else "true"
    return rest, overrides


def _is_value(word: str, field: str) -> bool:
    """After a switch, the next word may be the CONFIG."""
    known = fields_of(Config).get(field)
    return word.lower() in ("true", "false") if known and known.kind is bool else not FLAG.match(word)


def only_one(what: str, *given: str | None) -> str:
    values = [value for value in given if value is not None]
    if len(values) != 1:
        raise UserError(f"give one {what}" + (f", not {' and '.join(values)}" if values else ""))
    return values[0]


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", nargs="?", metavar="MODEL", help=MODEL)
    parser.add_argument("-m", "--model", help="MODEL, as a flag")
    text = "of a run: latest (default), best, final, cpt or a step"
    parser.add_argument("-c", "--checkpoint", metavar="WHICH", help=text)
    text = "for a model that carries none: a file, folder, Hub id or name such as llama3"
    parser.add_argument("--tokenizer", "--vocab", metavar="PATH", help=text)


def model_path(args: argparse.Namespace) -> str:
    from oxjax.formats.locate import resolve_model

    return resolve_model(only_one(f"MODEL: {MODEL}", args.first, args.model))


def model_of(args: argparse.Namespace) -> "TrainedModel":
    """By the flags of `add_model` and `add_device`."""
    if args.cpu:
        import jax

        jax.config.update("jax_platforms", "cpu")
    return oxjax.load_model(model_path(args), checkpoint=args.checkpoint, dtype=args.dtype, tokenizer=args.tokenizer)


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: vars(args)[name] for name in names if vars(args)[name] is not None}


def add_device(parser: argparse.ArgumentParser) -> None:
    def spelt_out(word: str) -> str:
        return SPELLINGS.get(word.lower(), word.lower())

    parser.add_argument("--dtype", default="auto", type=spelt_out, choices=("auto", *DTYPES), help="to compute in")
    parser.add_argument("--cpu", action="store_true", help="even if there is an accelerator")


def has_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty()) and sys.stderr.isatty()


def ask(question: str) -> str:
    print(printable(question), end=" ", file=sys.stderr, flush=True)
    if not (line := sys.stdin.readline()):
        print(file=sys.stderr)
        raise UserError("there was no answer, so nothing is done")
    return line.strip()


def choose(title: str, choices: Sequence[str]) -> int:
    """The index of the choice. The first is the default, and a single one is taken without asking."""
    if len(choices) == 1:
        return 0
    numbers = [str(number) for number in range(1, len(choices) + 1)]
    lines = [f"{number:>3}. {choice}" for number, choice in zip(numbers, choices, strict=True)]
    print(printable("\n".join([title, *lines])), file=sys.stderr)
    while (answer := ask(f"Choose 1 to {len(choices)} [1]:") or "1") not in numbers:
        pass
    return numbers.index(answer)


def one_of(what: str, folders: Sequence[Path]) -> Path:
    """Newest first."""
    folders = sorted(folders, key=lambda folder: (-folder.stat().st_mtime, folder))
    if folders[1:] and not has_terminal():
        shown = ", ".join([*map(str, folders[:5]), *["..."] * bool(folders[5:])])
        raise UserError(f"there is more than one {what} ({shown}): give one as MODEL")
    return folders[choose(f"Which {what}?", list(map(str, folders)))]


def hub_setting(name: Literal["HF_TOKEN", "HF_USERNAME"]) -> str | None:
    """From the environment, or else from `.env` in the working directory. Nothing else in that file has any effect."""
    from dotenv import dotenv_values

    try:
        value = os.environ.get(name) or dotenv_values(".env", encoding="utf-8-sig").get(name)
    except UnicodeDecodeError:
        raise UserError(".env is not UTF-8 text: save it as that") from None
    return (value or "").strip() or None

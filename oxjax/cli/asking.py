"""What `pack` and `push` learn beyond their flags: answers on a terminal, and two names from `.env`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from oxjax.console import printable
from oxjax.errors import UserError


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

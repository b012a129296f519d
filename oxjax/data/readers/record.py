"""What a reader yields, and which column of a record holds its text."""

import functools
import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from oxjax.errors import UserError

LIMIT = 1 << 25  # Characters in a record. A longer document streams, which only plain text can.
TOO_LONG = f"the record is longer than the limit of {LIMIT:,} characters"
IDS = "input_ids"
COLUMNS = ("text", "content", IDS)
log = logging.getLogger(__name__)


class Broken(NamedTuple):
    cause: str


class Record(NamedTuple):
    position: int  # Its first line, or its row, from 1.
    value: str | Iterator[str] | np.ndarray | Broken | None  # Text, text beyond LIMIT in parts, or token ids.


class NoColumnError(UserError):
    def __init__(self, where: object, names: Iterable[object], wanted: str | None) -> None:
        found = ", ".join(repr(str(name)[:40]) for name in list(names)[:12]) or "none"
        choices = repr(wanted) if wanted else f"{', '.join(COLUMNS[:-1])} or {COLUMNS[-1]}"
        super().__init__(f"{where} has no column {choices} (it has {found}): name the right one with --column")


def find_column(names: Iterable[str], wanted: str | None) -> str | None:
    """An exact match comes before one that differs in case or in the spaces around it."""
    names = list(names)
    for choice in [wanted] if wanted else COLUMNS:
        if alike := [name for name in names if name.strip().casefold() == choice.casefold()]:
            return choice if choice in alike else alike[0]
    return None


def value_of(cell: object, mask: object = None) -> str | np.ndarray | Broken | None:
    """`mask` is the `attention_mask` beside token ids, by which their padding is left out."""
    if cell is None or isinstance(cell, str):
        return cell
    if isinstance(cell, bytes):
        return cell.decode("utf-8", "surrogateescape")
    if isinstance(cell, list) and all(type(x) is int for x in cell):
        cell = np.array(cell, None if cell else int)
    if not isinstance(cell, np.ndarray) or cell.dtype.kind not in "iu":
        return Broken(f"the value is neither text nor a list of token ids, but of type {type(cell).__name__}")
    if mask is None:
        return cell
    fits = isinstance(mask, list | np.ndarray) and len(mask) == len(cell)
    return cell[np.asarray(mask, object) != 0] if fits else Broken("attention_mask does not match the token ids")


@functools.lru_cache(maxsize=1024)
def note_once(message: str, level: int = logging.INFO) -> None:
    """A file is read again after a tokenizer has been trained on it."""
    log.log(level, "%s", message)

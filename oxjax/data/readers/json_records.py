"""JSON Lines, and JSON: an array of records, an object around such an array, or one value after another."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oxjax.data.readers.decoding import blocks, lines
from oxjax.data.readers.record import LIMIT, TOO_LONG, Broken, NoColumnError, Record, find_column, value_of
from oxjax.errors import UserError

DECODER = json.JSONDecoder(strict=False)  # A raw tab in a string is unambiguous.
PADDING = " \t\ufeff\x1a"  # Files that were joined may have a byte-order mark on any line.
GAP = re.compile(rf"[\s,{PADDING}]*")
PATIENCE = 1000  # Records without the column, after which the file is taken to have none.


def read(path: Path, column: str | None) -> Iterator[Record]:
    texts = blocks(path)
    head = next(texts, "")
    spread = re.match(r"\s*(\[(?!\s*\d)|\{[ \t]*\n)", head)
    values = (_values if spread else _lines)(path, itertools.chain([head], texts))
    name = None
    names: dict[str, None] = {}  # The keys met while none was the column, in order.
    for count, (line, value) in enumerate(_unwrapped(values, column)):
        if isinstance(value, dict):
            key = name if name in value else find_column(value, name or column)
            if not (name := name or key):
                names |= dict.fromkeys(value)
                if names and count >= PATIENCE:
                    break
            yield Record(line, value_of(value[key], value.get("attention_mask")) if key else None)
        else:
            yield Record(line, value if isinstance(value, Broken) else value_of(value))
    if names and not name:
        raise NoColumnError(path, names, column)


def _unwrapped(values: Iterator[tuple[int, Any]], column: str | None) -> Iterator[tuple[int, Any]]:
    """A file's only value may be an object such as {"version": 1, "data": [...]}."""
    start = list(itertools.islice(values, 1))
    if start and isinstance(first := start[0][1], dict) and not find_column(first, column):
        lists = [x for x in first.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
        start += itertools.islice(values, 1)
        if len(start) == len(lists) == 1:
            start = [(start[0][0], value) for value in lists[0]]
    return itertools.chain(start, values)


def _lines(_: Path, texts: Iterator[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines(texts), 1):
        if line is None:
            yield number, Broken(TOO_LONG)
        elif line := line.strip(PADDING):
            try:
                value = DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                value = Broken(_complaint(error))
            yield number, value


def _values(path: Path, texts: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """The items of arrays, and any values outside them. Nothing after a fault can be found, so none is skipped."""
    text, at, line, inside, ended = "", 0, 1, False, False
    while True:
        start = end = GAP.match(text, at).end()  # type: ignore[union-attr]
        if text[start : start + 1] == ("]" if inside else "["):
            inside, end = not inside, start + 1
        elif start == len(text) and ended:
            if inside:
                raise UserError(f"{path}, line {line}: the JSON array is not closed, so the file is truncated")
            return
        else:
            try:
                value, end = DECODER.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                if ended or len(text) - start > LIMIT:
                    fault = getattr(error, "pos", start)
                    cut_off = not ended and (fault > len(text) - 10 or "Unterminated" in str(error))
                    where = line + text.count("\n", at, start if cut_off else fault)
                    raise UserError(f"{path}, line {where}: {TOO_LONG if cut_off else _complaint(error)}") from None
                more = list(itertools.islice(texts, 1 + (len(text) - start) // (1 << 20)))  # Doubles a long record.
                text, at, ended = "".join([text[at:], *more]), 0, not more
                continue
            yield line + text.count("\n", at, start), value
        line, at = line + text.count("\n", at, end), end


def _complaint(error: Exception) -> str:
    return f"not valid JSON ({getattr(error, 'msg', 'too deep or too large').removesuffix(' at')})"

"""Plain text of any size: one document, or many with a separator between them."""

import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from oxjax.data.readers.decoding import blocks
from oxjax.data.readers.record import LIMIT, Record, note_once

BLANK_LINES, USUAL_SEPARATOR = "blank-lines", "<|endoftext|>"
MARGIN = 1 << 12  # Characters held back at the end of a block, where a separator may have begun.
Part = tuple[tuple[int, int], str]  # The number and first line of a document, and some of its text.


def read(path: Path, separator: str | None) -> Iterator[Record]:
    parts = _split(path, separator) if separator else _whole(path)
    for (_, line), group in itertools.groupby(parts, lambda part: part[0]):
        texts, start, size = (text for _, text in group), [], 0
        for text in texts:
            start.append(text)
            if (size := size + len(text)) > LIMIT:
                yield Record(line, itertools.chain(start, texts))
                break
        else:
            if size or not separator:
                yield Record(line, "".join(start))


def _whole(path: Path) -> Iterator[Part]:
    for i, text in enumerate(blocks(path)):
        if not i and f"\n{USUAL_SEPARATOR}\n" in text:
            advice = f"give --separator '{USUAL_SEPARATOR}' if it ends a document"
            note_once(f"{path} is read as one document, but has lines of {USUAL_SEPARATOR}: {advice}", logging.WARNING)
        yield (0, 1), text


def _split(path: Path, separator: str) -> Iterator[Part]:
    """A separator takes the line end after it. One that has a line to itself also takes the line end before it."""
    blank, mark = separator == BLANK_LINES, re.escape(separator)
    pattern = re.compile(r"\n(?:[ \t]*\n)+" if blank else rf"\n{mark}[ \t]*(?:\n|\Z)|{mark}\n?")
    rest, line, document, by_line = "", 1, (0, 1), blank
    for i, block in enumerate(itertools.chain(blocks(path), [""])):
        rest += block
        start = len(rest) - len(rest.lstrip("\n")) if blank and not i else 0
        done, stop = 0, len(rest) - (MARGIN + len(separator) if block else 0)
        for match in pattern.finditer(rest, start):
            if match.end() > stop:
                stop = min(stop, match.start())
                break
            yield document, rest[start : match.start()]
            line += rest.count("\n", done, match.end())
            start = done = match.end()
            document, by_line = (document[0] + 1, line), match[0].startswith("\n")
        stop = max(start, stop)
        yield document, re.sub(r"\n\s*\Z", "", rest[start:]) if by_line and not block else rest[start:stop]
        line += rest.count("\n", done, stop)
        rest = rest[stop:]
    if not document[0] and not blank:
        note_once(f"{path} has no {separator!r}, and is read as one document", logging.WARNING)

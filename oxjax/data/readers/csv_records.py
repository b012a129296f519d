"""Tables as spreadsheets save them. The header is the first line that names the column, and it gives the delimiter."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

from oxjax.data.readers.decoding import blocks, lines
from oxjax.data.readers.record import IDS, LIMIT, TOO_LONG, Broken, NoColumnError, Record, find_column
from oxjax.errors import UserError

TITLE_LINES = 30  # The most that may stand above the header.


def read(path: Path, column: str | None, delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(max(LIMIT, csv.field_size_limit()))
    texts = _lines(path)
    above, delimiter, header, name = _header(path, texts, column, delimiter)
    if name.strip().lower() == IDS:
        raise UserError(f"{path} has token ids in a table of text: save them as JSON Lines or Parquet")
    spaced, index = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]), header.index(name)
    bare = [cell.lstrip() for cell in header]
    rows = csv.reader(texts, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        line = above + rows.line_num + 1
        try:
            row = next(rows, None)
        except csv.Error as error:
            if above + rows.line_num > line and "end of data" in str(error):  # It has taken all the later rows.
                raise UserError(f"{path}, line {line}: the quotes do not match by the end of the file") from None
            cause = f"the quotes do not match by line {above + rows.line_num}" if "expected" in str(error) else error
            yield Record(line, Broken(TOO_LONG if "limit" in str(error) else f"not valid CSV ({cause})"))
            continue
        if row is None:
            return
        if any(cell.strip() for cell in row[len(header) :]):
            yield Record(line, Broken(f"{len(row)} fields under a header of {len(header)}, so one lacks its quotes"))
        elif row and row not in (header, bare):  # Files that were joined repeat their header.
            yield Record(line, row[index] if index < len(row) else None)


def _lines(path: Path) -> Iterator[str]:
    for number, line in enumerate(lines(blocks(path)), 1):
        if line is None:
            raise UserError(f"{path}, line {number}: {TOO_LONG}")
        yield line.removeprefix("\ufeff").removesuffix("\x1a") + "\n"


def _header(path: Path, texts: Iterator[str], column: str | None, usual: str) -> tuple[int, str, list[str], str]:
    widest: list[str] = []
    for number, line in enumerate(itertools.islice(texts, TITLE_LINES + 1), 1):
        readings = {
            delimiter: next(csv.reader([line.rstrip("\n")], delimiter=delimiter)) for delimiter in usual + ",;\t|"
        }
        for delimiter, cells in sorted(readings.items(), key=lambda reading: -len(reading[1])):
            if name := find_column(cells, column):
                while not cells[-1].strip():
                    cells.pop()
                return number, delimiter, cells, name
        if len(widest) < 2:
            widest = max(widest, *readings.values(), key=len)
    raise NoColumnError(path, widest, column)

"""Hugging Face data sets, through `datasets`: a Hub id, a folder in a repository's layout, or one that it saved.

Parquet and Arrow, through pyarrow.

Tables as spreadsheets save them. The header is the first line that names the column, and it gives the delimiter.

JSON Lines, and JSON: an array of records, an object around such an array, or one value after another.

Plain text of any size: one document, or many with a separator between them.

From a file's bytes to its text in one pass, whatever its compression, encoding and line ends.

What a reader yields, and which column of a record holds its text.
"""

import bz2
import codecs
import contextlib
import csv
import functools
import gzip
import io
import itertools
import json
import logging
import lzma
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oxjax.errors import UserError, first_line, import_extra, suggest
from oxjax.files import HUB_ID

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


if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK = 1 << 20  # Bytes.
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
OPENERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # First, since it starts with UTF-16's.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Five bytes mean nothing in Windows-1252. Browsers read them as Latin-1 does.
WINDOWS_1252 = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        opener = next((opener for magic, opener in OPENERS.items() if re.match(magic, file.peek(8))), None)
        try:
            with opener(file) if opener else contextlib.nullcontext(file) as contents:
                yield contents
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if not opener or getattr(error, "errno", None):
                raise
            raise UserError(f"{path} cannot be decompressed, so it is truncated or damaged: {error}") from None


def encoding_of(head: bytes) -> str | None:
    """By a file's first bytes. "utf-8" may yet turn out to be Windows-1252, and None is no text."""
    if marked := next((name for mark, name in MARKS.items() if head.startswith(mark)), None):
        return marked
    if b"\0" not in head or len(re.findall(rb"[\0-\x08\x0e-\x1a]", head)) <= 1 + len(head) / 200:  # A stray NUL.
        return None if head.startswith(b"%PDF-") else "utf-8"
    for name, low, high in (("utf-16-le", head[::2], head[1::2]), ("utf-16-be", head[1::2], head[::2])):
        if len(high) >= 8 and high.count(0) > 0.8 * len(high) and len(re.findall(rb"[\t-~]", low)) > 0.8 * len(low):
            return name
    return None


def blocks(path: Path) -> Iterator[str]:
    """With \\n for line ends. Bytes that are not valid become lone surrogates, which spoil only their own record."""
    with open_bytes(path) as file:
        head, newlines = file.read(BLOCK), io.IncrementalNewlineDecoder(None, translate=True)
        encoding = encoding_of(head[:4096]) or "utf-8"
        raw = itertools.chain([head.removeprefix(codecs.BOM_UTF8)], iter(lambda: file.read(BLOCK), b""))
        texts = _eight_bit(path, raw) if encoding == "utf-8" else codecs.iterdecode(raw, encoding, "surrogatepass")
        try:
            yield from filter(None, map(newlines.decode, texts))
        except UnicodeDecodeError:
            raise UserError(f"{path} is not valid {encoding.upper()}: it is truncated or damaged") from None
        if last := newlines.decode("", final=True):
            yield last


def _eight_bit(path: Path, raw: Iterable[bytes]) -> Iterator[str]:
    """The first block that is not ASCII decides between UTF-8 and Windows-1252.

    Western text in one byte a character has few bytes above 127, and they hardly ever form UTF-8 by chance.
    """
    texts, line, size, high, stray = codecs.iterdecode(raw, "utf-8", "surrogateescape"), 1, 0, 0, 0
    for text in texts:
        size += len(text)
        if not text.isascii():
            first, data = not high, text.encode("utf-8", "surrogateescape")
            high += len(data) - len(data.decode("ascii", "ignore"))
            stray += len(data) - len(text.encode("utf-8", "ignore"))
            if first and stray < 0.98 * high:
                yield text
                yield from texts
                return
            at = line + text.count("\n", 0, re.search(r"[^\0-\x7f]", text).start())  # type: ignore[union-attr]
            if stray < 0.98 * high or high > max(1, 0.25 * size):
                raise UserError(f"{path}, line {at}: not valid UTF-8, nor plainly Windows-1252: save the file as UTF-8")
            if first:
                note_once(f"{path} is not UTF-8 (line {at}), and is read as Windows-1252")
            text = codecs.charmap_decode(data, "strict", WINDOWS_1252)[0]
        line += text.count("\n")
        yield text


def lines(texts: Iterable[str]) -> Iterator[str | None]:
    """Without their ends. None stands for a line beyond LIMIT, and comes before the rest of it is read."""
    start: list[str] = []
    size = 0
    for text in texts:
        first, *others = text.split("\n")
        if size <= LIMIT:
            start.append(first)
            if (size := size + len(first)) > LIMIT:
                start.clear()
                yield None
        if others:
            if size <= LIMIT:
                yield "".join(start)
            start = [others.pop()]
            size = len(start[0])
            yield from others
    if 0 < size <= LIMIT:
        yield "".join(start)


BLANK_LINES, USUAL_SEPARATOR = "blank-lines", "<|endoftext|>"
MARGIN = 1 << 12  # Characters held back at the end of a block, where a separator may have begun.
Part = tuple[tuple[int, int], str]  # The number and first line of a document, and some of its text.


def read_text(path: Path, separator: str | None) -> Iterator[Record]:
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


DECODER = json.JSONDecoder(strict=False)  # A raw tab in a string is unambiguous.
PADDING = " \t\ufeff\x1a"  # Files that were joined may have a byte-order mark on any line.
GAP = re.compile(rf"[\s,{PADDING}]*")
PATIENCE = 1000  # Records without the column, after which the file is taken to have none.


def read_json(path: Path, column: str | None) -> Iterator[Record]:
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


TITLE_LINES = 30  # The most that may stand above the header.


def read_csv(path: Path, column: str | None, delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(max(LIMIT, csv.field_size_limit()))
    texts = _csv_lines(path)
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


def _csv_lines(path: Path) -> Iterator[str]:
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


PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1\0", b"\xff\xff\xff\xff"  # How each begins.
ROWS = 256  # Taken at a time.


def read_table(path: Path, column: str | None) -> Iterator[Record]:
    arrow = import_extra("pyarrow", "datasets", f"reading {path}")
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open_bytes(path))
        if not hasattr(file, "raw"):  # Compressed as a whole, while both formats have their index at the end.
            compressed, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(compressed, file)
            file.seek(0)
        head = file.read(8)
        file.seek(0)
        try:
            if head.startswith((ARROW_FILE, ARROW_STREAM)):
                stream = head.startswith(ARROW_STREAM)
                reader = arrow.ipc.open_stream(file) if stream else arrow.ipc.open_file(file)
                names = columns(path, reader.schema.names, column)
                batches = reader if stream else map(reader.get_batch, range(reader.num_record_batches))
                batches = (batch.validate(full=True) or batch for batch in batches)  # Arrow trusts a file's offsets.
            else:
                parquet = import_extra("pyarrow.parquet", "datasets", f"reading {path}")
                reader = parquet.ParquetFile(
                    file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                )
                names = columns(path, reader.schema_arrow.names, column)
                batches = reader.iter_batches(ROWS, columns=names, use_threads=False)
            yield from records(batches, names)
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is truncated, damaged, or not Parquet or Arrow: {first_line(error)}") from None


def columns(where: object, names: Sequence[str], wanted: str | None) -> list[str]:
    """That of the text or ids, and then the mask, if any."""
    if not (name := find_column(names, wanted)):
        raise NoColumnError(where, names, wanted)
    if segments := next((x for x in names if x.lower().startswith("seg") and name == "input_ids"), None):
        message = f"{where}: the column {segments} is not read, and documents end at the end-of-text token"
        note_once(message, logging.WARNING)
    return [name, *{"attention_mask"}.intersection(names)]


def records(batches: Iterable[Any], names: Sequence[str]) -> Iterator[Record]:
    parts = (batch.slice(start, ROWS) for batch in batches for start in range(0, len(batch), ROWS))
    rows = (zip(*(_cells(part.column(name)) for name in names), strict=True) for part in parts)
    for number, row in enumerate(itertools.chain.from_iterable(rows), 1):
        yield Record(number, value_of(*row))


def _cells(column: Any) -> list[Any]:
    if "list<" in str(column.type):
        return list(column.to_numpy(zero_copy_only=False))
    try:
        return column.to_pylist()
    except UnicodeDecodeError:
        return column.cast("large_binary").to_pylist()


def is_saved(folder: Path) -> bool:
    saved = ("dataset_dict.json",), ("state.json", "dataset_info.json")
    return any(all((folder / name).is_file() for name in names) for names in saved)


def has_card(folder: Path) -> bool:
    """Whether its README.md says which files make up which split."""
    if not (card := folder / "README.md").is_file():
        return False
    front_matter = re.match(r"(?s)---\n.*?\n---", card.read_text("utf-8-sig", "replace"))
    return bool(front_matter and re.search(r"(?m)^(configs|dataset_info):", front_matter[0]))


def read_dataset(source: Path | str, split: str, column: str | None, streaming: bool) -> Iterator[Record]:
    """`source` is a folder, or a Hub id."""
    what = f"the data set {source}" if isinstance(source, Path) else f"{source} is not on disk, and as a Hub id it"
    datasets = import_extra("datasets", "datasets", what)
    if streaming and re.search(r"[\[+]", split):
        raise UserError(f"data.split={split!r} cannot be streamed: give a split's name, and data.max_documents")
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    try:
        rows = _open(datasets, source, split, streaming)
        names = columns(source, rows.column_names or list(next(iter(rows), ())), column)
        yield from records(rows.select_columns(names).with_format("arrow").iter(ROWS), names)
    except UserError:
        raise
    except Exception as error:  # Of `datasets`, the Hub, or the reader of some format.
        raise UserError(f"{what} cannot be read: {first_line(error.__cause__ or error)}") from None


def _open(datasets: Any, source: Path | str, split: str, streaming: bool) -> Any:
    if isinstance(source, str):
        parts = HUB_ID.fullmatch(source).groupdict()  # type: ignore[union-attr]
        return datasets.load_dataset(**parts, split=split, streaming=streaming)
    if not is_saved(source):
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Or it would report reading a local folder.
        return datasets.load_dataset(str(source.absolute()), split=split, streaming=streaming)
    saved = datasets.load_from_disk(str(source))
    splits = saved if isinstance(saved, dict) else {"train": saved}
    for name in re.findall(r"(?:^|\+)\s*([^\[+\s]+)", split):
        if name not in splits:
            raise UserError(f"the data set {source} has no split {name!r}: {suggest(name, splits)}")
    spans = datasets.ReadInstruction.from_spec(split).to_absolute({name: len(x) for name, x in splits.items()})
    return datasets.concatenate_datasets([splits[x.splitname].select(range(x.from_, x.to)) for x in spans])

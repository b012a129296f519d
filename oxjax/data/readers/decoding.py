"""From a file's bytes to its text in one pass, whatever its compression, encoding and line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from oxjax.data.readers.record import LIMIT, note_once
from oxjax.errors import UserError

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

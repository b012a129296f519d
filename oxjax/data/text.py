"""Reads a text file of any size, whatever its encoding and line ends."""

import codecs
import hashlib
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from oxjax.errors import UserError

log = logging.getLogger(__name__)

PIECE = 1 << 14  # Characters. SentencePiece slows down on longer texts.
BLOCK = 1 << 20  # Bytes.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # First, since it starts with UTF-16's.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
LAST_WORD_END = re.compile(r".*[^ ](?= )", re.DOTALL)


def _as_latin_1(error: Any) -> tuple[str, int]:
    """Five bytes mean nothing in Windows-1252. Browsers read them as Latin-1 does."""
    return error.object[error.start : error.end].decode("latin-1"), error.end


codecs.register_error("oxjax.latin-1", _as_latin_1)


class NotTextError(UserError):
    """A stray binary or blank file, which a folder may hold but a user would not name."""


@dataclass(frozen=True)
class TextFile:
    """One document."""

    path: Path
    encoding: str
    size: int
    sha256: str

    @classmethod
    def open(cls, path: Path) -> Self:
        """Checks the whole file, so that a fault near its end shows before any work is done."""
        with path.open("rb") as file:
            head = file.read(4096)
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        text = cls(path, _encoding(path, head), path.stat().st_size, digest)
        if all(piece.isspace() for piece in text.pieces()):
            raise NotTextError(f"{path} is empty")
        return text

    def pieces(self) -> Iterator[str]:
        """The text with \\n for line ends, cut before spaces, where no token can reach across the cut."""
        errors, rest = "oxjax.latin-1" if self.encoding == "cp1252" else "strict", ""
        with self.path.open(encoding=self.encoding, errors=errors) as file:
            while block := file.read(PIECE):
                if rest:
                    match = LAST_WORD_END.match(rest)
                    cut = match.end() if match else len(rest)
                    yield rest[:cut]
                    rest = rest[cut:]
                rest += block
        if rest:
            yield rest


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(BLOCK):
            yield block


def _first_bad_line(path: Path, encoding: str) -> int | None:
    line = 1
    try:
        for text in codecs.iterdecode(_blocks(path), encoding):
            line += text.count("\n")
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    return None


def _encoding(path: Path, head: bytes) -> str:
    encoding = next((name for mark, name in MARKS.items() if head.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in head:
        raise NotTextError(f"{path} is not text: give UTF-8 text, or tokens as .bin (uint32) or .u16.bin (uint16)")
    line = _first_bad_line(path, encoding)
    if line is None:
        return encoding
    # Western text in one byte a character has few bytes above 127, and they hardly ever form UTF-8 by chance.
    high = stray = 0
    for block in _blocks(path):
        ascii_bytes = len(block.decode("ascii", "ignore"))
        high += len(block) - ascii_bytes
        stray += len(block) - len(block.decode("utf-8", "ignore").encode())
    if encoding != "utf-8-sig" or stray < 0.98 * high or high > 0.25 * path.stat().st_size:
        name = encoding.removesuffix("-sig").upper()
        raise UserError(f"{path}, line {line}: not valid {name}, nor plainly Windows-1252: save the file as UTF-8")
    log.info("%s is not UTF-8 (line %d), and is read as Windows-1252", path, line)
    return "cp1252"

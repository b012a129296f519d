"""From records to documents: cleaned, each with its fate, and cut into pieces that a tokenizer can take."""

import contextlib
import hashlib
import itertools
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oxjax.config.schema import DataConfig
from oxjax.data.inputs import Input
from oxjax.data.readers.record import LIMIT, TOO_LONG, Broken, Record, note_once
from oxjax.errors import UserError

KEPT = "kept"
PIECE, LONGEST_PIECE = 1 << 14, 1 << 20  # Characters. SentencePiece slows down on longer texts.
WORD_GAP = re.compile(r" (?<=\S )(?=\S)")  # No token reaches from before such a space to after it.
PEEK = 64  # Rows of ids by which an input is taken for packed rows or for documents.
SHOWN = 5  # Skipped records that are named.


class Document(NamedTuple):
    data: str | Iterator[str] | np.ndarray
    fate: str  # KEPT, or the reason to drop it.
    packed: bool = False  # A row of ids that is not a document, but a stretch of a stream of them.


def documents(
    inputs: Sequence[Input], cfg: DataConfig, vocab_size: int | None = None, held_out: Sequence[Input] = ()
) -> Iterator[Document]:
    """In order, the dropped ones included. Any that also occurs in `held_out` is dropped."""
    with contextlib.closing(sqlite3.connect("")) as seen:  # A temporary table, which spills to disk as it grows.
        seen.execute("CREATE TABLE seen (digest PRIMARY KEY, fate) WITHOUT ROWID")
        add = "INSERT OR IGNORE INTO seen VALUES (?, ?)"
        seen.executemany(add, ((key, "validation") for key in map(_digest, _read(held_out, cfg, vocab_size)) if key))
        for document in _read(inputs, cfg, vocab_size):
            if (cfg.deduplicate or held_out) and (key := _digest(document)):
                if earlier := seen.execute("SELECT fate FROM seen WHERE digest = ?", [key]).fetchone():
                    document = document._replace(fate=earlier[0])
                elif cfg.deduplicate and not document.packed:
                    seen.execute(add, [key, "duplicate"])
            yield document


def _digest(document: Document) -> bytes | None:
    data = document.data
    if document.fate != KEPT or isinstance(data, Iterator):
        return None
    return hashlib.sha256(data.encode() if isinstance(data, str) else data.astype("<u4").tobytes()).digest()[:16]


def _read(inputs: Sequence[Input], cfg: DataConfig, vocab_size: int | None) -> Iterator[Document]:
    records = ((one, *marked) for one in inputs for marked in _with_packing(one.records(cfg)))
    skipped = 0
    for one, record, packed in itertools.islice(records, cfg.max_documents):
        line, value = record
        if isinstance(value, str):
            line, value = _checked(one, line, value, cfg.clean)
        elif isinstance(value, np.ndarray) and len(value) and vocab_size:
            worst = value.min() if value.min() < 0 else value.max()
            advice = "give the --tokenizer that made it, or set model.vocab_size"
            if not 0 <= worst < vocab_size:
                value = Broken(f"the token id {worst} is beyond the vocabulary of {vocab_size} ({advice})")

        if isinstance(value, Broken):
            fault = f"{one.at(line)}: {value.cause}"
            if not cfg.skip_broken:
                raise UserError(f"{fault}: mend it, or skip such records with --config.data.skip_broken")
            if (skipped := skipped + 1) <= SHOWN:
                note_once(f"Skipping {fault}")
            yield Document("", "broken")
        elif isinstance(value, Iterator):
            yield Document(_long(one, line, value, cfg.clean), KEPT)
        elif value is None or not len(value) or (isinstance(value, str) and value.isspace()):
            yield Document("", "empty")
        elif isinstance(value, str):
            text = value.strip() if cfg.clean else value
            yield Document(text, "min_chars" if len(text) < cfg.min_chars else KEPT)
        else:
            if cfg.clean or cfg.min_chars or cfg.parse_special:
                note_once("data.clean, data.min_chars and data.parse_special have no effect on rows of token ids")
            yield Document(value, KEPT, packed)


def _with_packing(records: Iterator[Record]) -> Iterator[tuple[Record, bool]]:
    """Rows of ids that are all of one length were packed already."""
    start = list(itertools.islice(records, 1))
    if start and isinstance(start[0].value, np.ndarray):
        start += itertools.islice(records, PEEK)
    lengths = [len(value) for _, value in start if isinstance(value, np.ndarray)]
    packed = len(lengths) > 1 and len(set(lengths[: max(2, len(lengths) - 1)])) == 1  # The last may be a remainder.
    return zip(itertools.chain(start, records), itertools.repeat(packed))


def _checked(one: Input, line: int, text: str, clean: bool) -> tuple[int, str | Broken]:
    if len(text) > LIMIT:
        return line, Broken(TOO_LONG)
    if text.isascii():
        return line, text
    try:
        text.encode()
    except UnicodeEncodeError as error:
        if clean:
            return line, text.encode(errors="ignore").decode()
        below = text.count("\n", 0, error.start) if one.kind == "text" else 0
        return line + below, Broken("not valid UTF-8 (data.clean would remove the bad characters)")
    return line, text


def _long(one: Input, line: int, parts: Iterable[str], clean: bool) -> Iterator[str]:
    """A document that is too long to hold. Its start is written before its end is read, so it cannot be skipped."""
    held, begun = "", False
    for part in parts:
        at, text = _checked(one, line, part, clean)
        if isinstance(text, Broken):
            raise UserError(f"{one.at(at)}: {text.cause}")
        line += text.count("\n")
        if clean:
            text = held + text if begun else text.lstrip()
            text, held, begun = (body := text.rstrip()), text[len(body) :], begun or bool(body)
        yield text


def pieces(text: str | Iterator[str]) -> Iterator[str]:
    """Cut between words, at places that depend on the text alone, so that any format gives the same ids."""
    rest, parts = "", iter([text] if isinstance(text, str) else text)
    for part in itertools.chain(parts, [None]):
        rest, start = rest + (part or ""), 0
        while len(rest) - start > (PIECE if part is None else LONGEST_PIECE):
            gap = WORD_GAP.search(rest, start + PIECE, start + LONGEST_PIECE)
            if (stop := gap.start() if gap else start + LONGEST_PIECE) >= len(rest):
                break
            yield rest[start:stop]
            start = stop
        rest = rest[start:]
    yield rest

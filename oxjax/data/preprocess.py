"""Writes a folder of shards: on one machine or several, and from where an earlier attempt stopped.

Every machine reads all the text, so all agree on duplicates and on where shards end. Each tokenizes only its own.

Documents to token ids, shard by shard. Where a shard ends depends only on the documents before it.

From records to documents: cleaned, each with its fate, and cut into pieces that a tokenizer can take.
"""

import collections
import contextlib
import hashlib
import itertools
import logging
import os
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oxjax import console, files
from oxjax.config.fields import SHARD_RECIPE, fields_with
from oxjax.config.schema import DataConfig
from oxjax.data import shards
from oxjax.data.readers import LIMIT, TOO_LONG, Broken, Record, note_once
from oxjax.data.shards import FORMAT_VERSION, MANIFEST, PROGRESS, Counts, Shards
from oxjax.data.sources import Input, identity, key_of
from oxjax.errors import UserError
from oxjax.tokenizer import Tokenizer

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


SHARD_BYTES = 1 << 26  # Of text. This much work is lost to a kill, and a shard's ids are held in memory.
BATCH_BYTES = (1 << 18) * min(32, os.cpu_count() or 1)
PIECE_COST = 64  # A batch of tiny pieces is as large as if each had this many more bytes.


class Piece(NamedTuple):
    shard: int
    data: str | np.ndarray
    size: int  # Bytes.
    first: bool  # Of its document.
    last: bool
    fate: str
    packed: bool
    long: bool  # Its document may span shards.


def document_pieces(stream: Iterable[Document], tokenizer: Tokenizer | None) -> Iterator[Piece]:
    shard = filled = 0
    for data, fate, packed in stream:
        long = isinstance(data, Iterator)
        parts: Iterable[tuple[Any, str | None]] = [(data, None)]
        if isinstance(data, Iterator) or (isinstance(data, str) and len(data) > PIECE):
            parts = itertools.pairwise(itertools.chain(pieces(data), [None]))
        for i, (part, following) in enumerate(parts):
            size = _size(part, tokenizer)
            if fate == KEPT:
                if filled >= SHARD_BYTES and (long or not i):
                    shard, filled = shard + 1, 0
                filled += size
            yield Piece(shard, part, size, not i, following is None, fate, packed, long)


def _size(data: str | np.ndarray, tokenizer: Tokenizer | None) -> int:
    """Ids count as the text that they stand for, so that they give the same shards."""
    if isinstance(data, str):
        return len(data if data.isascii() else data.encode())
    return max(1, int(tokenizer.byte_counts[data].sum())) if tokenizer else 4 * len(data)


def encode_pieces(
    stream: Iterable[Piece], tokenizer: Tokenizer | None, special: bool
) -> Iterator[tuple[Piece, np.ndarray]]:
    """The tokenizer's own threads work on two batches, so that they stay busy while the next one is read."""

    def encode(batch: list[Piece]) -> list[tuple[Piece, np.ndarray]]:
        texts = [(piece.data, piece.first) for piece in batch if isinstance(piece.data, str)]
        if tokenizer:
            skip = " " if tokenizer.adds_space else ""
            ids = iter(tokenizer.codec.encode([x if first else x.removeprefix(skip) for x, first in texts], special))
        elif any(text for text, _ in texts):
            raise UserError("the data has text beside token ids from an unknown tokenizer: give --tokenizer")
        else:
            ids = itertools.repeat(np.empty(0, int))
        return [(piece, next(ids) if isinstance(piece.data, str) else piece.data) for piece in batch]

    waiting: collections.deque[Future] = collections.deque()
    with ThreadPoolExecutor(2) as pool:
        for batch in _batches(stream):
            waiting.append(pool.submit(encode, batch))
            if len(waiting) > 2:
                yield from waiting.popleft().result()
        for future in waiting:
            yield from future.result()


def _batches(stream: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in stream:
        batch.append(piece)
        if (size := size + piece.size + PIECE_COST) >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def assemble(
    shard: Iterable[tuple[Piece, np.ndarray]], eos_id: int | None, min_tokens: int, dtype: str
) -> tuple[bytearray, Counts, int | None]:
    """A shard's bytes; its counts; and the length of its rows, if it holds only packed rows of one length.

    Dropped documents were tokenized too, to be counted. One that spans shards counts in the shard where it ends.
    """
    stored, data, start, lengths = np.dtype(dtype).newbyteorder("<"), bytearray(), 0, set()
    eos = b"" if eos_id is None else np.array(eos_id, stored).tobytes()
    counts: Counts = collections.defaultdict(lambda: {"documents": 0, "tokens": 0})
    for piece, ids in shard:
        data += ids.astype(stored).data
        if not piece.last:
            continue
        ended = piece.packed or (isinstance(piece.data, np.ndarray) and ids[-1] == eos_id)
        if not ended and (piece.size or not piece.first):
            data += eos
        tokens = (len(data) - start) // stored.itemsize
        short = piece.fate == KEPT and tokens < min_tokens and not piece.packed and not piece.long
        count = counts["min_tokens" if short else piece.fate]
        count["documents"] += 1
        count["tokens"] += tokens
        if short or piece.fate != KEPT:
            del data[start:]
        else:
            lengths.add(tokens if piece.packed else None)
        start = len(data)
    counts[KEPT]["tokens"] = len(data) // stored.itemsize
    return data, dict(counts), lengths.pop() if len(lengths) == 1 else None


# With the inputs and the tokenizer, these decide the shards.
# The settings that select the text. `min_tokens` acts later, so it does not affect the training of a tokenizer.
SETTINGS = tuple(name for name in fields_with(DataConfig, SHARD_RECIPE) if name != "min_tokens")
DIFFERENCES = {
    "tokenizer_sha256": "another tokenizer",
    "vocab_size": "another vocabulary size",
    "inputs_sha256": "other data",
    "validation_sha256": "other validation data",
}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    index: int = 0  # This machine makes the shards whose number is `index` modulo `machines`.
    machines: int = 1
    force: bool = False  # Replace shards that were made from something else.
    verify: bool = False  # Check the checksums of finished shards, and not only their sizes.


def settings_of(cfg: DataConfig, *more: str) -> dict[str, Any]:
    return {name: getattr(cfg, name) for name in (*SETTINGS, *more)}


@dataclass(frozen=True)
class Preprocessor:
    cfg: DataConfig
    tokenizer: Tokenizer | None
    vocab_size: int
    job: Job

    @property
    def dtype(self) -> str:
        return "uint16" if self.vocab_size <= 1 << 16 else "uint32"

    @property
    def eos_id(self) -> int | None:
        return self.tokenizer.eos_id if self.tokenizer else None

    def run(self, inputs: Sequence[Input], held_out: Sequence[Input], folder: Path | None) -> Shards | None:
        """Into `folder`, or else the cache. None if other machines have yet to finish."""
        recipe = {
            "tokenizer_sha256": self.tokenizer.sha256 if self.tokenizer else None,
            "vocab_size": self.vocab_size,
            "inputs_sha256": identity(inputs),
            "validation_sha256": identity(held_out) if held_out else None,
        } | settings_of(self.cfg, "min_tokens")
        folder = folder or files.cache_dir("tokens") / key_of(FORMAT_VERSION, recipe)[:32]
        if finished := _claim(folder, recipe, self.job):
            if self.tokenizer and self.job.verify and os.access(folder, os.W_OK):
                self.tokenizer.save(folder)  # No checksum covers its files, or its chat template.
            return finished
        name = f"{inputs[0].location}" + (f" and {len(inputs) - 1:,} more" if len(inputs) > 1 else "")
        log.info("Tokenizing %s", name)
        total = self._write_shards(documents(inputs, self.cfg, self.vocab_size, held_out), folder)
        records = [record for index in range(total) if (record := self._record(folder, index, verify=False))]
        if len(records) < total:
            log.info("%d of the %d shards in %s are done: the last machine completes it", len(records), total, folder)
            return None
        counts = _totals([record.pop("counts") for record in records])
        if not counts[KEPT]["tokens"]:
            shards.clear(folder)
            raise UserError(f"no document is left of {name}. {_account(counts)}")
        lengths = {record.pop("row_length") for record in records}
        manifest = {
            "kind": shards.KIND,
            "dtype": self.dtype,
            "tokenizer_sha256": recipe["tokenizer_sha256"],
            "eos_id": self.eos_id,
            "row_length": lengths.pop() if len(lengths) == 1 else None,
        }
        if self.tokenizer:
            self.tokenizer.save(folder)
        manifest |= {"recipe": recipe, "counts": counts, "shards": records}
        files.write_json(folder / MANIFEST, FORMAT_VERSION, manifest)
        log.info("%s", _account(counts))
        return Shards.open(folder)

    def _write_shards(self, stream: Iterable[Document], folder: Path) -> int:
        """Those of this machine that are not there yet. Gives the number of all shards."""
        job, ours = self.job, list[bool]()

        def to_do(meter: console.Meter) -> Iterator[Piece]:
            for piece in document_pieces(stream, self.tokenizer):
                meter.add(piece.size)
                if (index := piece.shard) == len(ours):
                    ours.append(index % job.machines == job.index and not self._record(folder, index, job.verify))
                if ours[index]:
                    yield piece

        with console.Meter("Read") as meter:
            encoded = encode_pieces(to_do(meter), self.tokenizer, self.cfg.parse_special)
            for index, some in itertools.groupby(encoded, lambda pair: pair[0].shard):
                data, counts, row_length = assemble(some, self.eos_id, self.cfg.min_tokens, self.dtype)
                files.write_bytes(folder / (name := shards.shard_name(index, self.dtype)), data)
                record = {"name": name, "tokens": counts[KEPT]["tokens"], "sha256": hashlib.sha256(data).hexdigest()}
                record |= {"counts": counts, "row_length": row_length}
                files.write_json(folder / PROGRESS / f"{index:05}.json", FORMAT_VERSION, record)
        return len(ours)

    def _record(self, folder: Path, index: int, verify: bool) -> dict[str, Any] | None:
        """Of a shard that is finished and whole."""
        path = folder / PROGRESS / f"{index:05}.json"
        record = files.read_json(path, FORMAT_VERSION) if path.exists() else None
        return record if record and shards.is_whole(folder, record, self.dtype, verify) else None


def _claim(folder: Path, recipe: dict[str, Any], job: Job) -> Shards | None:
    """Makes sure that `folder` is for this recipe, and gives its shards if all are there."""
    found = {path.name for path in folder.glob("*")} - {shards.VALIDATION}
    if folder.is_file() or (found and not shards.is_prepared(folder)):
        raise UserError(
            f"data.prepared={str(folder)!r} holds something other than oxjax's shards: name a new or empty folder, "
            "or give that one as --data if it holds token ids"
        )
    note, finished = folder / PROGRESS / "recipe.json", Shards.open(folder) if MANIFEST in found else None
    old = (
        finished.manifest["recipe"] if finished else files.read_json(note, FORMAT_VERSION) if note.exists() else recipe
    )
    if changed := [name for name in recipe if old.get(name) != recipe[name]]:
        if not job.force and (finished or any(folder.glob("*.bin"))):
            raise UserError(
                f"the shards in {folder} were made with {DIFFERENCES.get(changed[0], f'another data.{changed[0]}')}: "
                "replace them with `oxjax preprocess --force`, or name another folder as data.prepared"
            )
        shards.clear(folder)
    elif finished:
        if not (damaged := finished.damaged(job.verify)):
            return finished
        log.warning("%s is missing or damaged, and is made again", folder / damaged[0])
    note.parent.mkdir(parents=True, exist_ok=True)
    files.write_json(note, FORMAT_VERSION, recipe)
    return None


def _totals(parts: Sequence[Counts]) -> Counts:
    def total(*fates: str) -> dict[str, int]:
        counts = [part[fate] for part in parts for fate in fates if fate in part]
        return {unit: sum(count[unit] for count in counts) for unit in ("documents", "tokens")}

    fates = [KEPT, *sorted({fate for part in parts for fate in part} - {KEPT})]
    return {"read": total(*fates)} | {fate: total(fate) for fate in fates}


def _account(counts: Counts) -> str:
    def both(count: dict[str, int]) -> str:
        return f"{count['documents']:,} ({count['tokens']:,} tokens)"

    dropped = "".join(f"; {fate}: {both(count)}" for fate, count in counts.items() if fate not in ("read", KEPT))
    return f"Documents read: {both(counts['read'])}; kept: {both(counts[KEPT])}{dropped}"

"""Preprocessing: records are filtered into documents, tokenized in chunks, and written as shards.

Where a shard ends depends only on the documents before it. So several machines can share the work, and a killed job
can resume: each reads all the text, which settles duplicates and shard ends, but tokenizes only the shards it lacks.
"""

import collections
import contextlib
import hashlib
import itertools
import logging
import os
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
from oxjax.data.readers import MAX_RECORD, TOO_LONG, Broken, Record, log_once
from oxjax.data.shards import FORMAT_VERSION, MANIFEST, PROGRESS, Shards
from oxjax.data.sources import Input, cache_key, content_hash
from oxjax.errors import UserError
from oxjax.tokenizer import CHUNK, Tokenizer, chunks

RECIPE_FIELDS = fields_with(DataConfig, SHARD_RECIPE)
RECIPE_PARTS = {
    "tokenizer_sha256": "another tokenizer",
    "vocab_size": "another vocabulary size",
    "inputs_sha256": "other data",
    "validation_sha256": "other validation data",
}
PACKING_SAMPLE = 64  # So many records of ids show whether an input holds packed sequences or documents.
MAX_LOGGED_SKIPS = 5
SHARD_BYTES = 1 << 26  # Of text. A kill loses this much work, and a shard's ids are held in memory.
BATCH_BYTES = (1 << 18) * min(32, os.cpu_count() or 1)  # Of text, in one call of the tokenizer.
CHUNK_OVERHEAD = 64  # Bytes that each chunk adds to the size of a batch.
Counts = dict[str, dict[str, int]]  # The documents and tokens that were "read", "kept", or dropped for each reason.
log = logging.getLogger(__name__)


class Document(NamedTuple):
    data: str | Iterator[str] | np.ndarray  # A document that is too long for memory is streamed.
    drop_reason: str | None = None
    packed: bool = False  # The ids are a packed sequence, which gets no EOS.


class Chunk(NamedTuple):
    """The whole or a part of a document, on its way through the tokenizer."""

    document: Document
    data: str | np.ndarray
    size: int  # In bytes.
    shard: int
    first: bool
    last: bool


def documents(
    inputs: Sequence[Input], cfg: DataConfig, vocab_size: int | None = None, validation: Sequence[Input] = ()
) -> Iterator[Document]:
    """Yields all documents in order, with the reason to drop any that is filtered, repeated or also in `validation`."""
    with contextlib.closing(sqlite3.connect("")) as seen:  # A temporary database spills to disk as it grows.
        seen.execute("CREATE TABLE seen (digest PRIMARY KEY, reason) WITHOUT ROWID")
        add = "INSERT OR IGNORE INTO seen VALUES (?, ?)"
        seen.executemany(add, ((key, "validation") for key in map(_digest, _read(validation, cfg, vocab_size)) if key))
        for document in _read(inputs, cfg, vocab_size):
            if (cfg.deduplicate or validation) and (key := _digest(document)):
                if earlier := seen.execute("SELECT reason FROM seen WHERE digest = ?", [key]).fetchone():
                    document = document._replace(drop_reason=earlier[0])
                elif cfg.deduplicate and not document.packed:
                    seen.execute(add, [key, "duplicate"])
            yield document


def _digest(document: Document) -> bytes | None:
    data = document.data
    if document.drop_reason or isinstance(data, Iterator):
        return None
    return hashlib.sha256(data.encode() if isinstance(data, str) else data.astype("<u4").tobytes()).digest()[:16]


def _read(inputs: Sequence[Input], cfg: DataConfig, vocab_size: int | None) -> Iterator[Document]:
    records = ((one, *marked) for one in inputs for marked in _mark_packed(one.records(cfg)))
    skipped = 0
    for one, (line, value), packed in itertools.islice(records, cfg.max_documents):
        if isinstance(value, str):
            line, value = _check_text(one, line, value, cfg.clean)
        elif isinstance(value, np.ndarray) and len(value) and vocab_size:
            worst = value.min() if value.min() < 0 else value.max()
            if not 0 <= worst < vocab_size:
                value = Broken(f"the token id {worst} is beyond the vocabulary of {vocab_size} ({shards.VOCAB_ADVICE})")

        if isinstance(value, Broken):
            fault = f"{one.describe(line)}: {value.cause}"
            if not cfg.skip_broken:
                raise UserError(f"{fault}: fix it, or skip such records with --config.data.skip_broken")
            skipped += 1
            if skipped <= MAX_LOGGED_SKIPS:
                log_once(f"Skipping {fault}")
            yield Document("", "broken")
        elif isinstance(value, Iterator):
            yield Document(_check_stream(one, line, value, cfg.clean))
        elif value is None or not len(value) or (isinstance(value, str) and value.isspace()):
            yield Document("", "empty")
        elif isinstance(value, str):
            text = value.strip() if cfg.clean else value
            yield Document(text, "min_chars" if len(text) < cfg.min_chars else None)
        else:
            if cfg.clean or cfg.min_chars or cfg.parse_special:
                log_once("data.clean, data.min_chars and data.parse_special have no effect on token ids")
            yield Document(value, packed=packed)


def _mark_packed(records: Iterator[Record]) -> Iterator[tuple[Record, bool]]:
    """Takes records of ids that all have one length for packed sequences. The last may be a shorter remainder."""
    start = list(itertools.islice(records, 1))
    if start and isinstance(start[0].value, np.ndarray):
        start += itertools.islice(records, PACKING_SAMPLE)
    lengths = [len(value) for _, value in start if isinstance(value, np.ndarray)]
    packed = len(lengths) > 1 and len(set(lengths[: max(2, len(lengths) - 1)])) == 1
    return zip(itertools.chain(start, records), itertools.repeat(packed))


def _check_text(one: Input, line: int, text: str, clean: bool) -> tuple[int, str | Broken]:
    if len(text) > MAX_RECORD:
        return line, Broken(TOO_LONG)
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        if clean:
            return line, text.encode(errors="ignore").decode()
        if one.kind == "text":
            line += text.count("\n", 0, error.start)
        return line, Broken("not valid UTF-8 (data.clean would remove the bad characters)")
    return line, text


def _check_stream(one: Input, line: int, parts: Iterable[str], clean: bool) -> Iterator[str]:
    """Checks and cleans a streamed document. It cannot be skipped, as its start is written before its end is read."""
    trailing_space, begun = "", False
    for part in parts:
        fault_line, text = _check_text(one, line, part, clean)
        if isinstance(text, Broken):
            raise UserError(f"{one.describe(fault_line)}: {text.cause}")
        line += text.count("\n")
        if clean:
            whole = trailing_space + text if begun else text.lstrip()
            text = whole.rstrip()
            trailing_space = whole[len(text) :]
            begun = begun or bool(text)
        yield text


@dataclass(frozen=True)
class Job:
    index: int = 0  # This machine makes the shards whose number is `index` modulo `machines`.
    machines: int = 1
    force: bool = False  # Replace shards that were made from something else.
    verify: bool = False  # Check the checksums of finished shards, and not only their sizes.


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

    def run(self, inputs: Sequence[Input], validation: Sequence[Input], folder: Path | None) -> Shards | None:
        """Writes shards to `folder`, or else to the cache. Returns None while other machines have yet to finish."""
        # min_tokens comes last, because the order of the keys decides the name of the folder in the cache.
        recipe = {
            "tokenizer_sha256": self.tokenizer.sha256 if self.tokenizer else None,
            "vocab_size": self.vocab_size,
            "inputs_sha256": content_hash(inputs),
            "validation_sha256": content_hash(validation) if validation else None,
        } | {name: getattr(self.cfg, name) for name in sorted(RECIPE_FIELDS, key="min_tokens".__eq__)}
        folder = folder or files.cache_dir("tokens") / cache_key(FORMAT_VERSION, recipe)[:32]
        if finished := self._claim(folder, recipe):
            if self.tokenizer and self.job.verify and os.access(folder, os.W_OK):
                self.tokenizer.save(folder)  # No checksum covers its files, or its chat template.
            return finished
        name = f"{inputs[0].location}" + (f" and {len(inputs) - 1:,} more" if len(inputs) > 1 else "")
        log.info("Tokenizing %s", name)
        total = self._write_shards(documents(inputs, self.cfg, self.vocab_size, validation), folder)
        records = [record for index in range(total) if (record := self._finished_shard(folder, index, verify=False))]
        if len(records) < total:
            log.info("%d of the %d shards in %s are done: the last machine completes it", len(records), total, folder)
            return None
        counts = _sum_counts([record.pop("counts") for record in records])
        if not counts["kept"]["tokens"]:
            shards.clear(folder)
            raise UserError(f"no document is left of {name}. {_describe_counts(counts)}")
        lengths = {record.pop("row_length") for record in records}
        if self.tokenizer:
            self.tokenizer.save(folder)
        manifest = {"kind": shards.KIND, "dtype": self.dtype, "tokenizer_sha256": recipe["tokenizer_sha256"]}
        manifest |= {"eos_id": self.eos_id, "row_length": lengths.pop() if len(lengths) == 1 else None}
        manifest |= {"recipe": recipe, "counts": counts, "shards": records}
        files.write_json(folder / MANIFEST, FORMAT_VERSION, manifest)
        log.info("%s", _describe_counts(counts))
        return Shards.open(folder)

    def _claim(self, folder: Path, recipe: dict[str, Any]) -> Shards | None:
        """Makes sure that `folder` is for this recipe, and returns its shards if all are there."""
        found = {path.name for path in folder.glob("*")} - {shards.VALIDATION}
        if folder.is_file() or (found and not shards.is_prepared(folder)):
            raise UserError(
                f"data.prepared={str(folder)!r} holds something other than oxjax's shards: name a new or empty "
                "folder, or give that one as --data if it holds token ids"
            )
        recipe_file = folder / PROGRESS / "recipe.json"
        finished = Shards.open(folder) if MANIFEST in found else None
        if finished:
            old = finished.manifest["recipe"]
        else:
            old = files.read_json(recipe_file, FORMAT_VERSION) if recipe_file.exists() else recipe
        if changed := [RECIPE_PARTS.get(x, f"another data.{x}") for x in recipe if old.get(x) != recipe[x]]:
            if not self.job.force and (finished or any(folder.glob("*.bin"))):
                raise UserError(
                    f"the shards in {folder} were made with {changed[0]}: replace them with "
                    "`oxjax preprocess --force`, or name another folder as data.prepared"
                )
            shards.clear(folder)
        elif finished:
            damaged = finished.damaged(self.job.verify)
            if not damaged:
                return finished
            log.warning("%s is missing or damaged, and is made again", folder / damaged[0])
        recipe_file.parent.mkdir(parents=True, exist_ok=True)
        files.write_json(recipe_file, FORMAT_VERSION, recipe)
        return None

    def _finished_shard(self, folder: Path, index: int, verify: bool) -> dict[str, Any] | None:
        path = folder / PROGRESS / f"{index:05}.json"
        record = files.read_json(path, FORMAT_VERSION) if path.exists() else None
        return record if record and shards.is_intact(folder, record, self.dtype, verify) else None

    def _write_shards(self, stream: Iterable[Document], folder: Path) -> int:
        """Writes this machine's missing shards, and returns the number of all shards."""
        job = self.job
        to_write: list[bool] = []

        def our_chunks(meter: console.Meter) -> Iterator[Chunk]:
            for chunk in self._chunks(stream):
                meter.add(chunk.size)
                if chunk.shard == len(to_write):
                    ours = chunk.shard % job.machines == job.index
                    to_write.append(ours and not self._finished_shard(folder, chunk.shard, job.verify))
                if to_write[chunk.shard]:
                    yield chunk

        with console.Meter("Read") as meter:
            for index, encoded in itertools.groupby(self._encode(our_chunks(meter)), lambda pair: pair[0].shard):
                self._write_shard(folder, index, encoded)
        return len(to_write)

    def _chunks(self, stream: Iterable[Document]) -> Iterator[Chunk]:
        """Cuts documents into chunks and assigns each to a shard. Only a streamed document may span shards."""
        shard = filled = 0
        for document in stream:
            data = document.data
            parts: Iterable[tuple[Any, str | None]] = [(data, None)]
            if isinstance(data, Iterator) or (isinstance(data, str) and len(data) > CHUNK):
                parts = itertools.pairwise(itertools.chain(chunks(data), [None]))
            for i, (part, following) in enumerate(parts):
                if isinstance(part, str):
                    size = len(part if part.isascii() else part.encode())
                else:  # Ids count as the text that they stand for, so that both give the same shards.
                    size = max(1, int(self.tokenizer.byte_counts[part].sum())) if self.tokenizer else 4 * len(part)
                if not document.drop_reason:
                    if filled >= SHARD_BYTES and (i == 0 or isinstance(data, Iterator)):
                        shard, filled = shard + 1, 0
                    filled += size
                yield Chunk(document, part, size, shard, i == 0, following is None)

    def _encode(self, stream: Iterable[Chunk]) -> Iterator[tuple[Chunk, np.ndarray]]:
        """Keeps two batches in the tokenizer, so that its own threads stay busy while the next one is read."""
        pending: collections.deque[Future] = collections.deque()
        batch, size = [], 0
        with ThreadPoolExecutor(2) as pool:
            for chunk in stream:
                batch.append(chunk)
                size += chunk.size + CHUNK_OVERHEAD
                if size >= BATCH_BYTES:
                    pending.append(pool.submit(self._encode_batch, batch))
                    batch, size = [], 0
                    if len(pending) > 2:
                        yield from pending.popleft().result()
            for future in [*pending, pool.submit(self._encode_batch, batch)]:
                yield from future.result()

    def _encode_batch(self, batch: list[Chunk]) -> list[tuple[Chunk, np.ndarray]]:
        added = " " if self.tokenizer and self.tokenizer.adds_space else ""
        texts = [x.data if x.first else x.data.removeprefix(added) for x in batch if isinstance(x.data, str)]
        if self.tokenizer:
            ids = iter(self.tokenizer.codec.encode(texts, self.cfg.parse_special))
        elif any(texts):
            raise UserError("the data has text beside token ids from an unknown tokenizer: give --tokenizer")
        else:
            ids = itertools.repeat(np.empty(0, int))
        return [(chunk, next(ids) if isinstance(chunk.data, str) else chunk.data) for chunk in batch]

    def _write_shard(self, folder: Path, index: int, encoded: Iterable[tuple[Chunk, np.ndarray]]) -> None:
        """Writes the kept documents, each with an EOS, and counts all of them in the shard where they end."""
        dtype = np.dtype(self.dtype).newbyteorder("<")
        eos = b"" if self.eos_id is None else np.array(self.eos_id, dtype).tobytes()
        counts: Counts = collections.defaultdict(lambda: {"documents": 0, "tokens": 0})
        packed_lengths = set()
        data, start = bytearray(), 0
        for chunk, ids in encoded:
            data += ids.astype(dtype).data
            if not chunk.last:
                continue
            content, drop_reason, packed = chunk.document
            has_eos = isinstance(content, np.ndarray) and ids[-1] == self.eos_id
            if not packed and not has_eos and (chunk.size or not chunk.first):
                data += eos
            tokens = (len(data) - start) // dtype.itemsize
            if tokens < self.cfg.min_tokens and not packed and not isinstance(content, Iterator):
                drop_reason = drop_reason or "min_tokens"
            count = counts[drop_reason or "kept"]
            count["documents"] += 1
            count["tokens"] += tokens
            if drop_reason:
                del data[start:]
            else:
                packed_lengths.add(tokens if packed else None)
            start = len(data)
        counts["kept"]["tokens"] = len(data) // dtype.itemsize
        name = f"{index:05}.u16.bin" if self.dtype == "uint16" else f"{index:05}.bin"
        files.write_bytes(folder / name, data)
        record = {"name": name, "tokens": counts["kept"]["tokens"], "sha256": hashlib.sha256(data).hexdigest()}
        record |= {"counts": counts, "row_length": packed_lengths.pop() if len(packed_lengths) == 1 else None}
        files.write_json(folder / PROGRESS / f"{index:05}.json", FORMAT_VERSION, record)


def _sum_counts(parts: Sequence[Counts]) -> Counts:
    def total(*keys: str) -> dict[str, int]:
        counts = [part[key] for part in parts for key in keys if key in part]
        return {unit: sum(count[unit] for count in counts) for unit in ("documents", "tokens")}

    keys = ["kept", *sorted({key for part in parts for key in part} - {"kept"})]
    return {"read": total(*keys)} | {key: total(key) for key in keys}


def _describe_counts(counts: Counts) -> str:
    parts = (f"{key}: {count['documents']:,} ({count['tokens']:,} tokens)" for key, count in counts.items())
    return f"Documents {'; '.join(parts)}"

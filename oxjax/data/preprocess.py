"""Writes a folder of shards: on one machine or several, and from where an earlier attempt stopped.

Every machine reads all the text, so all agree on duplicates and on where shards end. Each tokenizes only its own.
"""

import hashlib
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oxjax import console, files
from oxjax.config.schema import DataConfig
from oxjax.data import encoding, shards
from oxjax.data.documents import KEPT, Document, documents
from oxjax.data.inputs import Input, identity, key_of
from oxjax.data.shards import FORMAT_VERSION, MANIFEST, PROGRESS, Counts, Shards
from oxjax.errors import UserError
from oxjax.tokenizer import Tokenizer

# With the inputs and the tokenizer, these decide the shards.
SETTINGS = ("separator", "max_documents", "skip_broken", "parse_special", "clean", "min_chars", "deduplicate")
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

        def to_do(meter: console.Meter) -> Iterator[encoding.Piece]:
            for piece in encoding.pieces(stream, self.tokenizer):
                meter.add(piece.size)
                if (index := piece.shard) == len(ours):
                    ours.append(index % job.machines == job.index and not self._record(folder, index, job.verify))
                if ours[index]:
                    yield piece

        with console.Meter("Read") as meter:
            encoded = encoding.encoded(to_do(meter), self.tokenizer, self.cfg.parse_special)
            for index, some in itertools.groupby(encoded, lambda pair: pair[0].shard):
                data, counts, row_length = encoding.assemble(some, self.eos_id, self.cfg.min_tokens, self.dtype)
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

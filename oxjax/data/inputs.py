"""The things that have to be preprocessed: files of text or records, and Hugging Face data sets."""

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from oxjax import files
from oxjax.config.schema import DataConfig
from oxjax.data.readers import csv_records, decoding, hub_datasets, json_records, tables, text
from oxjax.data.readers.record import Record
from oxjax.errors import UserError

FORMAT_VERSION = 1  # Of the remembered hashes.
KINDS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "tsv"}
KINDS |= dict.fromkeys((".parquet", ".arrow", ".feather"), "table")
SETTLED_SECONDS = 2  # A file that changed so lately could change again and keep its time stamp.


class StrayError(UserError):
    """A binary or blank file, which a folder may hold but a user would not name."""


@dataclass(frozen=True)
class Input:
    location: Path | str  # Text is a Hub id.
    kind: str  # "text", "dataset", or one of KINDS.
    column: str | None = None
    split: str | None = None
    members: tuple[Path, ...] = ()  # The files that it is made of.

    @classmethod
    def of_file(cls, path: Path, column: str | None = None) -> Self:
        """By the file's name and first bytes."""
        with decoding.open_bytes(path) as file:
            head = file.read(4096)
        name = Path(path.name.lower())
        suffix = Path(name.stem).suffix if name.suffix in decoding.COMPRESSED_SUFFIXES else name.suffix
        kind, encoding = KINDS.get(suffix, "text"), decoding.encoding_of(head)
        if suffix == ".bin":
            raise UserError(f"{path} is compressed, and token files are read in place: decompress it")
        if len(head) < 4096 and encoding and not head.decode(encoding, "replace").strip("\ufeff \t\r\n"):
            raise StrayError(f"{path} is empty")
        if head.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
        if not encoding and head.startswith((tables.PARQUET, tables.ARROW_FILE)):
            kind = "table"
        if not encoding and kind != "table":
            error = StrayError if kind == "text" else UserError
            raise error(f"{path} is not text, records, or tokens named .bin (uint32) or .u16.bin (uint16)")
        return cls(path, kind, column, members=(path,))

    def records(self, cfg: DataConfig) -> Iterator[Record]:
        if self.kind == "dataset":
            return hub_datasets.read(self.location, self.split or "train", self.column, cfg.streaming)
        path = Path(self.location)
        if self.kind == "text":
            return text.read(path, cfg.separator)
        if self.kind in ("csv", "tsv"):
            return csv_records.read(path, self.column, "," if self.kind == "csv" else "\t")
        return (tables if self.kind == "table" else json_records).read(path, self.column)

    def at(self, position: int) -> str:
        return f"{self.location}, {'row' if self.kind in ('table', 'dataset') else 'line'} {position}"


def key_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def identity(inputs: Sequence[Input]) -> str:
    """A hash of what they hold, wherever they lie. Files are hashed once, and known by size and time from then on."""
    paths = [path for one in inputs for path in one.members]
    stats = [path.stat() for path in paths]
    stamps = [(path.absolute(), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in zip(paths, stats, strict=True)]
    memo = files.cache_dir("hashes") / f"{key_of(stamps)[:32]}.json"
    if memo.exists():
        contents = files.read_json(memo, FORMAT_VERSION)["sha256"]
    else:
        settled = all(s.st_mtime < time.time() - SETTLED_SECONDS for s in stats)
        contents = key_of(*map(files.sha256, paths))
        if settled:
            files.write_json(memo, FORMAT_VERSION, {"sha256": contents})

    def layout(one: Input) -> object:  # A data set's file names decide its splits.
        inside = [path.relative_to(one.location).as_posix() for path in one.members if path != one.location]
        return one.kind, one.column, one.split, inside if one.members else one.location

    return key_of(contents, *map(layout, inputs))

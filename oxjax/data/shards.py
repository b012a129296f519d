"""Stored tokens: files of little-endian ids that are read in place, and folders of shards with their manifest."""

import bisect
import functools
import hashlib
import itertools
import os
import re
import struct
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from oxjax import files
from oxjax.errors import UserError
from oxjax.tokenizer import Tokenizer

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
KIND = "oxjax tokens"  # The manifest's mark, since other programs write a manifest.json too.
VALIDATION = "validation"  # The folder of the validation shards.
PROGRESS = ".progress"  # The folder of the recipe, and of a record for each finished shard.
PROBES, PROBE_TOKENS = 256, 1 << 14  # Opening a stream checks at most so many stretches of this length.
HEADER_BYTES = 1024  # Of llm.c's shards, which begin with a magic number, a version and their length.
LLM_C = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
NAMING = ".bin is uint32, .u16.bin is uint16"
VOCAB_ADVICE = "give the --tokenizer that made it, or set model.vocab_size"


@dataclass(frozen=True, eq=False)
class TokenFile:
    path: Path
    dtype: np.dtype
    length: int
    offset: int = 0  # Bytes before the first id.
    sha256: str | None = None  # Of a shard, from its manifest.

    @classmethod
    def open(cls, path: Path) -> Self:
        size = path.stat().st_size
        if size == 0:
            raise UserError(f"{path} is empty")
        with path.open("rb") as file:
            magic, version, length = struct.unpack("<3I", file.read(12).ljust(12, b"\0"))
        if any(magic == known for known, _ in LLM_C):
            if (magic, version) not in LLM_C:
                raise UserError(f"{path} is an llm.c shard of version {version}, which oxjax does not know")
            dtype = np.dtype(LLM_C[magic, version])
            if size != HEADER_BYTES + length * dtype.itemsize:
                raise UserError(f"{path} has {size:,} bytes, and its header says {length:,} tokens: it is truncated")
            return cls(path, dtype, length, HEADER_BYTES)
        dtype = np.dtype("<u2" if path.name.lower().endswith(".u16.bin") else "<u4")
        if size % dtype.itemsize:
            raise UserError(
                f"{path} has {size:,} bytes, which is no whole number of {dtype.name} ids: "
                f"it is truncated, or misnamed ({NAMING})"
            )
        return cls(path, dtype, size // dtype.itemsize)

    @classmethod
    def random(cls, vocab_size: int) -> Self:
        """Returns a million uniform ids, the same each time."""
        path = files.cache_dir("tokens") / f"random-{vocab_size}.bin"
        if not path.exists():
            files.write_bytes(path, np.random.RandomState(0).randint(vocab_size, size=10**6).astype("<u4").tobytes())
        return cls.open(path)

    def token_files(self) -> list[Self]:
        return [self]

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        size = (min(stop, self.length) - start) * self.dtype.itemsize
        data = _reader(self).read(self.offset + start * self.dtype.itemsize, size)
        if len(data) < size:
            raise UserError(f"{self.path} has become shorter since it was opened")
        ids = np.frombuffer(data, self.dtype)
        at = ids.argmax()
        if ids.item(at) >= vocab_size:
            width = ", or name the file .u16.bin if it is uint16" if ids[at] >= 1 << 20 else ""
            raise UserError(
                f"{self.path} has the token id {ids[at]} at position {start + at:,}, beyond the vocabulary of "
                f"{vocab_size}: {VOCAB_ADVICE}{width}"
            )
        return ids

    def probe(self, vocab_size: int, probes: int) -> str:
        """Checks evenly spaced stretches, and returns a digest of them by which the file is recognised."""
        digest = hashlib.sha256(str(self.length).encode())
        count = min(probes, -(-self.length // PROBE_TOKENS))
        for start in np.linspace(0, max(0, self.length - PROBE_TOKENS), count).astype(np.int64).tolist():
            ids = self.read(start, start + PROBE_TOKENS, vocab_size)
            # The upper half of a uint32 id is at most 4 in any vocabulary so far.
            if ids.itemsize == 2 and not start and len(ids) >= 32 and ids[1::2].max() <= 4 < np.median(ids[::2]):
                raise UserError(f"{self.path} has nearly 0 for every second id, so it seems to be uint32: {NAMING}")
            digest.update(ids.astype("<u4").tobytes())
        return digest.hexdigest()


class _Reader:
    """Reads with system calls, because the pages of a memory map would add to the process's size as a run goes on."""

    def __init__(self, file: TokenFile) -> None:
        self._file = file.path.open("rb", buffering=0)
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def read(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread"):  # Windows has none.
            return os.pread(self._file.fileno(), size, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


_reader = functools.lru_cache(maxsize=128)(_Reader)  # Each holds a file descriptor.


class TokenStream:
    """Joins token files. Every read is checked against the vocabulary, since an accelerator would not complain."""

    def __init__(self, token_files: Sequence[TokenFile], vocab_size: int) -> None:
        self._files = [file for file in token_files if file.length]
        self._vocab_size = vocab_size
        self._starts = [0, *itertools.accumulate(file.length for file in self._files)]
        digests = (f.sha256 or f.probe(vocab_size, -(-PROBES * f.length // len(self))) for f in self._files)
        self.fingerprint = hashlib.sha256("".join(digests).encode()).hexdigest()

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = []
        while start < stop:
            i = bisect.bisect_right(self._starts, start) - 1
            parts.append(self._files[i].read(start - self._starts[i], stop - self._starts[i], self._vocab_size))
            start += len(parts[-1])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def blocks(self, stop: int, size: int = 1 << 20) -> Iterator[np.ndarray]:
        return (self.read(start, min(start + size, stop)) for start in range(0, stop, size))


def is_prepared(folder: Path) -> bool:
    """Tells whether oxjax has put shards there, or has begun to."""
    if (folder / PROGRESS).is_dir():
        return True
    return (folder / MANIFEST).is_file() and f'"{KIND}"'.encode() in (folder / MANIFEST).read_bytes()


def is_intact(folder: Path, shard: dict[str, Any], dtype: str, verify: bool) -> bool:
    """Checks a shard's size, and with `verify` its checksum."""
    path = folder / shard["name"]
    fits = path.is_file() and path.stat().st_size == shard["tokens"] * np.dtype(dtype).itemsize
    return fits and (not verify or files.sha256(path) == shard["sha256"])


def clear(folder: Path) -> None:
    """Removes the shards, and nothing that a user has put beside them."""
    (folder / MANIFEST).unlink(missing_ok=True)
    for path in folder.glob("*.bin"):
        if re.fullmatch(r"\d{5}(\.u16)?\.bin", path.name):
            path.unlink()
    for path in (folder / PROGRESS).glob("*.json"):  # The folder stays, as the mark that the rest is oxjax's.
        path.unlink()


@dataclass(frozen=True, eq=False)
class Shards:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).is_file():
            raise UserError(f"the preprocessing in {folder} is not finished: repeat the command that began it")
        manifest = files.read_json(folder / MANIFEST, FORMAT_VERSION)
        if missing := {"recipe", "dtype", "tokenizer_sha256", "row_length", "counts", "shards"} - manifest.keys():
            raise UserError(f"{folder / MANIFEST} lacks {', '.join(sorted(missing))}")
        return cls(folder, manifest)

    def damaged(self, verify: bool) -> list[str]:
        shards, dtype = self.manifest["shards"], self.manifest["dtype"]
        return [shard["name"] for shard in shards if not is_intact(self.path, shard, dtype, verify)]

    def token_files(self) -> list[TokenFile]:
        dtype = np.dtype(self.manifest["dtype"]).newbyteorder("<")
        return [TokenFile(self.path / x["name"], dtype, x["tokens"], 0, x["sha256"]) for x in self.manifest["shards"]]

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self.path) if self.manifest["tokenizer_sha256"] else None

    def check(self, tokenizer: Tokenizer | None, verify: bool) -> None:
        if tokenizer and self.manifest["tokenizer_sha256"] not in (None, tokenizer.sha256):
            raise UserError(
                f"the shards in {self.path} were made with another tokenizer: preprocess the text again with this "
                f"one, or use theirs with --tokenizer {self.path}"
            )
        if damaged := self.damaged(verify):
            raise UserError(f"{self.path / damaged[0]} is missing or damaged: copy it again, or preprocess its text")

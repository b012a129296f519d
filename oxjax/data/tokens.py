"""Files of little-endian token ids, read in place, and several of them as one stream."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from oxjax.errors import UserError

PROBES, PROBE_TOKENS = 256, 1 << 14  # A file larger than this is sampled.


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype
    length: int

    @classmethod
    def open(cls, path: Path) -> Self:
        dtype, size = np.dtype("<u2" if path.name.lower().endswith(".u16.bin") else "<u4"), path.stat().st_size
        if not size:
            raise UserError(f"{path} is empty")
        if size % dtype.itemsize:
            raise UserError(
                f"{path} has {size:,} bytes, which is no whole number of {dtype.name} ids: "
                "it is truncated, or misnamed (.bin is uint32, .u16.bin is uint16)"
            )
        return cls(path, dtype, size // dtype.itemsize)

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        ids = _mapped(self)[start:stop]
        if ids.max() >= vocab_size:
            at = int(ids.argmax())
            width = ", or name the file .u16.bin if it is uint16" if ids[at] >= 1 << 20 else ""
            raise UserError(
                f"{self.path} has the token id {ids[at]} at position {start + at:,}, beyond the vocabulary of "
                f"{vocab_size}: give the --tokenizer that made it, or set model.vocab_size{width}"
            )
        return ids

    def probe(self, vocab_size: int) -> bytes:
        """Checks evenly spaced stretches, and gives a digest of them by which the file is known again."""
        digest = hashlib.sha256(str(self.length).encode())
        count = min(PROBES, -(-self.length // PROBE_TOKENS))
        for start in np.linspace(0, max(0, self.length - PROBE_TOKENS), count).astype(np.int64).tolist():
            digest.update(self.read(start, start + PROBE_TOKENS, vocab_size).astype("<u4").tobytes())
        return digest.digest()


@functools.lru_cache(maxsize=128)  # Each map holds a file descriptor.
def _mapped(file: TokenFile) -> np.ndarray:
    return np.asarray(np.memmap(file.path, file.dtype, "r"))


class TokenStream:
    """Token files end to end. Every read is checked against the vocabulary, since an accelerator would not complain."""

    def __init__(self, files: Sequence[TokenFile], vocab_size: int) -> None:
        _mapped.cache_clear()  # A file may have been replaced since an earlier run in this process.
        self._files, self._vocab_size = files, vocab_size
        self._starts = [0, *itertools.accumulate(file.length for file in files)]
        self.fingerprint = hashlib.sha256(b"".join(file.probe(vocab_size) for file in files)).hexdigest()

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = []
        while start < stop:
            i = bisect.bisect_right(self._starts, start) - 1
            parts.append(self._files[i].read(start - self._starts[i], stop - self._starts[i], self._vocab_size))
            start += len(parts[-1])
        return np.concatenate(parts).astype(np.int32)

"""A stream of tokens as rows, and several sources' rows as one set."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from oxjax.data.tokens import TokenStream


@dataclass(frozen=True)
class Rows:
    """Windows of `seq_len` + 1 tokens that overlap by one, so that each token after the first is a target once.

    Rows that were stored with `seq_len` tokens, or one more, stay as they are: the next may not continue them.
    """

    stream: TokenStream
    start: int
    stop: int
    seq_len: int
    stored: int | None = None  # The length of such rows.

    @classmethod
    def of(cls, stream: TokenStream, seq_len: int, row_length: int | None) -> Self:
        return cls(stream, 0, len(stream), seq_len, row_length if row_length in (seq_len, seq_len + 1) else None)

    def __len__(self) -> int:
        return self._count

    @functools.cached_property
    def _count(self) -> int:
        """The last row may be short."""
        return self.tokens // self.stored if self.stored else max(0, -(-(self.tokens - 1) // self.seq_len))

    def __getitem__(self, row: int) -> np.ndarray:
        if not 0 <= row < self._count:
            raise IndexError(row)
        first = self.start + row * (self.stored or self.seq_len)
        return self.stream.read(first, min(first + (self.stored or self.seq_len + 1), self.stop))

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    def split(self, held_out: int) -> tuple[Self, Self]:
        """The rest, and the last `held_out` tokens. Stored rows are not cut, so it may be a few more."""
        if self.stored:
            held_out = -(-held_out // self.seq_len) * self.stored
        cut = max(self.start, self.stop - held_out)
        return replace(self, stop=cut), replace(self, start=cut)

    def whole(self, most: int | None) -> Self:
        """Without a short last row, and with at most `most` rows."""
        step, overlap = self.stored or self.seq_len, 0 if self.stored else 1
        count = min(max(0, self.tokens - overlap) // step, most or len(self))
        return replace(self, stop=self.start + count * step + overlap * bool(count))


class RowSet:
    """Each source's rows in turn."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self.parts, self.seq_len = parts, parts[0].seq_len
        self.tokens = sum(part.tokens for part in parts)
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, row: int) -> np.ndarray:
        i = bisect.bisect_right(self._starts, row) - 1
        return self.parts[i][row - self._starts[i]]

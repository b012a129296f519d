"""A stream of tokens as rows, and several sources' rows as one set.

Rows of tokens as the model and the loss take them.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from oxjax.data.shards import TokenStream


class Batch(NamedTuple):
    tokens: Any  # [... T G] int32. An ordinary token is a bag of one.
    targets: Any  # [... T G] int32
    weights: Any  # [... T G] float32; 0 for padding and for a target in another document
    segment_ids: Any  # [... T] int32; 0 is padding

    def as_bags(self, size: int) -> "Batch":
        """Single tokens in the shape of bags, with the same loss: each fills its bag, and has one valid target."""
        copies = size // self.tokens.shape[-1]
        if copies == 1:
            return self
        weights = np.concatenate([self.weights, *[0 * self.weights] * (copies - 1)], axis=-1)
        return Batch(self.tokens.repeat(copies, -1), self.targets.repeat(copies, -1), weights, self.segment_ids)


def make_batch(rows: Sequence[np.ndarray], shape: tuple[int, ...], eos_id: int | None, bag_size: int = 1) -> Batch:
    """Fills `shape`, which ends with T, from rows of up to T + 1 tokens. A document ends with `eos_id`, if given.

    For bags of G tokens, G rows are joined into one, with a new document at each join.
    """
    length = shape[-1]
    tokens = np.zeros((math.prod(shape[:-1]), (length + 1) * bag_size), np.int32)
    filled = [0] * len(tokens)
    for i, row in enumerate(rows):
        line, part = divmod(i, bag_size)
        filled[line] = stop = part * length + len(row)
        tokens[line, part * length : stop] = row
    starts = np.zeros(tokens.shape, bool)
    starts[:, 1:] = tokens[:, :-1] == (-1 if eos_id is None else eos_id)
    starts[:, : length * bag_size : length] = True
    segments = starts.cumsum(1, np.int32) * (
        np.arange(tokens.shape[1], dtype=np.int32) < np.array(filled, np.int32)[:, None]
    )
    return from_bags(*(x.reshape(*shape[:-1], length + 1, bag_size) for x in (tokens, segments)))


def from_bags(tokens: np.ndarray, segments: np.ndarray) -> Batch:
    """Both are `[... T+1 G]`. A position is in the document of its bag's last token, and predicts those tokens of the
    next bag that are too (arXiv 2605.06546)."""
    own = segments[..., :-1, -1:]
    valid = (segments[..., 1:, :] == own) & (own != 0)
    return Batch(tokens[..., :-1, :], tokens[..., 1:, :], valid.astype(np.float32), own[..., 0])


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

"""Examples, the datasets that yield them, and the batches that the model and the loss take.

An example is a sequence of up to T + 1 tokens with its document boundaries and its loss mask. A batch has the first T
tokens as inputs and the last T as targets. Token superposition (arXiv 2605.06546) is a transform of such a batch.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from oxjax.data.shards import TokenStream


class Example(NamedTuple):
    tokens: np.ndarray  # [T + 1] or shorter.
    segment_ids: np.ndarray  # Numbers the documents in order, from 1.
    loss_mask: np.ndarray | None = None  # True for the tokens that are predicted. None means all of them.

    @classmethod
    def from_tokens(cls, tokens: np.ndarray, delimiter: int | None = None) -> Self:
        """Derives the document boundaries from a delimiter, which is the last token of each document."""
        if delimiter is None:
            return cls(tokens, np.ones(len(tokens), np.int32))
        starts = np.empty(len(tokens), np.int32)
        starts[0] = 1
        starts[1:] = tokens[:-1] == delimiter
        return cls(tokens, np.add.accumulate(starts, dtype=np.int32))


class Dataset(Protocol):
    """Training and validation read any object that has these members."""

    @property
    def seq_len(self) -> int: ...

    @property
    def num_tokens(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...


@dataclass(frozen=True)
class TokenDataset:
    """Cuts a token stream into windows of `seq_len` + 1 that overlap by one, so that each token is a target once.

    Sequences that were stored already packed are not cut anew, because the next one may not continue them.
    """

    stream: TokenStream
    start: int
    stop: int
    seq_len: int
    delimiter: int | None = None  # Without one, a whole sequence is one document.
    packed_length: int | None = None  # The length of packed sequences: `seq_len`, or one more.

    @property
    def num_tokens(self) -> int:
        return self.stop - self.start

    @functools.cached_property
    def _length(self) -> int:
        if self.packed_length:
            return self.num_tokens // self.packed_length
        return max(0, math.ceil((self.num_tokens - 1) / self.seq_len))  # The last sequence may be short.

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Example:
        if not 0 <= index < self._length:
            raise IndexError(index)
        start = self.start + index * (self.packed_length or self.seq_len)
        stop = min(start + (self.packed_length or self.seq_len + 1), self.stop)
        return Example.from_tokens(self.stream.read(start, stop), self.delimiter)

    def split(self, held_out: int) -> tuple[Self, Self]:
        """Splits off the last `held_out` tokens, rounded up to whole sequences if those are packed."""
        if self.packed_length:
            held_out = math.ceil(held_out / self.seq_len) * self.packed_length
        cut = max(self.start, self.stop - held_out)
        return replace(self, stop=cut), replace(self, start=cut)

    def full_sequences(self, limit: int | None = None) -> Self:
        """Drops a short last sequence, and keeps at most `limit` of the others."""
        stride = self.packed_length or self.seq_len
        overlap = 0 if self.packed_length else 1
        count = min(max(0, self.num_tokens - overlap) // stride, limit or len(self))
        return replace(self, stop=self.start + count * stride + overlap if count else self.start)


class ConcatDataset:
    """Joins one dataset for each source. The loader shuffles and weights the parts separately."""

    def __init__(self, parts: Sequence[Dataset]) -> None:
        self.parts = parts
        self.seq_len = parts[0].seq_len
        self.num_tokens = sum(part.num_tokens for part in parts)
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        part = bisect.bisect_right(self._starts, index) - 1
        return self.parts[part][index - self._starts[part]]


class Batch(NamedTuple):
    tokens: Any  # [... T G] int32. An ordinary token is a bag of one.
    targets: Any  # [... T G] int32
    loss_mask: Any  # [... T G] float32. It is 0 for padding, for a masked target and for one in another document.
    segment_ids: Any  # [... T] int32. Padding has 0.

    def as_bags(self, size: int) -> "Batch":
        """Gives single tokens the shape of bags, with the same loss: each fills its bag and has one valid target."""
        if self.tokens.shape[-1] == size:
            return self
        loss_mask = np.zeros((*self.segment_ids.shape, size), np.float32)
        loss_mask[..., :1] = self.loss_mask
        return Batch(self.tokens.repeat(size, -1), self.targets.repeat(size, -1), loss_mask, self.segment_ids)


def make_batch(examples: Sequence[Example], shape: tuple[int, ...]) -> Batch:
    """Stacks examples into a batch of `shape`, which ends with T. The space that they leave is padding."""
    padded_shape = (math.prod(shape[:-1]), shape[-1] + 1)
    tokens = np.zeros(padded_shape, np.int32)
    segment_ids = np.zeros(padded_shape, np.int32)
    mask = np.ones(padded_shape, bool)
    for i, example in enumerate(examples):
        length = len(example.tokens)
        tokens[i, :length] = example.tokens
        segment_ids[i, :length] = example.segment_ids
        if example.loss_mask is not None:
            mask[i, :length] = example.loss_mask
    tokens, segment_ids, mask = (x.reshape(*shape[:-1], -1) for x in (tokens, segment_ids, mask))
    inputs, targets = segment_ids[..., :-1], segment_ids[..., 1:]
    loss_mask = (mask[..., 1:] & (targets == inputs) & (inputs != 0)).astype(np.float32)
    return Batch(tokens[..., :-1, None], tokens[..., 1:, None], loss_mask[..., None], inputs)


def join_sequences(batch: Batch) -> Batch:
    """Joins the G sequences of a batch `[... G T]` into one of G·T tokens, with a new document at each join."""
    documents = batch.segment_ids.max(-1, keepdims=True)
    earlier = documents.cumsum(-2, np.int32) - documents
    segment_ids = np.where(batch.segment_ids != 0, batch.segment_ids + earlier, 0)
    targets, loss_mask = batch.targets.copy(), batch.loss_mask.copy()
    targets[..., :-1, -1, :] = batch.tokens[..., 1:, 0, :]
    loss_mask[..., :-1, -1, :] = 0
    shape = (*segment_ids.shape[:-2], -1)
    tokens, targets, loss_mask = (x.reshape(*shape, 1) for x in (batch.tokens, targets, loss_mask))
    return Batch(tokens, targets, loss_mask, segment_ids.reshape(shape))


def superpose(batch: Batch, bag_size: int) -> Batch:
    """Folds each `bag_size` consecutive tokens into one position.

    A position belongs to the document of its bag's last token, and predicts the next bag's tokens in that document.
    """
    shape = (*batch.segment_ids.shape[:-1], -1, bag_size)

    def next_bags(values: np.ndarray) -> np.ndarray:
        padding = np.zeros_like(values[..., : bag_size - 1])
        return np.concatenate([values[..., bag_size - 1 :], padding], -1).reshape(shape)

    segment_ids = batch.segment_ids.reshape(shape)[..., -1]
    loss_mask = next_bags(batch.loss_mask[..., 0]) * (next_bags(batch.segment_ids) == segment_ids[..., None])
    return Batch(batch.tokens.reshape(shape), next_bags(batch.targets[..., 0]), loss_mask, segment_ids)

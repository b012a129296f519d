"""Rows of tokens as the model and the loss take them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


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

"""Rows of tokens as the model and the loss take them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Batch(NamedTuple):
    tokens: Any  # [... T G] int32. G is 1: an ordinary token is a bag of one.
    targets: Any  # [... T G] int32
    weights: Any  # [... T G] float32; 0 for padding and for a target in another document
    segment_ids: Any  # [... T] int32; 0 is padding


def make_batch(rows: Sequence[np.ndarray], shape: tuple[int, ...], eos_id: int | None) -> Batch:
    """Fills `shape`, which ends with T, from rows of up to T + 1 tokens. A document ends with `eos_id`, if given."""
    tokens = np.zeros((np.prod(shape[:-1]), shape[-1] + 1), np.int32)
    segments = np.zeros_like(tokens)
    for i, row in enumerate(rows):
        ends = row == eos_id
        tokens[i, : len(row)], segments[i, : len(row)] = row, 1 + ends.cumsum() - ends
    valid = (segments[:, :-1] == segments[:, 1:]) & (segments[:, 1:] != 0)
    bags = (x.reshape(*shape, 1) for x in (tokens[:, :-1], tokens[:, 1:], valid.astype(np.float32)))
    return Batch(*bags, segments[:, :-1].reshape(shape))  # type: ignore[call-arg]

"""What the scans need of a sequence: where its documents start, and its chunks."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped


def starts(segment_ids: Int[Array, "B T"]) -> Bool[Array, "B T"]:
    """Returns whether each token is in another document than the one before it. The first token is not."""
    return jnp.diff(segment_ids, axis=1, prepend=segment_ids[:, :1]) != 0


def in_chunks(x: Shaped[Array, "B T ..."], size: int, **padding: Any) -> Shaped[Array, "B C L ..."]:
    """The last chunk is filled up as `jnp.pad` does it: by default with zeros."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * (x.ndim - 2), **padding)
    return x.reshape(len(x), -1, size, *x.shape[2:])

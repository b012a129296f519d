"""Rotary position embedding (arXiv 2104.09864): pair m of n channels turns by position · θ^(−2m/n)."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


class Scaling(NamedTuple):
    """Llama 3's (arXiv 2407.21783): pairs that turned little in the original context turn `factor` times slower."""

    factor: float
    original_len: int
    low_turns: float
    high_turns: float


def angles(
    positions: Int[Array, "B T"], channels: int, theta: float, scaling: Scaling | None = None
) -> Float[Array, "B T 1 M"]:
    """Always float32: bfloat16 cannot tell position 256 from 257."""
    rates = theta ** (-np.arange(0, channels, 2) / max(channels, 1))
    if scaling:
        turns = rates * scaling.original_len / (2 * np.pi)
        rates *= np.interp(turns, [scaling.low_turns, scaling.high_turns], [1 / scaling.factor, 1])
    return positions[..., None, None].astype(jnp.float32) * rates.astype(np.float32)


def rotate(
    x: Float[Array, "B T H K"], angle: Float[Array, "B T #H M"], pairing: Literal["half", "adjacent"]
) -> Float[Array, "B T H K"]:
    """Turns the first 2M channels. Pair m is (m, m + M) under half pairing and (2m, 2m + 1) under adjacent pairing.

    The result always has half pairing. Dot products of queries and keys do not depend on the order of channels.
    """
    m = angle.shape[-1]
    # The gradient of a split is one concatenation. That of slices is a sum of padded copies, which is much slower.
    pairs, rest = jnp.split(x.astype(jnp.float32), [2 * m], axis=-1)
    a, b = jnp.split(pairs, 2, -1) if pairing == "half" else jnp.unstack(pairs.reshape(*x.shape[:-1], m, 2), axis=-1)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1).astype(x.dtype)

"""Rotates pairs of channels, as RoPE (arXiv 2104.09864) and Mamba-3 do."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int


def angles(positions: Int[Array, "B T"], frequencies: ArrayLike | tuple[float, ...]) -> Float[Array, "B T 1 M"]:
    """The angles are always float32: bfloat16 cannot tell position 256 from 257."""
    return positions[..., None, None].astype(jnp.float32) * np.asarray(frequencies, np.float32)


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

"""y_t = silu(bias + Σ_i taps[W−1−i] x_{t−i}), over the i ≤ position_t, in float32: the specification."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

EPS = 1e-6


def short_conv(
    x: Float[Array, "B T H K"],
    taps: Float[Array, "W H K"],
    bias: Float[Array, "H K"],
    positions: Int[Array, "B T"],
    length: float | None,
) -> Float[Array, "B T H K"]:
    history, y = jnp.pad(x, ((0, 0), (len(taps) - 1, 0), (0, 0), (0, 0))).astype(jnp.float32), bias
    for i, tap in enumerate(taps):
        in_document = positions[..., None, None] >= len(taps) - 1 - i
        y += tap * jnp.where(in_document, history[:, i : i + x.shape[1]], 0)
    return with_length(jax.nn.silu(y), length).astype(x.dtype)


def with_length(y: Float[Array, "... K"], length: float | None) -> Float[Array, "... K"]:
    return y if length is None else y * (length * jax.lax.rsqrt(jnp.square(y).sum(-1, keepdims=True) + EPS))

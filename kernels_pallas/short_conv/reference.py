"""y_t = silu(bias + Σ_i taps[W−1−i] x_{t−i}), over the i ≤ position_t, in float32: the specification."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

EPS = 1e-6


def short_conv(
    x: Float[Array, "B T H K"],
    taps: Float[Array, "W H K"],
    bias: Float[Array, "H K"] | None,
    positions: Int[Array, "B T"],
    lengths: tuple[float | None, ...],
) -> Float[Array, "B T H K"]:
    history = jnp.pad(x, ((0, 0), (len(taps) - 1, 0), (0, 0), (0, 0))).astype(jnp.float32)
    y = jnp.zeros(()) if bias is None else bias
    for i, tap in enumerate(taps):
        in_document = positions[..., None, None] >= len(taps) - 1 - i
        y += tap * jnp.where(in_document, history[:, i : i + x.shape[1]], 0)
    return with_lengths(jax.nn.silu(y), lengths).astype(x.dtype)


def with_lengths(y: Float[Array, "... K"], lengths: tuple[float | None, ...]) -> Float[Array, "... K"]:
    """Scales each of the equal parts of the last axis to its length."""
    if not any(lengths):
        return y
    parts, wanted = y.reshape(*y.shape[:-1], len(lengths), -1), jnp.array([[length or 0.0] for length in lengths])
    factor = jnp.where(wanted > 0, wanted * jax.lax.rsqrt(jnp.square(parts).sum(-1, keepdims=True) + EPS), 1)
    return (parts * factor).reshape(y.shape)

"""The specification: y = weight ⊙ x / sqrt(mean(x²) + ε) ⊙ σ(gate + bias), with the mean over a head's channels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def gated_norm(
    x: Float[Array, "B T H K"],
    gate: Float[Array, "B T H K"],
    weight: Float[Array, " K"],
    bias: Float[Array, "H K"],
    eps: float,
) -> Float[Array, "B T H K"]:
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)
    return (weight * normed * jax.nn.sigmoid(gate + bias)).astype(x.dtype)

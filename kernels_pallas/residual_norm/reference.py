"""y = weight ⊙ rms(Σ_i softmax_i(probe · rms(s_i)) s_i), where rms(x) = x / sqrt(mean(x²) + ε): the specification."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def residual_norm(
    sources: tuple[Float[Array, "B T D"], ...],
    probe: Float[Array, " D"],
    weight: Float[Array, " D"],
    eps: float,
    dtype: DTypeLike,
) -> Float[Array, "B T D"]:
    def inverse_rms(x: Array) -> Array:
        return jax.lax.rsqrt(jnp.square(x).mean(-1) + eps)

    values = [source.astype(jnp.float32) for source in sources]
    x = values[0]
    if len(values) > 1:  # XLA sees that a finished source's rms is the same in every later read.
        scores = [jnp.dot(s, probe, precision="highest") * inverse_rms(s) for s in values]
        shares = jax.nn.softmax(jnp.stack(scores), axis=0)
        x = sum((share[..., None] * s for share, s in zip(shares, values, strict=True)), jnp.zeros(()))
    return (weight * (x * inverse_rms(x)[..., None])).astype(dtype)

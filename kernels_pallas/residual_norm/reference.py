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
    x = mixture(sources, probe, eps)
    return (weight * (x * _inverse_rms(x, eps)[..., None])).astype(dtype)


def mixture(sources: tuple[Float[Array, "B T D"], ...], probe: Float[Array, " D"], eps: float) -> Float[Array, "B T D"]:
    values = [source.astype(jnp.float32) for source in sources]
    if len(values) == 1:
        return values[0]
    # XLA sees that a finished source's rms is the same in every later read.
    scores = [jnp.dot(s, probe, precision="highest") * _inverse_rms(s, eps) for s in values]
    shares = jax.nn.softmax(jnp.stack(scores), axis=0)
    return sum((share[..., None] * s for share, s in zip(shares, values, strict=True)), jnp.zeros(()))


def _inverse_rms(x: Array, eps: float) -> Array:
    return jax.lax.rsqrt(jnp.square(x).mean(-1) + eps)

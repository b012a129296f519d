"""The specification: loss = Σ_g weight_g (lse − z[target_g] + z_loss · lse²), differentiated by JAX in float32."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def cross_entropy(
    logits: Float[Array, "N V"],
    weights: Float[Array, "N G"],
    targets: Int[Array, "N G"],
    vocab_size: int,
    z_loss: float,
) -> tuple[Float[Array, " N"], Float[Array, "N V"]]:
    def loss(z: Array) -> tuple[Array, Array]:
        lse = jax.nn.logsumexp(z[:, :vocab_size], axis=1, keepdims=True)
        return (weights * (lse - jnp.take_along_axis(z, targets, 1) + z_loss * lse**2)).sum(), lse[:, 0]

    gradient, lse = jax.grad(loss, has_aux=True)(logits.astype(jnp.float32))
    return lse, gradient.astype(logits.dtype)

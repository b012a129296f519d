"""The gradient written out.

∂loss/∂z = (Σ_g weight_g) (1 + 2 z_loss · lse) softmax(z) − Σ_g weight_g onehot(target_g)
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.precision import additive_mask


def cross_entropy(
    logits: Float[Array, "N V"],
    weights: Float[Array, "N G"],
    targets: Int[Array, "N G"],
    vocab_size: int,
    z_loss: float,
) -> tuple[Float[Array, " N"], Float[Array, "N V"]]:
    ids, z = jnp.arange(logits.shape[1]), logits.astype(jnp.float32)
    if len(ids) > vocab_size:
        z += additive_mask(ids < vocab_size)
    top = z.max(1, keepdims=True)
    exp = jnp.exp(z - top)
    total = exp.sum(1, keepdims=True)
    lse = top + jnp.log(total)
    gradient = weights.sum(1, keepdims=True) * (1 + 2 * z_loss * lse) / total * exp
    for slot in range(targets.shape[1]):
        gradient -= jnp.where(targets[:, slot, None] == ids, weights[:, slot, None], 0)
    return lse[:, 0], gradient.astype(logits.dtype)

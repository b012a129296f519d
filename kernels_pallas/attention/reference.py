"""Causal attention with the whole score matrix in float32: the specification.

y_i = Σ_j softmax_j(scale · q_i·k_j) v_j      over the j with i − window < j ≤ i and seg_j = seg_i
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def attention(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T G K"],
    v: Float[Array, "B T G V"],
    segment_ids: Int[Array, "B T"],
    scale: float,
    window: int | None = None,
) -> Float[Array, "B T H V"]:
    length, heads = q.shape[1:3]
    k, v = (jnp.repeat(x.astype(jnp.float32), heads // x.shape[2], axis=2) for x in (k, v))
    near = jnp.tri(length, dtype=bool) & ~jnp.tri(length, k=-(window or length), dtype=bool)
    visible = near & (segment_ids[:, :, None] == segment_ids[:, None, :])
    scores = scale * jnp.einsum("BIHK,BJHK->BHIJ", q.astype(jnp.float32), k, precision="highest")
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
    return jnp.einsum("BHIJ,BJHV->BIHV", weights, v, precision="highest").astype(q.dtype)

"""The state-space dual scan (arXiv 2405.21060), token by token in float32: the specification.

S_t = exp(a_t) S_{t-1} + x_t b_tᵀ        y_t = S_t c_t        S is zero at the start of a document
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.sequences import starts


def ssd(
    x: Float[Array, "B T H P"],
    log_decay: Float[Array, "B T H"],
    b: Float[Array, "B T G N"],
    c: Float[Array, "B T G N"],
    segment_ids: Int[Array, "B T"],
    state: Float[Array, "B H P N"],
) -> tuple[Float[Array, "B T H P"], Float[Array, "B H P N"]]:
    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        x, decay, b, c = token
        state = decay[..., None, None] * state + x[..., :, None] * b[..., None, :]
        return state, (state * c[..., None, :]).sum(-1)

    continues = ~starts(segment_ids)
    decay = jnp.exp(log_decay) * continues[..., None]
    b, c = (jnp.repeat(v, x.shape[2] // v.shape[2], axis=2) for v in (b, c))
    state, y = jax.lax.scan(step, state, tuple(v.astype(jnp.float32).swapaxes(0, 1) for v in (x, decay, b, c)))
    return y.swapaxes(0, 1).astype(x.dtype), state

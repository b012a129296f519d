"""The selective scan of Mamba-1 (arXiv 2312.00752), token by token in float32: the specification.

h_t[e,n] = exp(Δ_t[e] A[e,n]) h_{t−1}[e,n] + Δ_t[e] x_t[e] b_t[n]        y_t[e] = Σ_n h_t[e,n] c_t[n]
h is zero at the start of a document.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.sequences import starts


def selective_scan(
    x: Float[Array, "B T E"],
    dt: Float[Array, "B T E"],
    a: Float[Array, "E N"],
    b: Float[Array, "B T N"],
    c: Float[Array, "B T N"],
    segment_ids: Int[Array, "B T"],
    state: Float[Array, "B E N"],
) -> tuple[Float[Array, "B T E"], Float[Array, "B E N"]]:
    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        x, dt, b, c, continues = token
        decay = jnp.exp(dt[..., None] * a) * continues[:, None, None]
        state = decay * state + (dt * x)[..., None] * b[:, None]
        return state, (state * c[:, None]).sum(-1)

    continues = ~starts(segment_ids)
    state, y = jax.lax.scan(step, state, tuple(v.astype(jnp.float32).swapaxes(0, 1) for v in (x, dt, b, c, continues)))
    return y.swapaxes(0, 1).astype(x.dtype), state

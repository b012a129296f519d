"""The trapezoidal scan as an SSD scan, so that Mamba-2's chunked form and kernels serve it.

H_t = S_t − γ_t Z_t follows SSD's recurrence, with each token written one step late, when both its weights are known:

    H_t = exp(a_t) H_{t−1} + exp(a_t) (γ_{t−1} + ρ_t) Z_{t−1}        y_{t,r} = H_t c_{t,r} + γ_t Z_t c_{t,r}

Writing γ_t + ρ_{t+1} on time and subtracting the excess would let a later token leak into y_t through rounding.
The R ranks of a token are R steps of SSD, of which the first decays. Step r has met only the ranks s ≤ r of Z_{t−1},
so the others are added beside the scan.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kernels_pallas.mamba3.reference import State
from kernels_pallas.precision import matmul


def mamba3(
    x: Float[Array, "B T H R P"],
    log_decay: Float[Array, "B T H"],
    gamma: Float[Array, "B T H"],
    rho: Float[Array, "B T H"],
    b: Float[Array, "B T H R N"],
    c: Float[Array, "B T H R N"],
    segment_ids: Int[Array, "B T"],
    state: State,
    ssd: Callable[..., tuple[Array, Array]],
) -> tuple[Float[Array, "B T H R P"], Float[Array, "B H P N"]]:
    (batch, length, heads, rank, _), dtype = x.shape, x.dtype

    def late(v: Array, first: Array) -> Array:
        return jnp.concatenate([first[:, None].astype(v.dtype), v[:, :-1]], axis=1)

    def steps(v: Array) -> Array:
        return v.swapaxes(2, 3).reshape(batch, length * rank, heads, *v.shape[4:])

    def read(x: Array, b: Array, weights: Array | np.ndarray) -> Array:
        if rank == 1:
            return weights * (c.astype(jnp.float32) * b).sum(-1, keepdims=True) * x
        return matmul("BTHRS,BTHSP->BTHRP", weights * matmul("BTHRN,BTHSN->BTHRS", c, b, dtype), x, dtype)

    continues = segment_ids == late(segment_ids, segment_ids[:, 0])
    weight = jnp.exp(log_decay) * (late(gamma, jnp.zeros_like(gamma[:, 0])) + rho) * continues[..., None]
    x_late, b_late = (weight[..., None, None] * late(x, state.x)).astype(dtype), late(b, state.b)
    decays, ids = log_decay[..., None] * (np.arange(rank) == 0), jnp.repeat(segment_ids, rank, axis=1)
    y, matrix = ssd(steps(x_late), steps(decays), steps(b_late), steps(c), ids, state.matrix)

    y = y.reshape(batch, length, rank, heads, -1).swapaxes(2, 3) + read(x, b, gamma[..., None, None])
    if rank > 1:
        y += read(x_late, b_late, 1 - np.tri(rank, dtype=np.float32))
    matrix += gamma[:, -1, :, None, None] * matmul("BHRP,BHRN->BHPN", x[:, -1], b[:, -1], dtype)
    return y.astype(dtype), matrix

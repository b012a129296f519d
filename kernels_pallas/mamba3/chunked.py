"""The trapezoidal scan as matrix products over chunks of L tokens (arXiv 2603.15569), for MIMO.

The state that enters a chunk is Ŝ = S + ρ_1 Z_0. With E and e as in SSD's chunked form:

    W_ij = E_ij (γ_j + [j < i] ρ_{j+1})        y_{i,r} = Σ_j Σ_s W_ij (c_{i,r}·b_{j,s}) x_{j,s} + e_i Ŝ c_{i,r}
    Ŝ' = e_L Ŝ + Σ_j E_Lj (γ_j + ρ_{j+1}) Z_j

MIMO's inputs are R times as large as SISO's, so chunks run in turn, in the cache, and the backward pass keeps only Ŝ.
Axes: M batch × heads, I and J the L × R ranks of a chunk's tokens.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.precision import matmul
from kernels_pallas.sequences import in_chunks


def mamba3(
    x: Float[Array, "B T H R P"],
    log_decay: Float[Array, "B T H"],
    gamma: Float[Array, "B T H"],
    rho: Float[Array, "B T H"],
    b: Float[Array, "B T H R N"],
    c: Float[Array, "B T H R N"],
    segment_ids: Int[Array, "B T"],
    matrix: Float[Array, "B H P N"],
    last_x: Float[Array, "B H R P"],
    last_b: Float[Array, "B H R N"],
    chunk_size: int,
) -> tuple[Float[Array, "B T H R P"], Float[Array, "B H P N"]]:
    (batch, length, heads, rank, width), dtype = x.shape, x.dtype
    size = min(max(1, chunk_size // rank), length)

    def chunks(v: Array, mode: str = "constant") -> Array:
        # Zeros in the last document leave the state as it is.
        return in_chunks(v, size, mode=mode).swapaxes(0, 1)

    def by_head(v: Array) -> Array:
        return v.swapaxes(1, 2).reshape(batch * heads, -1, *v.shape[4:])

    def ranks(v: Array, axis: int = 1) -> Array:
        return jnp.repeat(v, rank, axis)

    def step(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        x, b, c, log_decay, gamma, rho_next = map(by_head, chunk[:-2])
        seg, seg_before = (jnp.repeat(v, heads, axis=0) for v in chunk[-2:])
        visible = jnp.tri(size, dtype=bool) & (seg[:, :, None] == seg[:, None])
        total = (visible * log_decay[:, None]).sum(-1)
        decay = jnp.exp(total[:, :, None] - total[:, None] + jnp.where(visible, 0.0, -jnp.inf))
        weights = decay * (gamma[:, None] + jnp.tri(size, k=-1) * rho_next[:, None])
        from_start = ranks(jnp.exp(total) * (seg == seg_before))[..., None]
        to_end = ranks(decay[:, -1] * (gamma + rho_next))[..., None]

        y = matmul("MIJ,MJP->MIP", ranks(ranks(weights, 2)) * matmul("MIN,MJN->MIJ", c, b, dtype), x, dtype)
        y += from_start * matmul("MIN,MPN->MIP", c, state, dtype)
        state = from_start[:, -1:] * state + matmul("MJP,MJN->MPN", x * to_end, b, dtype)
        return state, y.reshape(batch, heads, size, rank, width).swapaxes(1, 2).astype(dtype)

    seg = chunks(segment_ids, "edge")
    seg_before = jnp.concatenate([seg[:1, :, :1], seg[:-1, :, -1:]])
    rho_next = jnp.pad(rho[:, 1:], ((0, 0), (0, 1), (0, 0)))  # Zero at the end, so the last Ŝ is S.
    inputs = (*map(chunks, (x, b, c, log_decay, gamma, rho_next)), seg, seg_before)
    state = matrix + rho[:, 0, :, None, None] * matmul("BHRP,BHRN->BHPN", last_x, last_b, dtype)
    state, y = jax.lax.scan(jax.checkpoint(step, prevent_cse=False), state.reshape(batch * heads, width, -1), inputs)
    return y.swapaxes(0, 1).reshape(batch, -1, *x.shape[2:])[:, :length], state.reshape(matrix.shape)

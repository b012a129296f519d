"""The selective scan in chunks of L tokens (arXiv 2312.00752, section 3.3).

A token maps h to decay ⊙ h + u. The decay differs for every element of h, so there is no matmul form. The backward pass
keeps only the state that enters each chunk and recomputes the others, so nothing has the shape [T, E, N].

States are [B N E] here: the long axis comes last, where it fills the vector registers.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.sequences import in_chunks, starts

Tokens = tuple[Array, ...]  # Time first: x, Δ, b, c, and whether each token continues a document.


def selective_scan(
    x: Float[Array, "B T E"],
    dt: Float[Array, "B T E"],
    a: Float[Array, "E N"],
    b: Float[Array, "B T N"],
    c: Float[Array, "B T N"],
    segment_ids: Int[Array, "B T"],
    state: Float[Array, "B E N"],
    chunk_size: int,
) -> tuple[Float[Array, "B T E"], Float[Array, "B E N"]]:
    length, size, a = x.shape[1], min(chunk_size, x.shape[1]), a.T

    def chunks(v: Array, padding: int = 0) -> Array:
        # With Δ = 0, the last document's padding leaves the state as it is.
        return jnp.moveaxis(in_chunks(v, size, constant_values=padding), 0, 2)

    def step(state: Array, chunk: Tokens) -> tuple[Array, Array]:
        # A CPU is several times faster with the least arithmetic; an accelerator needs the fewest steps.
        state, y = jax.lax.platform_dependent(a, state, chunk, cpu=in_turn, default=at_once)
        return state, y.astype(x.dtype)

    continues = ~starts(segment_ids)[..., None]
    inputs = (chunks(x), chunks(dt), chunks(b), chunks(c), chunks(continues, 1))
    state, y = jax.lax.scan(jax.checkpoint(step, prevent_cse=False), state.mT, inputs)
    return y.reshape(-1, *y.shape[2:])[:length].swapaxes(0, 1), state.mT


def in_turn(a: Float[Array, "N E"], state: Float[Array, "B N E"], chunk: Tokens) -> tuple[Array, Array]:
    def step(state: Array, token: Tokens) -> tuple[Array, Array]:
        decay, u, c = _terms(a, token)
        state = decay * state + u
        return state, (state * c).sum(-2)

    return jax.lax.scan(step, state, chunk)


def at_once(a: Float[Array, "N E"], state: Float[Array, "B N E"], chunk: Tokens) -> tuple[Array, Array]:
    def compose(first: tuple[Array, Array], then: tuple[Array, Array]) -> tuple[Array, Array]:
        return then[0] * first[0], then[0] * first[1] + then[1]

    decay, u, c = _terms(a, chunk)
    decay, u = jax.lax.associative_scan(compose, (decay, u))
    states = decay * state + u
    return states[-1], (states * c).sum(-2)


def _terms(a: Float[Array, "N E"], tokens: Tokens) -> tuple[Array, Array, Array]:
    """The decay, what is written, and c, each ready to meet a state."""
    x, dt, b, c, continues = (v.astype(jnp.float32) for v in tokens)
    return jnp.exp(dt[..., None, :] * a) * continues[..., None], (dt * x)[..., None, :] * b[..., None], c[..., None]

"""The scan's forward kernel. A warpgroup takes one head through its chunks, with the float32 state in registers:

Y = (E ⊙ C Bᵀ) X + diag(e) C Sᵀ            S' = e_L S + (diag(E_L·) X)ᵀ B            (rows are tokens)
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from kernels_pallas.mosaic import copies, tiles
from kernels_pallas.mosaic.copies import tokens
from kernels_pallas.mosaic.launch import launch
from kernels_pallas.mosaic.product import dot
from kernels_pallas.mosaic.tiles import (
    BLOCK,
    Ref,
    load_per_column,
    load_per_row,
    per_column,
    per_row,
    scale_rows,
    transposed,
)


class Decays(NamedTuple):
    """A chunk's vectors, stacked so that one copy brings them all. G has two uses, each with its own gradient."""

    reader: Ref  # G_i
    writer: Ref  # G_j
    incoming: Ref  # e_i
    outgoing: Ref  # E_Lj
    through: Ref  # e_L, repeated for each row of the state
    document: Ref  # Where in the chunk a token's document starts


def unstack(decays: Ref) -> Decays:
    return Decays(*(decays.at[i] for i in range(len(Decays._fields))))


def pair_decays(exponents: Array, causal: Array, decay: Decays) -> Array:
    """E from G_i − G_j, which is masked first because it overflows `exp` above the diagonal."""
    same = per_row(load_per_row(decay.document)) == per_column(load_per_column(decay.document))
    return jnp.exp(jnp.where(causal & same, exponents, -jnp.inf))


@functools.partial(jax.jit, static_argnames="interpret")
def forward(
    x: Float[Array, "B T H P"],
    decays: Float[Array, "B H chunks 6 L"],
    b: Float[Array, "B T G N"],
    c: Float[Array, "B T G N"],
    state: Float[Array, "B H P N"],
    interpret: bool,
) -> tuple[Float[Array, "B T H P"], Float[Array, "B H P N"], Float[Array, "B H chunks*P N"]]:
    """Returns y, the final state, and the state that enters each chunk. P is BLOCK; T and N are multiples of it."""
    (batch, length, heads, _), (groups, state_size) = x.shape, b.shape[2:]

    def kernel(point: list[Array], *refs: Ref) -> None:
        x, decays, b, c, initial, y, final, states, state_tile, token_tile = refs
        row, head = point
        group = lax.div(head, jnp.int32(heads // groups))

        def sources(n: Array) -> list[Ref]:
            t = tokens(n)
            operands = [x.at[row, t, head], b.at[row, t, group], c.at[row, t, group]]
            return [*operands, decays.at[row, head, n]]

        def step(n: Array, state: Array, x: Ref, b: Ref, c: Ref, stacked: Ref) -> Array:
            decay = unstack(stacked)
            copies.store(state, state_tile, states.at[row, head, tokens(n)])
            exponents = per_row(load_per_row(decay.reader)) - per_column(load_per_column(decay.writer))
            scores = dot(c, transposed(b)) * pair_decays(exponents, tiles.row_index() >= tiles.column_index(), decay)
            from_state = scale_rows(dot(c, transposed(state_tile)), load_per_row(decay.incoming))
            copies.store(dot(scores, x, from_state), token_tile, y.at[row, tokens(n), head])
            weighted = copies.stage(scale_rows(tiles.load(x), load_per_row(decay.outgoing)), token_tile)
            return dot(transposed(weighted), b, scale_rows(state, load_per_row(decay.through)))

        state = copies.pipeline(step, sources, length // BLOCK, tiles.load_global(initial.at[row, head]))
        copies.store_directly(state, final.at[row, head])

    y, final, states = launch(
        "ssd_forward",
        kernel,
        [x, decays, b, c, state],
        outputs=[
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            jax.ShapeDtypeStruct(state.shape, jnp.float32),
            jax.ShapeDtypeStruct((batch, heads, length, state_size), x.dtype),
        ],
        scratch=[tiles.shared((BLOCK, columns), x.dtype) for columns in (state_size, BLOCK)],
        grid={"batch": batch, "head": heads},
        interpret=interpret,
    )
    return y, final, states

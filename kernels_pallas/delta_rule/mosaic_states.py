"""The delta rule's pass over the chunks in turn, and its reverse. `Chunks` names the matrices; z = w ⊙ v.

    R = z + erasers S          U = inverse R          O = readers S + scores U          S' = through ⊙ S + writersᵀ U

    dU = scoresᵀ dO + writers dS'          dz = inverseᵀ dU          dS = through ⊙ dS' + readersᵀ dO + erasersᵀ dz

The columns of a state never mix, so a warpgroup takes 64 of them. It holds them transposed, in float32 registers.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from kernels_pallas.delta_rule.mosaic_chunks import Chunks
from kernels_pallas.mosaic import copies, tiles
from kernels_pallas.mosaic.copies import stage, store, tokens
from kernels_pallas.mosaic.launch import launch
from kernels_pallas.mosaic.product import dot
from kernels_pallas.mosaic.tiles import BLOCK, Ref, transposed


@functools.partial(jax.jit, static_argnames="interpret")
def forward(
    chunks: Chunks, z: Float[Array, "B T H 64"], state: Float[Array, "B H 64 K"], interpret: bool
) -> Sequence[Array]:
    """Returns the final state, the state that enters each chunk, O and U. Here H counts heads × 64 value channels."""

    def step(kept: Array, chunk: Chunks, z: Ref, state: Ref, work: Ref, o: Ref, u: Ref) -> Array:
        residual = dot(chunk.erasers, transposed(state), tiles.load(z).astype(jnp.float32))
        updates = store(dot(chunk.inverse, stage(residual, work)), work, u)
        kept = dot(transposed(updates), chunk.writers, kept)
        store(dot(chunk.scores, updates, dot(chunk.readers, transposed(state))), work, o)
        return kept

    return _scan("delta_rule_states_forward", step, chunks, z, state, 2, False, interpret)


@functools.partial(jax.jit, static_argnames="interpret")
def backward(
    chunks: Chunks, do: Float[Array, "B T H 64"], d_final: Float[Array, "B H 64 K"], interpret: bool
) -> Sequence[Array]:
    """Returns the gradients of the initial state, of the state that leaves each chunk, and of z."""

    def step(kept: Array, chunk: Chunks, do: Ref, d_state: Ref, work: Ref, dz: Ref) -> Array:
        d_updates = dot(transposed(chunk.scores), do, dot(chunk.writers, transposed(d_state)))
        d_residual = store(dot(transposed(chunk.inverse), stage(d_updates, work)), work, dz)
        return dot(transposed(d_residual), chunk.erasers, dot(transposed(do), chunk.readers, kept))

    return _scan("delta_rule_states_backward", step, chunks, do, d_final, 1, True, interpret)


def _scan(
    name: str,
    step: Callable[..., Array],
    chunks: Chunks,
    values: Array,
    state: Array,
    results: int,
    reverse: bool,
    interpret: bool,
) -> Sequence[Array]:
    """`step` gets the state times `through`, and as a tile; it writes `results` tiles and returns the next state."""
    (batch, length, heads, _), key_size = values.shape, state.shape[3]
    count, parts = length // BLOCK, heads // chunks.inverse.shape[2]

    def kernel(point: list[Array], chunks: Chunks, values: Ref, initial: Ref, *refs: Ref) -> None:
        final, states, *outputs, state_tile, work = refs
        row, head = point
        whole_head = lax.div(head, jnp.int32(parts))

        def chunk_at(steps_done: Array) -> Array:
            return count - 1 - steps_done if reverse else steps_done

        def sources(steps_done: Array) -> list[Ref]:
            t = tokens(chunk_at(steps_done))
            return [values.at[row, t, head], *(x.at[row, t, whole_head] for x in chunks[:-1])]

        def visit(steps_done: Array, state: Array, values: Ref, *matrices: Ref) -> Array:
            n = chunk_at(steps_done)
            here, through = (row, tokens(n), head), tiles.load_per_column(chunks.through.at[row, n, whole_head])
            store(state, state_tile, states.at[here])
            chunk = Chunks._make((*matrices, through))
            return step(
                state * tiles.per_column(through), chunk, values, state_tile, work, *(x.at[here] for x in outputs)
            )

        state = copies.pipeline(visit, sources, count, tiles.load_global(initial.at[row, head]))
        copies.store_directly(state, final.at[row, head])

    return launch(
        name,
        kernel,
        [chunks, values, state],
        outputs=[
            jax.ShapeDtypeStruct(state.shape, jnp.float32),
            jax.ShapeDtypeStruct((batch, length, heads, key_size), values.dtype),
            *[jax.ShapeDtypeStruct(values.shape, values.dtype)] * results,
        ],
        scratch=[tiles.shared((BLOCK, columns), values.dtype) for columns in (key_size, BLOCK)],
        grid={"batch": batch, "head": heads},
        interpret=interpret,
    )

"""The scan's backward kernel. It takes the chunks in reverse, with dS', the gradient of the state, in registers.

With A = E ⊙ dY Xᵀ, w = E_L· and W the part of A ⊙ C Bᵀ below the diagonal:

    dX = (E ⊙ C Bᵀ)ᵀ dY + diag(w) B dS'ᵀ          dw_j = x_jᵀ dS' b_j          dG_i = Σ_j W_ij − Σ_j W_ji
    dB = Aᵀ C + diag(w) X dS'                     de_i = dy_iᵀ S c_i
    dC = A B + diag(e) dY S                       de_L = ⟨dS', S⟩              dS = e_L dS' + (diag(e) dY)ᵀ C

The two sums in dG largely cancel, so both are taken from the same float32 W, and without the diagonal, which cancels
exactly. The shorter dG_i = dy_i·y_i − dx_i·x_i would leave mostly the rounding errors of y and dx.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from kernels_pallas.mosaic import copies, tiles
from kernels_pallas.mosaic.copies import stage, store, store_directly, tokens
from kernels_pallas.mosaic.launch import launch
from kernels_pallas.mosaic.product import dot
from kernels_pallas.mosaic.tiles import (
    BLOCK,
    Ref,
    load,
    load_per_column,
    load_per_row,
    per_column,
    per_row,
    scale_rows,
    transposed,
)
from kernels_pallas.ssd.mosaic_forward import pair_decays, unstack


@functools.partial(jax.jit, static_argnames="interpret")
def backward(
    x: Float[Array, "B T H P"],
    decays: Float[Array, "B H chunks 6 L"],
    b: Float[Array, "B T G N"],
    c: Float[Array, "B T G N"],
    states: Float[Array, "B H chunks*P N"],
    dy: Float[Array, "B T H P"],
    d_final: Float[Array, "B H P N"],
    interpret: bool,
) -> tuple[Array, Array, Array, Array, Array]:
    """Returns the gradients of x, decays, b, c and the initial state."""
    (batch, length, heads, _), (groups, state_size) = x.shape, b.shape[2:]
    chunks = length // BLOCK

    def kernel(point: list[Array], *refs: Ref) -> None:
        x, decays, b, c, states, dy, d_final, dx, d_decays, db, dc, d_initial = refs[:12]
        # Each tile serves several values in turn, so that two blocks fit on a multiprocessor at state size 64.
        a_tile, narrow, wide = refs[12:]
        row, head = point
        group = lax.div(head, jnp.int32(heads // groups))

        def sources(steps_done: Array) -> list[Ref]:
            n = chunks - 1 - steps_done
            t = tokens(n)
            operands = [x.at[row, t, head], dy.at[row, t, head], b.at[row, t, group], c.at[row, t, group]]
            return [*operands, states.at[row, head, t], decays.at[row, head, n]]

        def step(steps_done: Array, d_state: Array, *chunk: Ref) -> Array:
            x, dy, b, c, state, stacked = chunk
            n = chunks - 1 - steps_done
            here, decay, d_decay = (row, tokens(n), head), unstack(stacked), unstack(d_decays.at[row, head, n])
            d_state_tile = stage(d_state, wide)
            store_directly((d_state * load(state)).sum(axis=1), d_decay.through)

            # E, A and W are formed transposed, with j along the rows, as dX and dB need them.
            j, i = tiles.row_index(), tiles.column_index()
            exponents = per_column(load_per_column(decay.reader)) - per_row(load_per_row(decay.writer))
            e = pair_decays(exponents, j <= i, decay)
            a, scores = e * dot(x, transposed(dy)), dot(b, transposed(c))
            stage(a, a_tile)
            w = jnp.where(j < i, a * scores, 0.0)
            scores = (e * scores).astype(x.dtype)
            store_directly(w.sum(axis=0), d_decay.reader)
            store_directly(-w.sum(axis=1), d_decay.writer)

            written, outgoing = dot(b, transposed(d_state_tile)), load_per_row(decay.outgoing)
            store_directly((written * load(x)).sum(axis=1), d_decay.outgoing)
            store(dot(scores, dy, scale_rows(written, outgoing)), narrow, dx.at[here])
            store(dot(a_tile, c, scale_rows(dot(x, d_state_tile), outgoing)), wide, db.at[here])

            read, incoming = dot(dy, state), load_per_row(decay.incoming)
            store_directly((read * load(c)).sum(axis=1), d_decay.incoming)
            store(dot(transposed(a_tile), b, scale_rows(read, incoming)), wide, dc.at[here])
            weighted = stage(scale_rows(load(dy), incoming), narrow)
            return dot(transposed(weighted), c, scale_rows(d_state, load_per_row(decay.through)))

        d_state = copies.pipeline(step, sources, chunks, tiles.load_global(d_final.at[row, head]))
        store_directly(d_state, d_initial.at[row, head])

    per_head = jax.ShapeDtypeStruct((batch, length, heads, state_size), b.dtype)
    dx, d_decays, db, dc, d_initial = launch(
        "ssd_backward",
        kernel,
        [x, decays, b, c, states, dy, d_final],
        outputs=[
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            jax.ShapeDtypeStruct(decays.shape, jnp.float32),
            per_head,
            per_head,
            jax.ShapeDtypeStruct(d_final.shape, jnp.float32),
        ],
        scratch=[tiles.shared((BLOCK, columns), x.dtype) for columns in (BLOCK, BLOCK, state_size)],
        grid={"batch": batch, "head": heads},
        interpret=interpret,
    )
    db, dc = (d.reshape(batch, length, groups, -1, state_size).sum(3, dtype=jnp.float32) for d in (db, dc))
    return dx, d_decays.at[..., -1, :].set(0), db.astype(b.dtype), dc.astype(c.dtype), d_initial

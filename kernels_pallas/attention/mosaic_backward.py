"""Attention's backward kernels. With the weights p_ij = 2^(s_ij − log_sum_i) formed again and δ_i = dy_i·y_i,

    ds_ij = p_ij (dy_i·v_j − δ_i)
    dq_i = scale Σ_j ds_ij k_j          dk_j = scale Σ_i ds_ij q_i          dv_j = Σ_i p_ij dy_i

One kernel sums over j and another over i, so that no two blocks add to one place and the result is repeatable.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas.attention.mosaic_forward import Scoring, masked_scores
from kernels_pallas.mosaic import copies, tiles
from kernels_pallas.mosaic.copies import tokens
from kernels_pallas.mosaic.launch import launch
from kernels_pallas.mosaic.product import Dot
from kernels_pallas.mosaic.tiles import BLOCK, Ref, per_column, per_row, transposed


@functools.partial(jax.jit, static_argnames=("scoring", "interpret"))
def backward(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T G K"],
    v: Float[Array, "B T G V"],
    segment_ids: Int[Array, "B T"],
    y: Float[Array, "B T H V"],
    log_sum: Float[Array, "B H T"],
    dy: Float[Array, "B T H V"],
    scoring: Scoring,
    interpret: bool,
) -> tuple[Float[Array, "B T H K"], Float[Array, "B T G K"], Float[Array, "B T G V"]]:
    delta = (dy.astype(jnp.float32) * y.astype(jnp.float32)).sum(-1).swapaxes(1, 2)
    inputs = q, k, v, segment_ids, dy, log_sum, delta
    (dq,), (dk, dv) = _queries(inputs, scoring, interpret), _keys_and_values(inputs, scoring, interpret)
    return dq, dk, dv


def _scratch(k: Array, v: Array) -> list[Ref]:
    """The two tiles that a block keeps throughout. They carry its results out afterwards."""
    return [*(tiles.shared((BLOCK, x.shape[3]), x.dtype) for x in (k, v)), plgpu.Barrier(num_arrivals=2)]


def _queries(inputs: Sequence[Array], scoring: Scoring, interpret: bool) -> Sequence[Array]:
    q, k, v = inputs[:3]
    (batch, length, heads, key_size), groups = q.shape, k.shape[2]
    blocks = length // BLOCK

    def kernel(dot: Dot, point: list[Array], *refs: Ref) -> None:
        q, k, v, ids, dy, log_sum, delta, dq, q_tile, dy_tile, barrier = refs
        row, head, block = point
        group = lax.div(head, jnp.int32(heads // groups))
        i = blocks - 1 - block  # The blocks with the most keys start first.
        copies.fetch([x.at[row, tokens(i), head] for x in (q, dy)], [q_tile, dy_tile], barrier)
        q_ids = tiles.load_per_row(ids.at[row, tokens(i)])
        log_sum, delta = (tiles.load_per_row(x.at[row, head, tokens(i)]) for x in (log_sum, delta))

        def sources(j: Array) -> list[Ref]:
            return [k.at[row, tokens(j), group], v.at[row, tokens(j), group], ids.at[row, tokens(j)]]

        def step(j: Array, dq_sum: Array, k_tile: Ref, v_tile: Ref, k_ids: Ref) -> Array:
            distance = tiles.row_index() + (i - j) * BLOCK - tiles.column_index()
            scores = masked_scores(dot(q_tile, transposed(k_tile)), distance, q_ids, k_ids, scoring)
            weights = jnp.exp2(scores - per_row(log_sum))
            return dot(weights * (dot(dy_tile, transposed(v_tile)) - per_row(delta)), k_tile, dq_sum)

        dq_sum = copies.pipeline(step, sources, i + 1, tiles.zeros(key_size))
        copies.store(scoring.scale * dq_sum, q_tile, dq.at[row, tokens(i), head])

    return launch(
        "attention_backward_queries",
        kernel,
        inputs,
        outputs=[jax.ShapeDtypeStruct(q.shape, q.dtype)],
        scratch=_scratch(k, v),
        grid={"batch": batch, "head": heads, "block": blocks},
        interpret=interpret,
    )


def _keys_and_values(inputs: Sequence[Array], scoring: Scoring, interpret: bool) -> Sequence[Array]:
    """Here rows are keys and columns are queries, since registers cannot be transposed."""
    q, k, v = inputs[:3]
    (batch, length, heads, key_size), (groups, value_size) = q.shape, v.shape[2:]
    blocks, group_size = length // BLOCK, heads // groups

    def kernel(dot: Dot, point: list[Array], *refs: Ref) -> None:
        q, k, v, ids, dy, log_sum, delta, dk, dv, k_tile, v_tile, barrier = refs
        row, group, j = point
        copies.fetch([x.at[row, tokens(j), group] for x in (k, v)], [k_tile, v_tile], barrier)
        k_ids = tiles.load_per_row(ids.at[row, tokens(j)])

        def locate(n: Array) -> tuple[Array, Array]:
            """The steps visit each block of queries from the diagonal on, in each head of the group."""
            return j + lax.div(n, jnp.int32(group_size)), group * group_size + lax.rem(n, jnp.int32(group_size))

        def sources(n: Array) -> list[Ref]:
            i, head = locate(n)
            vectors = [x.at[row, head, tokens(i)] for x in (log_sum, delta)]
            return [q.at[row, tokens(i), head], dy.at[row, tokens(i), head], ids.at[row, tokens(i)], *vectors]

        def step(n: Array, sums: tuple[Array, Array], *block: Ref) -> tuple[Array, Array]:
            q_tile, dy_tile, q_ids, log_sum, delta = block
            distance = tiles.column_index() + (locate(n)[0] - j) * BLOCK - tiles.row_index()
            scores = masked_scores(dot(k_tile, transposed(q_tile)), distance, k_ids, q_ids, scoring)
            weights = jnp.exp2(scores - per_column(log_sum))
            dv_sum = dot(weights, dy_tile, sums[1])
            return dot(weights * (dot(v_tile, transposed(dy_tile)) - per_column(delta)), q_tile, sums[0]), dv_sum

        start = tiles.zeros(key_size), tiles.zeros(value_size)
        dk_sum, dv_sum = copies.pipeline(step, sources, (blocks - j) * group_size, start)
        copies.store(scoring.scale * dk_sum, k_tile, dk.at[row, tokens(j), group])
        copies.store(dv_sum, v_tile, dv.at[row, tokens(j), group])

    return launch(
        "attention_backward_keys",
        kernel,
        inputs,
        outputs=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v)],
        scratch=_scratch(k, v),
        grid={"batch": batch, "head": groups, "block": blocks},
        interpret=interpret,
    )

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
from jaxtyping import Array, Float

from kernels_pallas.attention.mosaic_forward import Reach, masking
from kernels_pallas.mosaic import copies, tiles
from kernels_pallas.mosaic.copies import tokens
from kernels_pallas.mosaic.launch import launch
from kernels_pallas.mosaic.product import dot
from kernels_pallas.mosaic.tiles import BLOCK, LOG2_E, Ref, load_per_column, per_column, per_row, transposed


@functools.partial(jax.jit, static_argnames=("scale", "interpret"))
def backward(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T G K"],
    v: Float[Array, "B T G V"],
    reach: Reach,
    y: Float[Array, "B T H V"],
    log_sum: Float[Array, "B H T"],
    dy: Float[Array, "B T H V"],
    scale: float,
    interpret: bool,
) -> tuple[Float[Array, "B T H K"], Float[Array, "B T G K"], Float[Array, "B T G V"]]:
    dq, vectors = _queries([q, k, v, reach.first, reach.itself, dy, y, log_sum], scale, interpret)
    dk, dv = _keys_and_values([q, k, v, reach.itself, reach.last, dy, vectors], scale, interpret)
    return dq, dk, dv


def _scratch(k: Array, v: Array) -> list[Ref]:
    """The two tiles that a block keeps throughout. They carry its results out afterwards."""
    return [*(tiles.shared((BLOCK, x.shape[3]), x.dtype) for x in (k, v)), plgpu.Barrier(num_arrivals=2)]


def _queries(inputs: Sequence[Array], scale: float, interpret: bool) -> Sequence[Array]:
    """Also sets each block's log_sum and δ side by side, for the other kernel to fetch at once."""
    q, k, v = inputs[:3]
    (batch, length, heads, key_size), groups = q.shape, k.shape[2]
    blocks = length // BLOCK

    def kernel(point: list[Array], *refs: Ref) -> None:
        q, k, v, low, high, dy, y, log_sum, dq, vectors, q_tile, dy_tile, barrier = refs
        row, head, block = point
        group = lax.div(head, jnp.int32(heads // groups))
        i = blocks - 1 - block  # The blocks with the most keys start first.
        here = row, tokens(i), head
        first, count, mask = masking(low.at[row, tokens(i)], high.at[row, tokens(i)])
        y, log_sum = tiles.load_global(y.at[here]), tiles.load_per_row(log_sum.at[row, head, tokens(i)])
        copies.fetch([q.at[here], dy.at[here]], [q_tile, dy_tile], barrier)
        delta = (y.astype(jnp.float32) * tiles.load(dy_tile)).sum(axis=1)
        for slot, vector in enumerate((log_sum, delta)):
            copies.store_directly(vector, vectors.at[row, head, i, slot])

        def sources(n: Array) -> list[Ref]:
            return [x.at[row, tokens(first + n), group] for x in (k, v)]

        def step(n: Array, dq_sum: Array, k_tile: Ref, v_tile: Ref) -> Array:
            weights = jnp.exp2(mask(dot(q_tile, transposed(k_tile)), first + n) * (scale * LOG2_E) - per_row(log_sum))
            return dot(weights * dot(dy_tile, transposed(v_tile), per_row(-delta)), k_tile, dq_sum)

        copies.store(scale * copies.pipeline(step, sources, count, tiles.zeros(key_size)), q_tile, dq.at[here])

    return launch(
        "attention_backward_queries",
        kernel,
        inputs,
        outputs=[
            jax.ShapeDtypeStruct(q.shape, q.dtype),
            jax.ShapeDtypeStruct((batch, heads, blocks, 2, BLOCK), jnp.float32),
        ],
        scratch=_scratch(k, v),
        grid={"batch": batch, "head": heads, "block": blocks},
        interpret=interpret,
    )


def _keys_and_values(inputs: Sequence[Array], scale: float, interpret: bool) -> Sequence[Array]:
    """Here rows are keys and columns are queries, since registers cannot be transposed."""
    q, k, v = inputs[:3]
    (batch, length, heads, key_size), (groups, value_size) = q.shape, v.shape[2:]
    blocks, group_size = length // BLOCK, heads // groups

    def kernel(point: list[Array], *refs: Ref) -> None:
        q, k, v, low, high, dy, vectors, dk, dv, k_tile, v_tile, barrier = refs
        row, group, j = point
        here = row, tokens(j), group
        first, count, mask = masking(low.at[row, tokens(j)], high.at[row, tokens(j)])
        copies.fetch([k.at[here], v.at[here]], [k_tile, v_tile], barrier)

        def locate(n: Array) -> tuple[Array, Array]:
            """The steps visit each block of queries within reach, in each head of the group."""
            return first + lax.div(n, jnp.int32(group_size)), group * group_size + lax.rem(n, jnp.int32(group_size))

        def sources(n: Array) -> list[Ref]:
            i, head = locate(n)
            return [q.at[row, tokens(i), head], dy.at[row, tokens(i), head], vectors.at[row, head, i]]

        def step(n: Array, sums: tuple[Array, Array], q_tile: Ref, dy_tile: Ref, vectors: Ref) -> tuple[Array, Array]:
            scores = mask(dot(k_tile, transposed(q_tile)), locate(n)[0]) * (scale * LOG2_E)
            weights = jnp.exp2(scores - per_column(load_per_column(vectors.at[0])))
            dv_sum = dot(weights, dy_tile, sums[1])
            centred = dot(v_tile, transposed(dy_tile), per_column(-load_per_column(vectors.at[1])))
            return dot(weights * centred, q_tile, sums[0]), dv_sum

        start = tiles.zeros(key_size), tiles.zeros(value_size)
        dk_sum, dv_sum = copies.pipeline(step, sources, count * group_size, start)
        copies.store_all([scale * dk_sum, dv_sum], [k_tile, v_tile], [dk.at[here], dv.at[here]])

    return launch(
        "attention_backward_keys",
        kernel,
        inputs,
        outputs=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v)],
        scratch=_scratch(k, v),
        grid={"batch": batch, "head": groups, "block": blocks},
        interpret=interpret,
    )

"""Attention's backward kernels. With the weights p_ij = 2^(s_ij − log_sum_i) formed again and δ_i = dy_i·y_i,

    ds_ij = p_ij (dy_i·v_j − δ_i)
    dq_i = scale Σ_j ds_ij k_j          dk_j = scale Σ_i ds_ij q_i          dv_j = Σ_i p_ij dy_i

One kernel sums over j and another over i, so that no two blocks add to one place and the result is repeatable.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas.attention.mosaic_forward import Reach, masking
from kernels_pallas.attention.mosaic_packing import Projection
from kernels_pallas.attention.packing import Packing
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
    dq, vectors, _ = _queries([q, k, v, reach.first, reach.itself, dy, y, log_sum, None], scale, interpret)
    dk, dv, _ = _keys_and_values([q, k, v, reach.itself, reach.last, dy, vectors, None], scale, interpret)
    return dq, dk, dv


@functools.partial(jax.jit, static_argnames=("packing", "interpret"))
def packed_backward(
    saved: tuple, dy: Float[Array, "B T H K"], projection: Projection, packing: Packing, interpret: bool
) -> tuple[Float[Array, "B T GS K"], Float[Array, "B T G K"] | None, Float[Array, "2 K"] | None]:
    """Returns the gradients of the packed heads, of v if that is not among them, and of the norms' weights."""
    (q, k, v, reach, y, log_sum), scale = saved, packing.size**-0.5
    inputs = [q, k, v, reach.first, reach.itself, dy, y, log_sum, projection]
    d_packed, vectors, d_query_norm = _queries(inputs, scale, interpret, packing)
    inputs = [q, k, v, reach.itself, reach.last, dy, vectors, projection]
    d_packed, dv, d_key_norm = _keys_and_values(inputs, scale, interpret, packing, d_packed)
    d_norms = None if projection.norms is None else jnp.stack([d.sum((0, 1, 2)) for d in (d_query_norm, d_key_norm)])
    return d_packed, dv, d_norms


def _by_block(x: Array, projection: Projection | None) -> jax.ShapeDtypeStruct | None:
    """Describes the gradient of a norm's weight, as one sum for each block of `x`."""
    if projection is None or projection.norms is None:
        return None
    batch, length, heads, size = x.shape
    return jax.ShapeDtypeStruct((batch, heads, length // BLOCK, size), jnp.float32)


def _scratch(k: Array, v: Array) -> list[Ref]:
    """The two tiles that a block keeps throughout. They carry its results out afterwards."""
    return [*(tiles.shared((BLOCK, x.shape[3]), x.dtype) for x in (k, v)), plgpu.Barrier(num_arrivals=2)]


def _queries(inputs: Sequence[Any], scale: float, interpret: bool, packing: Packing | None = None) -> Sequence[Array]:
    """Also sets each block's log_sum and δ side by side, for the other kernel to fetch at once."""
    q, k, v = inputs[:3]
    (batch, length, heads, key_size), groups = q.shape, k.shape[2]
    blocks = length // BLOCK

    def kernel(point: list[Array], *refs: Ref) -> None:
        q, k, v, low, high, dy, y, log_sum, projection, dq, vectors, d_norm, q_tile, dy_tile, barrier = refs
        row, head, block = point
        group = lax.div(head, jnp.int32(heads // groups))
        i = blocks - 1 - block  # The blocks with the most keys start first.
        here = row, tokens(i), head
        first, count, mask = masking(low.at[row, tokens(i)], high.at[row, tokens(i)])
        y, log_sum = tiles.load_global(y.at[here]), tiles.load_per_row(log_sum.at[row, head, tokens(i)])
        copies.fetch([q.at[here], dy.at[here]], [q_tile, dy_tile], barrier)
        delta = (y.astype(jnp.float32) * tiles.load(dy_tile)).sum(axis=1)
        for n, vector in enumerate((log_sum, delta)):
            copies.store_directly(vector, vectors.at[row, head, i, n])

        def sources(n: Array) -> list[Ref]:
            return [x.at[row, tokens(first + n), group] for x in (k, v)]

        def step(n: Array, dq_sum: Array, k_tile: Ref, v_tile: Ref) -> Array:
            weights = jnp.exp2(mask(dot(q_tile, transposed(k_tile)), first + n) * (scale * LOG2_E) - per_row(log_sum))
            return dot(weights * dot(dy_tile, transposed(v_tile), per_row(-delta)), k_tile, dq_sum)

        gradient = scale * copies.pipeline(step, sources, count, tiles.zeros(key_size))
        slot = head
        if packing:
            slot = head + group * (packing.slots - packing.queries)
            d_weight = None if d_norm is None else d_norm.at[row, head, i]
            gradient = projection.pull_back(gradient, packing, (row, i, slot), 0, d_weight)
        copies.store(gradient, q_tile, dq.at[row, tokens(i), slot])

    return launch(
        "attention_backward_queries",
        kernel,
        inputs,
        outputs=[
            jax.ShapeDtypeStruct((batch, length, groups * packing.slots if packing else heads, key_size), q.dtype),
            jax.ShapeDtypeStruct((batch, heads, blocks, 2, BLOCK), jnp.float32),
            _by_block(q, inputs[-1]),
        ],
        scratch=_scratch(k, v),
        grid={"batch": batch, "head": heads, "block": blocks},
        interpret=interpret,
    )


def _keys_and_values(
    inputs: Sequence[Any], scale: float, interpret: bool, packing: Packing | None = None, d_packed: Array | None = None
) -> Sequence[Array]:
    """Here rows are keys and columns are queries, since registers cannot be transposed.

    With a `packing`, the gradients join those of the queries in `d_packed`.
    """
    q, k, v = inputs[:3]
    (batch, length, heads, key_size), (groups, value_size) = q.shape, v.shape[2:]
    blocks, group_size = length // BLOCK, heads // groups

    def kernel(point: list[Array], *refs: Ref) -> None:
        q, k, v, low, high, dy, vectors, projection, dk, dv, d_norm, k_tile, v_tile, barrier = refs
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
        dk_sum, slot = scale * dk_sum, group
        if packing:
            slot = group * packing.slots + packing.queries
            d_weight = None if d_norm is None else d_norm.at[row, group, j]
            dk_sum = projection.pull_back(dk_sum, packing, (row, j, slot), 1, d_weight)
        destinations = [dk.at[row, tokens(j), slot], dk.at[row, tokens(j), slot + 1] if dv is None else dv.at[here]]
        copies.store_all([dk_sum, dv_sum], [k_tile, v_tile], destinations)

    values_are_packed = packing is not None and packing.slots > packing.queries + 1
    outputs = [None if values_are_packed else v, _by_block(k, inputs[-1])]
    return launch(
        "attention_backward_keys",
        kernel,
        inputs,
        outputs=[k, *outputs] if d_packed is None else outputs,
        updated=[] if d_packed is None else [d_packed],
        scratch=_scratch(k, v),
        grid={"batch": batch, "head": groups, "block": blocks},
        interpret=interpret,
    )

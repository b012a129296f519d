"""Attention's forward kernel. A block of queries meets the blocks of keys up to its own, with a running softmax:

    m' = max(m, max_j s_ij)      l' = 2^(m − m') l + Σ_j 2^(s_ij − m')      o' = 2^(m − m') o + Σ_j 2^(s_ij − m') v_j

Scores s are in base 2, the hardware's. The results are y = o / l and, for the backward pass, log_sum = m + log₂ l.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas.mosaic import copies, tiles
from kernels_pallas.mosaic.copies import tokens
from kernels_pallas.mosaic.launch import launch
from kernels_pallas.mosaic.product import Dot
from kernels_pallas.mosaic.tiles import BLOCK, Ref, per_column, per_row, scale_rows, transposed

LOG2_E = math.log2(math.e)


class Scoring(NamedTuple):
    scale: float
    window: int | None


def masked_scores(products: Array, distance: Array, row_ids: Array, column_ids: Ref, scoring: Scoring) -> Array:
    """`distance` is the query's position less the key's."""
    visible = (distance >= 0) & (per_row(row_ids) == per_column(column_ids))
    if scoring.window:
        visible &= distance < scoring.window
    return jnp.where(visible, products * (scoring.scale * LOG2_E), -jnp.inf)


@functools.partial(jax.jit, static_argnames=("scoring", "interpret"))
def forward(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T G K"],
    v: Float[Array, "B T G V"],
    segment_ids: Int[Array, "B T"],
    scoring: Scoring,
    interpret: bool,
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H T"]]:
    """T, K and V are multiples of BLOCK."""
    (batch, length, heads, key_size), (groups, value_size) = q.shape, v.shape[2:]
    blocks = length // BLOCK

    def kernel(dot: Dot, point: list[Array], *refs: Ref) -> None:
        q, k, v, ids, y, log_sum, q_tile, y_tile, barrier = refs
        row, head, block = point
        group = lax.div(head, jnp.int32(heads // groups))
        i = blocks - 1 - block  # The blocks with the most keys start first.
        copies.fetch([q.at[row, tokens(i), head]], [q_tile], barrier)
        q_ids = tiles.load_per_row(ids.at[row, tokens(i)])

        def sources(j: Array) -> list[Ref]:
            return [k.at[row, tokens(j), group], v.at[row, tokens(j), group], ids.at[row, tokens(j)]]

        def step(j: Array, carry: tuple[Array, ...], k_tile: Ref, v_tile: Ref, k_ids: Ref) -> tuple[Array, ...]:
            out, peak, total = carry
            distance = tiles.row_index() + (i - j) * BLOCK - tiles.column_index()
            scores = masked_scores(dot(q_tile, transposed(k_tile)), distance, q_ids, k_ids, scoring)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            weights, shrink = jnp.exp2(scores - per_row(new_peak)), jnp.exp2(peak - new_peak)
            total = shrink * total + weights.sum(axis=1)
            return dot(weights, v_tile, scale_rows(out, shrink)), new_peak, total

        # The peak starts finite: a query may see none of a block's keys, and ∞ − ∞ is NaN.
        start: tuple[Array, ...] = tiles.zeros(value_size), tiles.full_per_row(-1e30), tiles.full_per_row(0)
        out, peak, total = copies.pipeline(step, sources, i + 1, start)
        copies.store(scale_rows(out, 1 / total), y_tile, y.at[row, tokens(i), head])
        copies.store_directly(peak + jnp.log(total) * LOG2_E, log_sum.at[row, head, tokens(i)])

    y, log_sum = launch(
        "attention_forward",
        kernel,
        [q, k, v, segment_ids],
        outputs=[
            jax.ShapeDtypeStruct((batch, length, heads, value_size), q.dtype),
            jax.ShapeDtypeStruct((batch, heads, length), jnp.float32),
        ],
        scratch=[tiles.shared((BLOCK, key_size), q.dtype), tiles.shared((BLOCK, value_size), q.dtype), plgpu.Barrier()],
        grid={"batch": batch, "head": heads, "block": blocks},
        interpret=interpret,
    )
    return y, log_sum

"""Attention's forward kernel. A block of queries meets the blocks of keys within its reach, with a running softmax:

    m' = max(m, max_j s_ij)      l' = 2^(m − m') l + Σ_j 2^(s_ij − m')      o' = 2^(m − m') o + Σ_j 2^(s_ij − m') v_j

Scores s are in base 2, the hardware's. The results are y = o / l and, for the backward pass, log_sum = m + log₂ l.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas.mosaic import copies, tiles
from kernels_pallas.mosaic.copies import tokens
from kernels_pallas.mosaic.launch import launch
from kernels_pallas.mosaic.product import dot
from kernels_pallas.mosaic.tiles import BLOCK, LOG2_E, Ref, per_row, scale_rows, transposed


class Reach(NamedTuple):
    """A token sees those from `first` to `itself`, and is seen by those from `itself` to `last`. None decreases."""

    first: Int[Array, "B T"]
    itself: Int[Array, "B T"]
    last: Int[Array, "B T"]


def masking(low: Ref, high: Ref) -> tuple[Array, Array, Callable[[Array, Array], Array]]:
    """For rows that see the columns from `low` to `high`: the first block that any sees, how many, and their mask."""
    (least, most_low), (least_high, most) = ((x[0], x[BLOCK - 1]) for x in (low, high))
    low, high = tiles.load_per_row(low), tiles.load_per_row(high)

    def mask(products: Array, block: Array) -> Array:
        def masked() -> Array:
            start, column = block * BLOCK, tiles.column_index()
            return jnp.where((per_row(low - start) <= column) & (column <= per_row(high - start)), products, -jnp.inf)

        all_visible = (most_low <= block * BLOCK) & ((block + 1) * BLOCK <= least_high + 1)
        return lax.cond(all_visible, lambda: products, masked)

    first, last = (lax.div(x, jnp.int32(BLOCK)) for x in (least, most))
    return first, last + 1 - first, mask


@functools.partial(jax.jit, static_argnames=("scale", "interpret"))
def forward(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T G K"],
    v: Float[Array, "B T G V"],
    reach: Reach,
    scale: float,
    interpret: bool,
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H T"]]:
    """T, K and V are multiples of BLOCK."""
    (batch, length, heads, key_size), (groups, value_size) = q.shape, v.shape[2:]
    blocks = length // BLOCK

    def kernel(point: list[Array], *refs: Ref) -> None:
        q, k, v, low, high, y, log_sum, q_tile, y_tile, barrier = refs
        row, head, block = point
        group = lax.div(head, jnp.int32(heads // groups))
        here = tokens(blocks - 1 - block)  # The blocks with the most keys start first.
        first, count, mask = masking(low.at[row, here], high.at[row, here])
        copies.fetch([q.at[row, here, head]], [q_tile], barrier)

        def sources(n: Array) -> list[Ref]:
            return [x.at[row, tokens(first + n), group] for x in (k, v)]

        def step(n: Array, carry: tuple[Array, ...], k_tile: Ref, v_tile: Ref) -> tuple[Array, ...]:
            out, peak, total = carry
            products = mask(dot(q_tile, transposed(k_tile)), first + n)
            new_peak = jnp.maximum(peak, products.max(axis=1) * (scale * LOG2_E))
            weights, shrink = jnp.exp2(products * (scale * LOG2_E) - per_row(new_peak)), jnp.exp2(peak - new_peak)
            total = shrink * total + weights.sum(axis=1)
            return dot(weights, v_tile, scale_rows(out, shrink)), new_peak, total

        # The peak starts finite: a query may see none of a block's keys, and ∞ − ∞ is NaN.
        start: tuple[Array, ...] = tiles.zeros(value_size), tiles.full_per_row(-1e30), tiles.full_per_row(0)
        out, peak, total = copies.pipeline(step, sources, count, start)
        copies.store(scale_rows(out, 1 / total), y_tile, y.at[row, here, head])
        copies.store_directly(peak + jnp.log(total) * LOG2_E, log_sum.at[row, head, here])

    y, log_sum = launch(
        "attention_forward",
        kernel,
        [q, k, v, reach.first, reach.itself],
        outputs=[
            jax.ShapeDtypeStruct((batch, length, heads, value_size), q.dtype),
            jax.ShapeDtypeStruct((batch, heads, length), jnp.float32),
        ],
        scratch=[tiles.shared((BLOCK, key_size), q.dtype), tiles.shared((BLOCK, value_size), q.dtype), plgpu.Barrier()],
        grid={"batch": batch, "head": heads, "block": blocks},
        interpret=interpret,
    )
    return y, log_sum

"""Strips: a few rows of a matrix, spread over the threads so that they go straight from global memory to registers.

They serve the kernels that only pass over memory, and so need no tensor cores. A thread holds neighbouring columns,
and the more it holds, the fewer instructions go into loads, addresses and sums along a row.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from kernels_pallas.mosaic.copies import exchange, store_directly, tokens
from kernels_pallas.mosaic.tiles import Ref

ROWS = 4  # Each warp takes a row, in runs of 64 columns, two to a thread.
TALL = 16  # Each warp takes four rows, and a thread eight columns: 16 bytes in a 16-bit type.
WIDE = 256  # In a strip of one row, each warp takes 64 of every 256 columns, two to a thread.
WIDEST = 1024  # Or, if the row is a multiple of this, eight to a thread.


def _layout(shape: tuple[int, ...]) -> Any:
    rows, columns = shape
    if rows > ROWS:
        height = TALL if rows % TALL == 0 else TALL // 2
        tiling = plgpu.Tiling(((height, 64), (height // 4, 64), (height // 2,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
    width = WIDEST if columns % WIDEST == 0 else WIDE
    tiles = ((1, width), (width // 4,), (width // 128,)) if rows == 1 else ((ROWS, 64), (2,))
    return plgpu.Layout.TILED(plgpu.Tiling(tiles), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def load(strip: Ref) -> Shaped[Array, "rows columns"]:
    return plgpu.load(strip, layout=_layout(strip.shape), optimized=False)


def load_row_values(vector: Ref, shape: tuple[int, ...]) -> Shaped[Array, " rows"]:
    """Loads one value for each row of a strip, arranged as the sums along its rows are."""
    return plgpu.load(vector, layout=_layout(shape).reduce(1), optimized=False)


def load_per_column(vector: Ref, shape: tuple[int, ...]) -> Shaped[Array, "rows columns"]:
    return _spread(plgpu.load(vector, layout=_layout(shape).reduce(0), optimized=False), shape, 1)


def store_column_sums(values: Sequence[Array], buffer: Ref, destination: Ref) -> None:
    """Mosaic cannot sum the columns of a tall strip, so the values pass through shared memory into strips of `ROWS`."""
    exchange(values, buffer)
    for i, value in enumerate(values):
        first, *others = (load(buffer.at[i, tokens(part, ROWS)]) for part in range(len(value) // ROWS))
        store_directly(sum(others, first).sum(axis=0), destination.at[i])


def zeros(shape: tuple[int, ...]) -> Float[Array, "rows columns"]:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), _layout(shape))


def column_index(shape: tuple[int, ...]) -> Int[Array, "rows columns"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=_layout(shape))


def per_row(vector: Shaped[Array, " rows"], shape: tuple[int, ...]) -> Shaped[Array, "rows columns"]:
    return _spread(vector, shape, 0)


def _spread(vector: Array, shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), _layout(shape))

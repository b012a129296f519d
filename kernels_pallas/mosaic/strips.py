"""Strips: a few rows of a matrix, spread over the threads so that they go straight from global memory to registers.

They serve the kernels that only pass over memory, and so need no tensor cores and no shared memory.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Shaped

from kernels_pallas.mosaic.tiles import Ref

ROWS = 4  # Each warp takes a row, in runs of 64 columns.
WIDE = 256  # In a strip of one row, each warp takes 64 of every 256 columns.


def _layout(rows: int) -> Any:
    tiling = ((1, WIDE), (64,), (2,)) if rows == 1 else ((ROWS, 64), (2,))
    return plgpu.Layout.TILED(plgpu.Tiling(tiling), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def load(strip: Ref) -> Shaped[Array, "rows columns"]:
    return plgpu.load(strip, layout=_layout(strip.shape[0]), optimized=False)


def load_per_row(vector: Ref, shape: tuple[int, ...]) -> Shaped[Array, "rows columns"]:
    return _spread(plgpu.load(vector, layout=_layout(shape[0]).reduce(1), optimized=False), shape, 0)


def load_per_column(vector: Ref, shape: tuple[int, ...]) -> Shaped[Array, "rows columns"]:
    return _spread(plgpu.load(vector, layout=_layout(shape[0]).reduce(0), optimized=False), shape, 1)


def zeros(shape: tuple[int, ...]) -> Float[Array, "rows columns"]:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), _layout(shape[0]))


def per_row(vector: Shaped[Array, " rows"], shape: tuple[int, ...]) -> Shaped[Array, "rows columns"]:
    return _spread(vector, shape, 0)


def _spread(vector: Array, shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), _layout(shape[0]))

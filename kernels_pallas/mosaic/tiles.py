"""Tiles: matrices of 64 rows, held in the registers of one warpgroup or in shared memory.

A vector with one entry per row of a tile is spread over the threads differently from one with an entry per column,
so each is loaded for the use that it will have.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

Ref: TypeAlias = Any  # A view of global or shared memory, or a barrier.

BLOCK = 64  # The rows of one tensor-core product, and the 16-bit columns of one 128-byte swizzle.
LOG2_E = math.log2(math.e)  # The hardware raises 2 to a power, not e.


def pad(x: Array, *axes: int, to: int = BLOCK, **filling: Any) -> Array:
    """Extends each of `axes` to a multiple of `to`. For use outside kernels."""
    return jnp.pad(x, [(0, -size % to if axis in axes else 0) for axis, size in enumerate(x.shape)], **filling)


def shared(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory for tiles, arranged as the tensor cores read them."""
    tiling = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))  # type: ignore[abstract, unused-ignore]
    swizzle = plgpu.SwizzleTransform(128)  # type: ignore[abstract, unused-ignore]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def bytes_of(buffers: Sequence[Any]) -> int:
    """In shared memory, where each starts at a multiple of 1,024."""
    return sum(-(-math.prod(x.shape) * jnp.dtype(x.dtype).itemsize // 1024) * 1024 for x in buffers)


def reciprocal(x: Array) -> Array:
    """Of a positive x. Dividing takes many instructions, and rsqrt one."""
    return jnp.square(lax.rsqrt(x))


def sigmoid(x: Array) -> Array:
    return reciprocal(1 + jnp.exp(-x.astype(jnp.float32)))


def transposed(tile: Ref) -> Ref:
    return tile.transpose((1, 0))


def zeros(columns: int = BLOCK) -> Float[Array, "BLOCK columns"]:
    return plgpu.layout_cast(jnp.zeros((BLOCK, columns), jnp.float32), plgpu.Layout.WGMMA)


def full_per_row(value: float) -> Float[Array, " BLOCK"]:
    return plgpu.layout_cast(jnp.full(BLOCK, value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))


def row_index() -> Int[Array, "BLOCK BLOCK"]:
    return plgpu.broadcasted_iota(jnp.int32, (BLOCK, BLOCK), 0, layout=plgpu.Layout.WGMMA)


def column_index() -> Int[Array, "BLOCK BLOCK"]:
    return plgpu.broadcasted_iota(jnp.int32, (BLOCK, BLOCK), 1, layout=plgpu.Layout.WGMMA)


def rows() -> Int[Array, " BLOCK"]:
    return plgpu.broadcasted_iota(jnp.int32, (BLOCK,), 0, layout=plgpu.Layout.WGMMA.reduce(1))


def band(first: Int[Array, " BLOCK"], last: Int[Array, " BLOCK"], dtype: DTypeLike) -> Float[Array, "BLOCK BLOCK"]:
    """1 in each row's columns from `first` to `last`, else 0. In 16 bits, this arithmetic is cheaper than comparing."""
    columns = plgpu.broadcasted_iota(jnp.int32, (BLOCK,), 0, layout=plgpu.Layout.WGMMA.reduce(0)).astype(jnp.float32)
    centre, radius = (per_row(0.5 * x.astype(jnp.float32)).astype(dtype) for x in (last + first, last - first + 2))
    return jnp.minimum(jnp.maximum(radius - jnp.abs(per_column(columns).astype(dtype) - centre), 0), 1)


def load(tile: Ref) -> Float[Array, "BLOCK columns"]:
    """Reads a tile of shared memory, in its own type."""
    return plgpu.load(tile, layout=plgpu.Layout.WGMMA)


def load_global(tile: Ref) -> Shaped[Array, "BLOCK columns"]:
    return plgpu.load(tile, layout=plgpu.Layout.WGMMA, optimized=False)


def load_per_row(vector: Ref) -> Shaped[Array, " BLOCK"]:
    return plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def per_row(vector: Shaped[Array, " BLOCK"], columns: int = BLOCK) -> Shaped[Array, "BLOCK columns"]:
    """`vector[:, None]`, broadcast."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (BLOCK, columns), (0,)), plgpu.Layout.WGMMA)


def scale_rows(tile: Float[Array, "BLOCK columns"], factors: Float[Array, " BLOCK"]) -> Float[Array, "BLOCK columns"]:
    return tile * per_row(factors, tile.shape[1])


def load_per_column(vector: Ref) -> Shaped[Array, " columns"]:
    return plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)


def per_column(vector: Shaped[Array, " columns"]) -> Shaped[Array, "BLOCK columns"]:
    """`vector[None, :]`, broadcast."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (BLOCK, len(vector)), (1,)), plgpu.Layout.WGMMA)

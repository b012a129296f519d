"""Tiles: matrices of 64 rows, held in the registers of one warpgroup or in shared memory.

A vector with one entry per row of a tile is spread over the threads differently from one with an entry per column,
so each is loaded for the use that it will have.
"""

from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

Ref: TypeAlias = Any  # A view of global or shared memory, or a barrier.

BLOCK = 64  # The rows of one tensor-core product, and the 16-bit columns of one 128-byte swizzle.


def pad(x: Array, *axes: int, mode: str = "constant") -> Array:
    """Extends each of `axes` to a multiple of BLOCK. For use outside kernels."""
    return jnp.pad(x, [(0, -size % BLOCK if axis in axes else 0) for axis, size in enumerate(x.shape)], mode=mode)


def shared(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory for tiles, arranged as the tensor cores read them."""
    tiling = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))  # type: ignore[abstract, unused-ignore]
    swizzle = plgpu.SwizzleTransform(128)  # type: ignore[abstract, unused-ignore]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def transposed(tile: Ref) -> Ref:
    return tile.transpose((1, 0))


def zeros(columns: int) -> Float[Array, "BLOCK columns"]:
    return plgpu.layout_cast(jnp.zeros((BLOCK, columns), jnp.float32), plgpu.Layout.WGMMA)


def full_per_row(value: float) -> Float[Array, " BLOCK"]:
    return plgpu.layout_cast(jnp.full(BLOCK, value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))


def row_index() -> Int[Array, "BLOCK BLOCK"]:
    return plgpu.broadcasted_iota(jnp.int32, (BLOCK, BLOCK), 0, layout=plgpu.Layout.WGMMA)


def column_index() -> Int[Array, "BLOCK BLOCK"]:
    return plgpu.broadcasted_iota(jnp.int32, (BLOCK, BLOCK), 1, layout=plgpu.Layout.WGMMA)


def load(tile: Ref) -> Float[Array, "BLOCK columns"]:
    """Reads a tile of shared memory as float32."""
    return plgpu.load(tile, layout=plgpu.Layout.WGMMA).astype(jnp.float32)


def load_global(tile: Ref) -> Shaped[Array, "BLOCK columns"]:
    return plgpu.load(tile, layout=plgpu.Layout.WGMMA, optimized=False)


def load_per_row(vector: Ref) -> Shaped[Array, " BLOCK"]:
    return plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def per_row(vector: Shaped[Array, " BLOCK"], columns: int = BLOCK) -> Shaped[Array, "BLOCK columns"]:
    """`vector[:, None]`, broadcast."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (BLOCK, columns), (0,)), plgpu.Layout.WGMMA)


def scale_rows(tile: Float[Array, "BLOCK columns"], factors: Float[Array, " BLOCK"]) -> Float[Array, "BLOCK columns"]:
    return tile * per_row(factors, tile.shape[1])


def per_column(vector: Ref) -> Shaped[Array, "BLOCK BLOCK"]:
    """`vector[None, :]`, read from memory and broadcast."""
    values = plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(values, (BLOCK, BLOCK), (1,)), plgpu.Layout.WGMMA)

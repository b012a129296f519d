"""The grouped product on GPUs. A tile of 64 rows that straddles groups meets each of their matrices in turn, with the
other groups' rows zeroed. So no row moves, and the waste is at most one tile for each group.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from kernels_pallas.mosaic import copies, tiles
from kernels_pallas.mosaic.copies import tokens
from kernels_pallas.mosaic.launch import check_operands, check_shapes, launch
from kernels_pallas.mosaic.product import dot
from kernels_pallas.mosaic.tiles import BLOCK, Ref, pad, transposed

ENOUGH_BLOCKS = 512  # For several on each multiprocessor of a large GPU.


def grouped_matmul(
    x: Float[Array, "M I"], w: Float[Array, "E O I"], sizes: Int[Array, " E"], *, interpret: bool
) -> Float[Array, "M O"]:
    check_operands("grouped product", interpret, x=x)
    check_shapes(dict(zip("MEOI", (len(x), *w.shape), strict=True)), x=(x, "MI"), sizes=(sizes, "E"))
    edges = jnp.cumulative_sum(sizes, include_initial=True).astype(jnp.int32)
    return _product(pad(x, 0, 1), pad(w, 1, 2), edges, interpret)[: len(x), : w.shape[1]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _product(x: Array, w: Array, edges: Array, interpret: bool) -> Array:
    return _rows(x, w.astype(x.dtype), edges, True, interpret)


def _backward_rule(interpret: bool, saved: tuple[Array, ...], dy: Array) -> tuple[Array, Array, None]:
    x, w, edges = saved
    return (
        _rows(dy, w.astype(x.dtype), edges, False, interpret),
        _matrices(dy, x, edges, interpret).astype(w.dtype),
        None,
    )


_product.defvjp(lambda x, w, edges, interpret: (_product(x, w, edges, interpret), (x, w, edges)), _backward_rule)


def _width(size: int) -> int:
    """The widest tile that divides `size` and leaves registers for several blocks on a multiprocessor."""
    return next(width for width in (192, 128, 64) if size % width == 0)


def _only(group: Array, edges: Ref, index: Array, tile: Ref) -> Array:
    """`tile`, with zeros where `index` is not a row of `group`."""
    return jnp.where((edges[group] <= index) & (index < edges[group + 1]), tiles.load(tile), 0)


@functools.partial(jax.jit, static_argnames=("transpose", "interpret"))
def _rows(x: Array, w: Array, edges: Array, transpose: bool, interpret: bool) -> Array:
    """x wᵀ, or without `transpose` x w."""
    (rows, depth), size = (len(x), x.shape[1] // BLOCK), w.shape[1 if transpose else 2]
    width, starts = _width(size), jnp.arange(0, rows, BLOCK)
    groups = jnp.stack([(edges[1:-1] <= row[:, None]).sum(1) for row in (starts, starts + BLOCK - 1)], axis=1)

    def kernel(point: list[Array], x: Ref, w: Ref, edges: Ref, groups: Ref, y: Ref, y_tile: Ref) -> None:
        i, j = lax.div(point[0], jnp.int32(size // width)), lax.rem(point[0], jnp.int32(size // width))
        first, columns = groups[i, 0], tokens(j, width)

        def locate(n: Array) -> tuple[Array, Array]:
            return first + lax.div(n, jnp.int32(depth)), tokens(lax.rem(n, jnp.int32(depth)))

        def sources(n: Array) -> list[Ref]:
            group, inner = locate(n)
            return [x.at[tokens(i), inner], w.at[group, columns, inner] if transpose else w.at[group, inner, columns]]

        def step(n: Array, total: Array, x: Ref, w: Ref) -> Array:
            mine = _only(locate(n)[0], edges, i * BLOCK + tiles.row_index(), x)
            return dot(mine, transposed(w) if transpose else w, total)

        total = copies.pipeline(step, sources, (groups[i, 1] + 1 - first) * depth, tiles.zeros(width))
        copies.store(total, y_tile, y.at[tokens(i), columns])

    return launch(
        "grouped_matmul_forward" if transpose else "grouped_matmul_backward_rows",
        kernel,
        [x, w, edges, groups.astype(jnp.int32)],
        outputs=[jax.ShapeDtypeStruct((rows, size), x.dtype)],
        scratch=[tiles.shared((BLOCK, width), x.dtype)],
        grid={"tile": rows // BLOCK * (size // width)},
        interpret=interpret,
    )[0]


@functools.partial(jax.jit, static_argnames="interpret")
def _matrices(dy: Array, x: Array, edges: Array, interpret: bool) -> Array:
    """dyᵀ x for each group. Few large groups would leave the GPU idle, so each is summed in several shares."""
    (rows, fan_out), fan_in, count = dy.shape, x.shape[1], len(edges) - 1
    width = _width(fan_in)
    shares = max(1, min(ENOUGH_BLOCKS // (count * (fan_out // BLOCK) * (fan_in // width)), rows // (8 * BLOCK * count)))
    cuts = edges[:-1, None] + jnp.diff(edges)[:, None] // shares * jnp.arange(shares, dtype=jnp.int32)

    def kernel(point: list[Array], dy: Ref, x: Ref, edges: Ref, dw: Ref) -> None:
        share, i, j = point
        first = jnp.minimum(lax.div(edges[share], jnp.int32(BLOCK)), rows // BLOCK - 1)
        last = jnp.maximum(lax.div(edges[share + 1] - 1, jnp.int32(BLOCK)), first)

        def sources(n: Array) -> list[Ref]:
            return [dy.at[tokens(first + n), tokens(i)], x.at[tokens(first + n), tokens(j, width)]]

        def step(n: Array, total: Array, dy: Ref, x: Ref) -> Array:
            return dot(_only(share, edges, (first + n) * BLOCK + tiles.column_index(), transposed(dy)), x, total)

        total = copies.pipeline(step, sources, last + 1 - first, tiles.zeros(width))
        copies.store_directly(total, dw.at[share, tokens(i), tokens(j, width)])

    (dw,) = launch(
        "grouped_matmul_backward_matrices",
        kernel,
        [dy, x, jnp.append(cuts, edges[-1])],
        outputs=[jax.ShapeDtypeStruct((count * shares, fan_out, fan_in), jnp.float32)],
        grid={"share": count * shares, "row": fan_out // BLOCK, "column": fan_in // width},
        interpret=interpret,
    )
    return dw.reshape(count, shares, fan_out, fan_in).sum(1)

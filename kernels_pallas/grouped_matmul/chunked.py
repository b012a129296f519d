"""The grouped product as a loop over blocks of rows, each within one group.

Its cost follows the number of rows, plus half a block for each group that has any. `jax.lax.ragged_dot` expands to a
dense product over all groups.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.precision import matmul, unfused


@jax.custom_vjp
def grouped_matmul(x: Float[Array, "M I"], w: Float[Array, "E O I"], sizes: Int[Array, " E"]) -> Float[Array, "M O"]:
    return _apply("MI,OI->MO", x, w, sizes, w.shape[1])


def _block_size(rows: int, groups: int) -> int:
    """A power of two near a quarter of the average group. Small blocks waste bandwidth, large ones arithmetic."""
    return min(rows, 1 << min(max((rows // groups).bit_length() - 3, 6), 10))


def _for_blocks(
    rows: int, sizes: Array, body: Callable[[Array, Array, Bool[Array, "M 1"], Array], Array], carry: Array
) -> Array:
    """Calls `body(group, first row, which of the block's rows are its to handle, carry)` for each block."""
    block = _block_size(rows, len(sizes))
    counts = -(-sizes // block)
    ends, block_ends = sizes.cumsum(), counts.cumsum()

    def visit(i: Array, carry: Array) -> Array:
        group = (block_ends <= i).sum()
        first = ends[group] - sizes[group] + (i - block_ends[group] + counts[group]) * block
        start = jnp.minimum(first, rows - block)
        index = start + jnp.arange(block)[:, None]
        return body(group, start, (index >= first) & (index < ends[group]), carry)

    return jax.lax.fori_loop(0, block_ends[-1], visit, carry)


def _apply(spec: str, x: Array, w: Array, sizes: Array, width: int) -> Array:
    w = unfused(w.astype(x.dtype))  # Once, not for each block.

    def body(group: Array, start: Array, mine: Array, y: Array) -> Array:
        rows, before = (jax.lax.dynamic_slice_in_dim(v, start, len(mine)) for v in (x, y))
        product = matmul(spec, rows, w[group], x.dtype).astype(x.dtype)
        return jax.lax.dynamic_update_slice_in_dim(y, jnp.where(mine, product, before), start, 0)

    return _for_blocks(len(x), sizes, body, jnp.zeros((len(x), width), x.dtype))


def _backward(saved: tuple[Array, Array, Array], dy: Array) -> tuple[Array, Array, None]:
    x, w, sizes = saved

    def body(group: Array, start: Array, mine: Array, dw: Array) -> Array:
        rows, d_rows = (jax.lax.dynamic_slice_in_dim(v, start, len(mine)) for v in (x, dy))
        product = matmul("MO,MI->OI", jnp.where(mine, d_rows, 0), rows, x.dtype)
        return jax.lax.dynamic_update_index_in_dim(dw, dw[group] + product, group, 0)

    dw = _for_blocks(len(x), sizes, body, jnp.zeros(w.shape, jnp.float32))
    return _apply("MO,OI->MI", dy, w, sizes, w.shape[2]), dw.astype(w.dtype), None


grouped_matmul.defvjp(lambda x, w, sizes: (grouped_matmul(x, w, sizes), (x, w, sizes)), _backward)

"""The softmax's part of the gradient on GPUs. A warpgroup takes one row of logits, and goes over it twice.

The first pass finds the logsumexp with a running maximum (arXiv 1805.02867), and the second writes the gradient. A row
that fits waits in shared memory between them, so the logits are read from global memory once, and otherwise twice.
The few entries at the targets are corrected afterwards, which spares comparing every column with every target.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas.mosaic import strips, target
from kernels_pallas.mosaic.copies import store_directly, tokens
from kernels_pallas.mosaic.launch import check_shapes, launch
from kernels_pallas.mosaic.tiles import Ref, bytes_of, pad

STRIP = 8 * strips.WIDEST  # Columns at a time: each thread has eight loads in flight.
MAX_KEPT_BYTES = 110 << 10  # With more, a multiprocessor would hold one block, and idle while that waits for memory.


def cross_entropy(
    logits: Float[Array, "N V"],
    weights: Float[Array, "N G"],
    targets: Int[Array, "N G"],
    vocab_size: int,
    z_loss: float,
    *,
    interpret: bool,
) -> tuple[Float[Array, " N"], Float[Array, "N V"]]:
    rows, columns = logits.shape
    check_shapes({"N": rows, "G": targets.shape[1]}, weights=(weights, "NG"), targets=(targets, "NG"))
    # A lone strip has no other to overlap, so it must lie within the row. And a thread's 16 bytes must be aligned.
    padded = pad(logits, 1, to=strips.WIDEST if vocab_size <= STRIP else 8)
    # The barrier keeps XLA from wrapping the kernel in a fusion with the slice that a loop takes of the weights.
    weight = lax.optimization_barrier(weights.sum(1, keepdims=True))
    lse, gradient = _softmax(padded, weight, vocab_size, z_loss, interpret)

    # Equal targets of one row write equal values, so the order of the writes does not matter.
    softmax = weight * (1 + 2 * z_loss * lse) * jnp.exp(jnp.take_along_axis(logits, targets, 1) - lse)
    wanted = (weights[:, None] * (targets[:, :, None] == targets[:, None])).sum(2)
    gradient = gradient.at[jnp.arange(rows)[:, None], targets].set((softmax - wanted).astype(logits.dtype))
    return lse[:, 0], gradient[:, :columns]


@functools.partial(jax.jit, static_argnames=("vocab_size", "z_loss", "interpret"))
def _softmax(logits: Array, weight: Array, vocab_size: int, z_loss: float, interpret: bool) -> Sequence[Array]:
    """Returns lse and weight (1 + 2 z_loss · lse) softmax(logits)."""
    rows, columns = logits.shape
    whole = (vocab_size - 1) // STRIP  # The strips before the last, which alone can hold padding.
    # The last strip ends with the row, and so may overlap the one before it.
    size = -(-(columns - whole * STRIP) // strips.WIDEST) * strips.WIDEST
    last, start = pl.ds(columns - size, size), columns - size
    kept = plgpu.SMEM((1, whole * STRIP), logits.dtype)
    room = MAX_KEPT_BYTES if interpret else min(MAX_KEPT_BYTES, target.of_gpu().shared_bytes)
    keeps = 0 < bytes_of([kept]) <= room

    def kernel(point: list[Array], logits: Ref, weight: Ref, lse_out: Ref, gradient: Ref, *scratch: Ref) -> None:
        row = pl.ds(point[0], 1)

        def summed(z: Array, top: Array) -> Array:
            return jnp.exp(z - strips.per_row(top, z.shape)).sum(axis=1)

        def read(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            strip = strips.load(logits.at[row, tokens(i, STRIP)])
            if keeps:  # Each thread reads back only what it has written, so no barrier is needed.
                store_directly(strip, scratch[0].at[:, tokens(i, STRIP)])
            z = strip.astype(jnp.float32)
            top = jnp.maximum(sums[0], z.max(axis=1))
            return top, sums[1] * jnp.exp(sums[0] - top) + summed(z, top)

        index = strips.column_index((1, size)) + start
        tail = jnp.where(index < vocab_size, strips.load(logits.at[row, last]).astype(jnp.float32), -jnp.inf)
        top = tail.max(axis=1)
        total = summed(jnp.where(index >= whole * STRIP, tail, -jnp.inf), top)
        if whole:
            top, total = lax.fori_loop(0, whole, read, (top, total))
        lse = top + jnp.log(total)
        store_directly(lse, lse_out.at[point[0]])
        factor = strips.load_row_values(weight.at[point[0]], (1, STRIP)) * (1 + 2 * z_loss * lse)

        def write(z: Array, destination: Ref) -> None:
            softmax = jnp.exp(z.astype(jnp.float32) - strips.per_row(lse, z.shape))
            store_directly(strips.per_row(factor, z.shape) * softmax, destination)

        def revisit(n: Array, _: None) -> None:
            here = tokens(whole - 1 - n, STRIP)  # The strips that were read last are the likeliest to be in the cache.
            write(strips.load(scratch[0].at[:, here] if keeps else logits.at[row, here]), gradient.at[row, here])

        write(tail, gradient.at[row, last])
        if whole:
            lax.fori_loop(0, whole, revisit, None)

    outputs = [jax.ShapeDtypeStruct((rows, 1), jnp.float32), logits]
    scratch = [kept] if keeps else []
    inputs, grid = [logits, weight], {"row": rows}
    return launch("cross_entropy", kernel, inputs, outputs=outputs, scratch=scratch, grid=grid, interpret=interpret)

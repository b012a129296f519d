"""Moving tiles between global memory, shared memory and registers.

The copy engine (TMA) and the tensor cores reach shared memory asynchronously. Every fence and wait that orders their
accesses with the threads' own is in this file, so the kernels need none.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from kernels_pallas.mosaic.tiles import BLOCK, Ref, shared

Carry = TypeVar("Carry")


def tokens(block: Array) -> Any:
    """The slice of the time axis that makes up a block."""
    return pl.ds(block * BLOCK, BLOCK)


def fetch(sources: Sequence[Ref], tiles: Sequence[Ref], barrier: Ref) -> None:
    """Fills tiles that have not been used yet. `barrier` expects one arrival for each."""
    for source, tile in zip(sources, tiles, strict=True):
        plgpu.copy_gmem_to_smem(source, tile, barrier)
    plgpu.barrier_wait(barrier)


def pipeline(
    body: Callable[..., Carry], sources: Callable[[Array], Sequence[Ref]], steps: Array | int, carry: Carry
) -> Carry:
    """Runs `carry = body(step, carry, *copies)` for at least one step, with `sources(step)` copied to shared memory.

    There are two buffers for each source: the next step's copy proceeds during this step's arithmetic.
    """

    def run(buffers: Sequence[Ref], barriers: Ref) -> Carry:
        def start(step: Array) -> None:
            slot = step & 1
            for source, buffer in zip(sources(step), buffers, strict=True):
                plgpu.copy_gmem_to_smem(source, buffer.at[slot], barriers.at[slot])

        def iterate(step: Array, carry: Carry) -> Carry:
            slot = step & 1
            pl.when(step + 1 < steps)(lambda: start(step + 1))
            plgpu.barrier_wait(barriers.at[slot])
            carry = body(step, carry, *(buffer.at[slot] for buffer in buffers))
            plgpu.commit_smem()  # This step's reads must precede the copy that refills its buffers.
            return carry

        start(jnp.int32(0))
        return lax.fori_loop(jnp.int32(0), jnp.int32(steps), iterate, carry)

    def double_buffer(source: Ref) -> Any:
        is_tile = len(source.shape) == 2 and source.shape[0] == BLOCK
        return (shared if is_tile else plgpu.SMEM)((2, *source.shape), source.dtype)

    buffers = [double_buffer(source) for source in sources(jnp.int32(0))]
    return pl.run_scoped(run, buffers, plgpu.Barrier(num_arrivals=len(buffers), num_barriers=2))


def stage(value: Array, tile: Ref) -> Ref:
    """Rounds `value` into a tile from which products can read it."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # An earlier `store` may still be reading the tile.
    tile[...] = value.astype(tile.dtype)
    plgpu.commit_smem()
    return tile


def store(value: Array, tile: Ref, destination: Ref) -> None:
    """Starts to write `value` to global memory by way of `tile`, from which products can read it meanwhile."""
    plgpu.copy_smem_to_gmem(stage(value, tile), destination)


def store_directly(value: Array, destination: Ref) -> None:
    """Writes from registers to global memory, which suits vectors and what is written only once."""
    if hasattr(plgpu, "store"):
        plgpu.store(destination, value, optimized=False)
    else:  # Before jax 0.12, assignment does not insist on an optimised transfer.
        destination[...] = value


def finish_stores() -> None:
    plgpu.wait_smem_to_gmem(0)

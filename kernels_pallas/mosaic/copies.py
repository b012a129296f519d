"""Moving tiles between global memory, shared memory and registers.

The copy engine and the tensor cores reach shared memory asynchronously. Every fence, wait and barrier that orders their
accesses with the threads' own is in this file, so the kernels need none.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from kernels_pallas.mosaic import target
from kernels_pallas.mosaic.tiles import BLOCK, Ref, bytes_of, shared

Carry = TypeVar("Carry")


def tokens(block: Array | int, size: int = BLOCK) -> Any:
    """The slice of an axis that makes up a block."""
    return pl.ds(block * size, size)


def fetch(sources: Sequence[Ref], tiles: Sequence[Ref], barrier: Ref, *, used: bool = False) -> None:
    """Fills tiles, which may have been `used` before. `barrier` expects one arrival for each."""
    if used:
        _await_readers()
        _commit()
    _start(sources, tiles, barrier)
    _await(barrier)


def pipeline(
    body: Callable[..., Carry], sources: Callable[[Array], Sequence[Ref]], steps: Array | int, carry: Carry
) -> Carry:
    """Runs `carry = body(step, carry, *copies)` for at least one step, with `sources(step)` copied to shared memory.

    Where there is room, each source has two buffers, and the next step's copy proceeds during this step's arithmetic.
    """
    first, gpu = sources(jnp.int32(0)), target.current()
    if (size := bytes_of(first)) > gpu.shared_bytes:
        raise ValueError(f"A Pallas kernel lacks {size - gpu.shared_bytes:,} bytes of shared memory on this GPU")
    ahead = int(2 * size <= gpu.shared_bytes)

    def run(buffers: Sequence[Ref], barriers: Ref) -> Carry:
        def start(step: Array) -> None:
            _start(sources(step), [buffer.at[step & ahead] for buffer in buffers], barriers.at[step & ahead])

        def iterate(step: Array, carry: Carry) -> Carry:
            awaits_first = ahead and not gpu.copy_engine  # cp.async awaits all copies, the next step's too.
            if awaits_first:
                _await(barriers.at[step & ahead])
            pl.when(step + ahead < steps)(lambda: start(step + ahead))
            if not awaits_first:
                _await(barriers.at[step & ahead])
            carry = body(step, carry, *(buffer.at[step & ahead] for buffer in buffers))
            _commit()  # This step's reads must precede the copy that refills its buffers.
            return carry

        if ahead:
            start(jnp.int32(0))
        return lax.fori_loop(jnp.int32(0), jnp.int32(steps), iterate, carry)

    def buffer_for(source: Ref) -> Any:
        return (shared if _is_tile(source) else plgpu.SMEM)((1 + ahead, *source.shape), source.dtype)

    return pl.run_scoped(run, [*map(buffer_for, first)], plgpu.Barrier(num_arrivals=len(first), num_barriers=1 + ahead))


def stage(value: Array, tile: Ref) -> Ref:
    """Rounds `value` into a tile from which products can read it."""
    stage_all([value], [tile])
    return tile


def stage_all(values: Iterable[Array], tiles: Sequence[Ref]) -> None:
    _await_readers()
    for value, tile in zip(values, tiles, strict=True):
        tile[...] = value.astype(tile.dtype)
    _commit()


def store(value: Array, tile: Ref, destination: Ref) -> Ref:
    """Starts to write `value` to global memory by way of `tile`, from which products can read it meanwhile."""
    store_all([value], [tile], [destination])
    return tile


def store_all(values: Iterable[Array], tiles: Sequence[Ref], destinations: Sequence[Ref]) -> None:
    stage_all(values, tiles)
    for tile, destination in zip(tiles, destinations, strict=True):
        if target.current().copy_engine:
            plgpu.copy_smem_to_gmem(tile, destination)
        else:
            whole_rows = plgpu.Layout.SMEM_GMEM_COPY(tile.shape, tile.dtype, swizzle=128)
            store_directly(plgpu.load(tile, layout=whole_rows), destination)


def store_directly(value: Array, destination: Ref) -> None:
    """Writes from registers to global memory, which suits vectors and what is written only once."""
    if value.shape == (1,):  # Pallas takes this for a scalar, and can store that only as one.
        destination[0] = value.max(axis=0).astype(destination.dtype)
    elif hasattr(plgpu, "store"):
        plgpu.store(destination, value.astype(destination.dtype), optimized=False)
    else:  # Before jax 0.12, assignment does not insist on an optimised transfer.
        destination[...] = value.astype(destination.dtype)


def exchange(values: Sequence[Array], buffer: Ref) -> None:
    """Writes `values` to an unused buffer of shared memory, from which any thread can then read them in any layout."""
    for i, value in enumerate(values):
        store_directly(value, buffer.at[i])
    _commit()


def finish_stores() -> None:
    if target.current().copy_engine:
        plgpu.wait_smem_to_gmem(0)


def _start(sources: Sequence[Ref], tiles: Sequence[Ref], barrier: Ref) -> None:
    for source, tile in zip(sources, tiles, strict=True):
        if target.current().copy_engine:
            plgpu.copy_gmem_to_smem(source, tile, barrier)
        elif _is_tile(source):
            _copy_by_threads(source, tile)
        else:
            plgpu.copy_gmem_to_smem(source, tile, None, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


def _is_tile(source: Ref) -> bool:
    return len(source.shape) == 2 and source.shape[0] % BLOCK == 0


def _copy_by_threads(source: Ref, tile: Ref) -> None:
    """Pallas's cp.async fails on `x.at[row, tokens, head]`, so that is copied as the first columns of a matrix."""
    tiling, swizzle = transforms = shared(tile.shape, tile.dtype).transforms
    only_read: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}  # From jax 0.12 on.

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(**only_read), plgpu.RefType(transforms)))
    def copy(launch: Any, source: Any, tile: Any) -> None:
        (rows, columns), ((stride, _), _) = source.type.shape, source.type.get_strides_and_offset()
        matrix = type(source.type).get((rows, stride), source.type.element_type)
        launch.async_copy(
            src_ref=mosaic.utils.ptr_as_memref(mosaic.utils.memref_ptr(source), matrix),
            dst_ref=tile,
            gmem_slice=(slice(None), slice(0, columns)),
            gmem_transform=mosaic.TileTransform(tiling.tiling),
            swizzle=swizzle.swizzle,
            oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
            implementation=mosaic.AsyncCopyImplementation.CP_ASYNC,
        )

    copy(source, tile)


def _await(barrier: Ref) -> None:
    if target.current().copy_engine:
        plgpu.barrier_wait(barrier)
    else:
        plgpu.wait_gmem_to_smem(0)


def _await_readers() -> None:
    """Waits for the earlier stores to read their tiles, and for all four warps."""
    if target.current().copy_engine:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    else:
        _commit()


def _commit() -> None:
    """Orders the threads' reads and writes before what the asynchronous units do next. It too gathers the warps."""
    if target.current().copy_engine:
        plgpu.commit_smem()
    else:
        plgpu.inline_mgpu()(lambda _: mosaic.warpgroup_barrier())()

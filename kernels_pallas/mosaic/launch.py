"""Runs a kernel on a GPU, or anywhere under the race-detecting interpreter."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from kernels_pallas.mosaic import copies, interpreter, target
from kernels_pallas.mosaic.tiles import bytes_of

_GRID_LIMIT = 65535  # CUDA's, on every axis of the grid but the last.
_COMPILER_PARAMS = plgpu.CompilerParams(
    # Lane semantics takes the layouts as written; the default infers them, and does not finish on the scans.
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    approx_math=True,
    unsafe_no_auto_barriers=True,  # `copies` has all that are needed, which is far fewer.
)


def check_operands(kernel: str, interpret: bool, **operands: Array) -> None:
    """Raises ValueError unless the tensor cores can multiply the operands."""
    allowed = ("bfloat16", "float16", "float32") if interpret else ("bfloat16", "float16")
    dtypes = {jnp.dtype(x.dtype).name for x in operands.values()}
    if len(dtypes) > 1 or not dtypes <= set(allowed):
        found = ", ".join(f"{name} is {x.dtype}" for name, x in operands.items())
        raise ValueError(f"The Pallas {kernel} kernel needs operands of one type, {' or '.join(allowed)}, but {found}")


def check_shapes(sizes: dict[str, int], /, **operands: tuple[Array, str]) -> None:
    """Each operand comes with its axes. The copy engine fills what lies out of bounds with zeros, and says nothing."""
    for name, (array, axes) in operands.items():
        if array.shape != (shape := tuple(sizes[axis] for axis in axes)):
            raise ValueError(f"Shapes disagree: {name} is {array.shape}, but the others imply {shape}")


def launch(
    name: str,
    body: Callable[..., None],
    inputs: Sequence[Any],
    *,
    outputs: Sequence[Any],
    updated: Sequence[Array] = (),
    scratch: Sequence[Any] = (),
    grid: dict[str, int],
    interpret: bool,
) -> Sequence[Any]:
    """Calls `body(point, *inputs, *updated, *outputs, *scratch)` on one warpgroup for each point of the grid.

    Inputs are trees of arrays, and outputs trees of anything with a shape and a type. The `updated` arrays are
    written in place, and come first among the results.
    """
    for axis, size in list(grid.items())[:-1]:
        if size > _GRID_LIMIT:
            raise ValueError(f"{name} takes a {axis} axis of at most {_GRID_LIMIT} on each device, not {size}")

    # A grid axis that shared its name with an axis of the caller's mesh would silently give the device's index.
    axes = tuple(f"{name}_{axis}" for axis in grid)

    gpu = target.INTERPRETER if interpret else target.of_gpu()
    spare = gpu.shared_bytes - bytes_of([x for x in scratch if not isinstance(x, plgpu.Barrier)])
    if spare < 0:
        raise ValueError(f"{name} lacks {-spare:,} bytes of shared memory on this GPU")

    leaves, tree = jax.tree.flatten((*inputs, *updated, *outputs))
    arrays = jax.tree.leaves(inputs)
    results = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves[len(arrays) :])

    def call(*operands: Array) -> list[Array]:
        in_place = [jax.new_ref(x) for x in operands[len(arrays) :]]

        def kernel(*refs: Any) -> None:
            refs = (*refs[: len(arrays)], *in_place, *refs[len(arrays) :])
            with target.tracing(dataclasses.replace(gpu, shared_bytes=spare)):
                point = [lax.axis_index(axis) for axis in axes]
                body(point, *jax.tree.unflatten(tree, refs[: len(leaves)]), *refs[len(leaves) :])
                copies.finish_stores()

        written = plgpu.kernel(
            kernel,
            out_type=results[len(updated) :],
            scratch_types=tuple(scratch),
            grid=tuple(grid.values()),
            grid_names=axes,
            kernel_name=name,
            compiler_params=_COMPILER_PARAMS,
            interpret=interpreter.settings() if interpret else None,
        )(*operands[: len(arrays)])
        return [*map(jax.freeze, in_place), *written]

    operands = [*arrays, *updated]
    found = interpreter.call(call, operands, results) if interpret else call(*operands)
    return jax.tree.unflatten(jax.tree.structure([*updated, *outputs]), found)

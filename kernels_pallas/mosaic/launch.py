"""Runs a kernel on a Hopper GPU, or anywhere under the race-detecting interpreter."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from kernels_pallas.mosaic import copies, interpreter, product

OLDEST_JAX = (0, 11, 2)
_GRID_LIMIT = 65535  # CUDA's, on every axis of the grid but the last.


def check_operands(kernel: str, interpret: bool, **operands: Array) -> None:
    """Raises ValueError unless this JAX can run the kernels and the tensor cores can multiply the operands."""
    if jax.__version_info__ < OLDEST_JAX:
        raise ValueError(f"The Pallas {kernel} kernel needs jax 0.11.2 or later (Python 3.12), not {jax.__version__}")
    allowed = ("bfloat16", "float16", "float32") if interpret else ("bfloat16", "float16")
    dtypes = {jnp.dtype(x.dtype).name for x in operands.values()}
    if len(dtypes) > 1 or not dtypes <= set(allowed):
        found = ", ".join(f"{name} is {x.dtype}" for name, x in operands.items())
        raise ValueError(f"The Pallas {kernel} kernel needs operands of one type, {' or '.join(allowed)}, but {found}")


def launch(
    name: str,
    body: Callable[..., None],
    inputs: Sequence[Array],
    *,
    outputs: Sequence[jax.ShapeDtypeStruct],
    scratch: Sequence[Any],
    grid: dict[str, int],
    interpret: bool,
) -> Sequence[Array]:
    """Calls `body(dot, point, *inputs, *outputs, *scratch)` on one warpgroup for each point of the grid."""
    for axis, size in list(grid.items())[:-1]:
        if size > _GRID_LIMIT:
            raise ValueError(f"{name} takes a {axis} axis of at most {_GRID_LIMIT} on each device, not {size}")

    # A grid axis that shared its name with an axis of the caller's mesh would silently give the device's index.
    axes = tuple(f"{name}_{axis}" for axis in grid)

    def kernel(*refs: Any) -> None:
        body(product.plain if interpret else product.wgmma, [lax.axis_index(axis) for axis in axes], *refs)
        copies.finish_stores()

    call = plgpu.kernel(
        kernel,
        out_type=tuple(outputs),
        scratch_types=tuple(scratch),
        grid=tuple(grid.values()),
        grid_names=axes,
        kernel_name=name,
        # Lane semantics takes the layouts as written; the default infers them, and does not finish on the scans.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True),
        interpret=interpreter.settings() if interpret else None,
    )
    return interpreter.call(call, inputs, outputs) if interpret else call(*inputs)

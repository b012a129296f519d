"""The matrix product `initial + a @ b`, summed in float32, by whichever instruction the target has.

`b` is in shared memory. `a` is there too, or in registers, where it is first rounded to the type of `b`. A product
is complete when it returns, so nothing that follows can overwrite an operand that the tensor cores still read.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import FragmentedArray
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from kernels_pallas.mosaic import target
from kernels_pallas.mosaic.tiles import Ref, zeros


def dot(a: Array | Ref, b: Ref, initial: Array | None = None) -> Array:
    instruction = {"wgmma": _wgmma, "mma": _mma, "plain": _plain}[target.current().product]
    a = a.astype(b.dtype) if isinstance(a, jax.Array) else a
    return instruction(a, b, zeros(b.shape[1]) if initial is None else initial)


def _wgmma(a: Array | Ref, b: Ref, initial: Array) -> Array:
    """Hopper's, which reads shared memory by itself."""
    return pl.run_state(lambda total: plgpu.wgmma(total, a, b))(plgpu.ACC.init(initial))


def _mma(a: Array | Ref, b: Ref, initial: Array) -> Array:
    """That of Ampere and all later GPUs, which takes both operands from registers."""
    left = plgpu.Layout.MMA_LHS(b.dtype)

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=plgpu.ShapeDtypeStruct(a.shape, b.dtype, left))
    def as_left(_: Any, x: FragmentedArray) -> FragmentedArray:
        """Each thread holds the same elements in both layouts, and in the same order."""
        registers = x.registers.reshape(left.to_mgpu().registers_shape(x.shape))
        return FragmentedArray(_registers=registers, _layout=left.to_mgpu(), _is_signed=None)

    a = as_left(a) if isinstance(a, jax.Array) else plgpu.load(a, layout=left)
    return plgpu.mma(initial, a, plgpu.load(b, layout=plgpu.Layout.MMA_RHS(b.dtype)))


def _plain(a: Array | Ref, b: Ref, initial: Array) -> Array:
    """For the interpreter, whose race detector sees these reads but not those of its own `wgmma`."""
    a = a if isinstance(a, jax.Array) else a[...]
    return initial + jnp.dot(a.astype(jnp.float32), b[...].astype(jnp.float32), precision="highest")

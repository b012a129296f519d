"""The matrix product `initial + a @ b`, summed in float32: one function for each instruction that can form it.

`b` is in shared memory. `a` is there too, or in registers, where it is first rounded to the type of `b`. A product
is complete when it returns, so nothing that follows can overwrite an operand that the tensor cores still read.
"""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from kernels_pallas.mosaic.tiles import Ref, zeros


class Dot(Protocol):
    def __call__(self, a: Array | Ref, b: Ref, initial: Array | None = None) -> Array: ...


def wgmma(a: Array | Ref, b: Ref, initial: Array | None = None) -> Array:
    """On Hopper's tensor cores."""
    a = a.astype(b.dtype) if isinstance(a, jax.Array) else a
    total = plgpu.ACC.init(zeros(b.shape[1]) if initial is None else initial)
    return pl.run_state(lambda total: plgpu.wgmma(total, a, b))(total)


def plain(a: Array | Ref, b: Ref, initial: Array | None = None) -> Array:
    """For the interpreter, whose race detector sees these reads but not those of its own `wgmma`."""
    a = a.astype(b.dtype) if isinstance(a, jax.Array) else a[...]
    result = jnp.dot(a.astype(jnp.float32), b[...].astype(jnp.float32), precision="highest")
    return result if initial is None else initial + result

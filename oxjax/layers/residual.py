"""The residual stream as a tuple of sources, read by attention residuals (arXiv 2603.15031).

    read(s_0..s_n) = Σ_i softmax_i(query · rms(s_i; norm)) s_i

Each block of sublayers adds up to one source. The ordinary residual is the case in which there is only ever one.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.dispatch import Implementation
from kernels_pallas.residual_norm import residual_norm
from oxjax.params import Initialiser, Role, ones, param, zeros
from oxjax.sharding import KERNEL_AXES, constrain

Sources = tuple[Float[Array, "B T D"], ...]


class Vectors(nn.Module):
    width: int

    @nn.compact
    def __call__(self, **inits: Initialiser) -> list[Float[Array, " D"]]:
        shape = (self.width,)
        return [param(self, name, shape, axes=(None,), role=Role.OTHER, init=init) for name, init in inits.items()]


def read(
    sources: Sources, prefix: str, eps: float, dtype: DTypeLike, kernels: Implementation
) -> tuple[Float[Array, "B T D"], Sources]:
    """The normed input of a sublayer, and the sources to go on with. Its weights belong to the calling module."""
    width = sources[0].shape[-1]
    probe = jnp.zeros(width)
    if len(sources) > 1:
        probe = jnp.multiply(*Vectors(width, name=f"{prefix}read")(query=zeros, norm=ones))
    (weight,) = Vectors(width, name=f"{prefix}norm")(weight=ones)
    return residual_norm(sources, probe, weight, eps=eps, dtype=dtype, implementation=kernels, axes=KERNEL_AXES)


def write(sources: Sources, y: Float[Array, "B T D"], sublayer: int, block: int | None) -> Sources:
    """Sublayers are numbered from 0 through the model, mixers and feed-forward parts alike."""
    kept, total = (sources, y) if block and sublayer % block == 0 else (sources[:-1], sources[-1] + y)
    return (*kept, constrain(total.astype(sources[0].dtype), "batch", None, None))

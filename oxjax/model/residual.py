"""The residual stream as a tuple of sources, read by attention residuals (arXiv 2603.15031).

    read(s_0..s_n) = Σ_i softmax_i(query · rms(s_i; norm)) s_i

Each block of sublayers adds up to one source. The ordinary residual is the case in which there is only ever one.

A read has two phases, as in the paper. The sources that are finished when a block starts are read once, and summed into
a mixture for each of its sublayers. A sublayer then merges its own mixture with the block's sum so far.
"""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.dispatch import Implementation
from kernels_pallas.residual_norm import Mixture, Sources, residual_mix, residual_norm
from oxjax.model.params import Initialiser, Role, ones, param, zeros
from oxjax.model.sharding import KERNEL_AXES, constrain

MAX_PROBES = 8  # For one pass over the finished sources. Their gradients must fit in a GPU's registers together.


class Stream(NamedTuple):
    sources: Sources  # Those that no mixture holds. The last is the sum of the open block, once that has begun.
    mixtures: tuple[Mixture, ...] = ()  # Of the finished sources, one for each of the next reads.


class Vectors(nn.Module):
    width: int

    @nn.compact
    def __call__(self, **inits: Initialiser) -> list[Float[Array, " D"]]:
        shape = (self.width,)
        return [param(self, name, shape, axes=(None,), role=Role.OTHER, init=init) for name, init in inits.items()]


def mix(
    finished: Sources, probes: Sequence[Float[Array, " D"]], eps: float, dtype: DTypeLike, kernels: Implementation
) -> tuple[tuple[Mixture, ...], Sources]:
    """Runs the first phase. Returns a mixture for each probe, and the sources to go on with."""
    dtype = jnp.promote_types(finished[0].dtype, dtype)  # A mixture is 16 bits wide only if both of these are.
    mixtures: tuple[Mixture, ...] = ()
    for start in range(0, len(probes), MAX_PROBES):
        some = jnp.stack(probes[start : start + MAX_PROBES])
        new, finished = residual_mix(finished, some, eps=eps, dtype=dtype, implementation=kernels, axes=KERNEL_AXES)
        mixtures += new
    return mixtures, finished


def read(
    stream: Stream, prefix: str, width: int, eps: float, dtype: DTypeLike, kernels: Implementation
) -> tuple[Float[Array, "B T D"], Stream]:
    """Returns a sublayer's normed input, and the stream to go on with. Its weights belong to the calling module."""
    probe, earlier = jnp.zeros(width), stream.mixtures[0] if stream.mixtures else None
    if earlier or len(stream.sources) > 1:
        probe = jnp.multiply(*Vectors(width, name=f"{prefix}read")(query=zeros, norm=ones))
    (weight,) = Vectors(width, name=f"{prefix}norm")(weight=ones)
    x, sources = residual_norm(
        stream.sources, probe, weight, earlier, eps=eps, dtype=dtype, implementation=kernels, axes=KERNEL_AXES
    )
    return x, Stream(sources, stream.mixtures[1:])


def write(stream: Stream, y: Float[Array, "B T D"], sublayer: int, block: int | None, dtype: DTypeLike) -> Stream:
    """Sublayers are numbered from 0 through the model, mixers and feed-forward parts alike."""
    sources = stream.sources
    kept, total = (sources, y) if block and sublayer % block == 0 else (sources[:-1], sources[-1] + y)
    return stream._replace(sources=(*kept, constrain(total.astype(dtype), "batch", None, None)))

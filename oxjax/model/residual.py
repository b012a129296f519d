"""The residual stream as a tuple of sources, read by attention residuals (arXiv 2603.15031).

    read(s_0..s_n) = Σ_i softmax_i(query · rms(s_i; norm)) s_i

Each block of sublayers adds up to one source. The ordinary residual is the case in which there is only ever one.

A read has two phases, as in the paper. The sources that are finished when a block starts are read once, and summed into
a mixture for each of its sublayers. A sublayer then merges its own mixture with the block's sum so far.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.residual_norm import Mixture, Sources, residual_mix, residual_norm
from oxjax.config.model import ModelConfig
from oxjax.model.cache import Context
from oxjax.model.layers import RMSNorm
from oxjax.model.params import ones, param, zeros
from oxjax.model.sharding import constrain

MAX_PROBES = 8  # For one pass over the finished sources. Their gradients must fit in a GPU's registers together.


class Stream(NamedTuple):
    """The part of the residual stream that one layer sees."""

    sources: Sources  # Those that no mixture holds. The last is the sum of the open block, once that has begun.
    mixtures: tuple[Mixture, ...] = ()  # Of the finished sources, one for each of the layer's reads.


class Probe(nn.Module):
    """The vector with which a sublayer scores the sources: query ⊙ norm."""

    width: int

    def __call__(self) -> Float[Array, " D"]:
        return param(self, "query", (self.width,), init=zeros) * param(self, "norm", (self.width,), init=ones)


def read(
    stream: Stream, probe: Probe, norm: RMSNorm, dtype: DTypeLike, ctx: Context
) -> tuple[Float[Array, "B T D"], Stream]:
    """Returns a sublayer's normed input, and the stream to go on with. A lone source needs no probe."""
    earlier = stream.mixtures[0] if stream.mixtures else None
    scores = probe() if earlier or len(stream.sources) > 1 else jnp.zeros(probe.width)
    weight = norm.weight(probe.width)
    x, sources = ctx.call(residual_norm, stream.sources, scores, weight, earlier, eps=norm.eps, dtype=dtype)
    return x, Stream(sources, stream.mixtures[1:])


def write(stream: Stream, y: Float[Array, "B T D"], sublayer: int, block: int | None, dtype: DTypeLike) -> Stream:
    """Adds a sublayer's output to the last source, or starts a new source if the sublayer begins a block."""
    if block and sublayer % block == 0:
        kept, total = stream.sources, y
    else:
        kept, total = stream.sources[:-1], stream.sources[-1] + y
    return stream._replace(sources=(*kept, constrain(total.astype(dtype), "batch", None, None)))


class Residuals:
    """The whole stream between layers. Each layer takes only its own part, so that equal layers have equal inputs."""

    def __init__(self, embedded: Float[Array, "B T D"]) -> None:
        self.mixed: Sources = ()  # The sources that `mixtures` stand for.
        self.sources: Sources = (embedded,)
        self.mixtures: tuple[Mixture, ...] = ()

    def premix(self, probes: Sequence[Float[Array, " D"]], eps: float, dtype: DTypeLike, ctx: Context) -> None:
        """Runs the first phase: sums all the sources into a mixture for each probe."""
        self.mixed += self.sources
        self.sources = ()
        dtype = jnp.promote_types(self.mixed[0].dtype, dtype)  # A mixture is 16 bits wide only if both of these are.
        for start in range(0, len(probes), MAX_PROBES):
            some = jnp.stack(probes[start : start + MAX_PROBES])
            mixtures, self.mixed = ctx.call(residual_mix, self.mixed, some, eps=eps, dtype=dtype)
            self.mixtures += mixtures

    def take(self, reads: int) -> Stream:
        if not self.mixtures:
            self.sources = self.mixed + self.sources
            self.mixed = ()
        stream = Stream(self.sources, self.mixtures[:reads])
        self.mixtures = self.mixtures[reads:]
        return stream

    def put_back(self, stream: Stream) -> None:
        self.sources = stream.sources


def premixed_layers(cfg: ModelConfig) -> dict[int, range]:
    """Returns the runs of layers that share a first phase, by their first layer, where that moves fewer bytes.

    A run starts wherever a layer begins a block. A mixture costs about as much as reading one and a half sources.
    """
    if not cfg.attn_res_block:
        return {}
    sublayers = [0, *itertools.accumulate(2 if feed_forward else 1 for _, feed_forward in cfg.blocks)]
    starts = [i for i in range(cfg.num_layers) if sublayers[i] % cfg.attn_res_block == 0]
    runs = {}
    for start, end in itertools.pairwise([*starts, cfg.num_layers]):
        sources = 1 + sublayers[start] // cfg.attn_res_block
        reads = sublayers[end] - sublayers[start]
        if 2 * sources * (reads - 1) > 3 * reads:
            runs[start] = range(start, end)
    return runs

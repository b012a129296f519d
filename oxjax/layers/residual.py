"""The residual stream as a tuple of sources, read by attention residuals (arXiv 2603.15031).

    read(s_0..s_n) = Σ_i softmax_i(query · rms(s_i; norm)) s_i

Each block of sublayers adds up to one source. The ordinary residual is the case in which there is only ever one.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from oxjax.params import Role, ones, param, zeros
from oxjax.sharding import constrain

Sources = tuple[Float[Array, "B T D"], ...]


class Read(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, sources: Sources) -> Float[Array, "B T D"]:
        values = [source.astype(jnp.float32) for source in sources]
        if len(values) == 1:
            return values[0]
        query, norm = (
            param(self, name, values[0].shape[-1:], axes=(None,), role=Role.OTHER, init=init)
            for name, init in (("query", zeros), ("norm", ones))
        )
        # XLA sees that a finished source's rms is the same in every later read.
        scores = [(s @ (query * norm)) * jax.lax.rsqrt(jnp.square(s).mean(-1) + self.eps) for s in values]
        weights = jax.nn.softmax(jnp.stack(scores), axis=0)
        return sum((w[..., None] * s for w, s in zip(weights, values, strict=True)), jnp.zeros(()))


def write(sources: Sources, y: Float[Array, "B T D"], sublayer: int, block: int | None) -> Sources:
    """Sublayers are numbered from 0 through the model, mixers and feed-forward parts alike."""
    kept, total = (sources, y) if block and sublayer % block == 0 else (sources[:-1], sources[-1] + y)
    return (*kept, constrain(total.astype(sources[0].dtype), "batch", None, None))

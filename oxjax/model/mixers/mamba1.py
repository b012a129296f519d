"""Mamba (arXiv 2312.00752).

x, z = in_proj u        x = conv(x)        δ, B, C = x_proj x        Δ = softplus(dt_proj δ)
h_t = exp(−exp(A_log) Δ_t) ⊙ h_{t−1} + Δ_t x_t B_tᵀ        y_t = h_t C_t + D x_t        out_proj(y ⊙ silu(z))
"""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.selective_scan import selective_scan
from oxjax.config.model import Mamba1Config
from oxjax.model.cache import Context
from oxjax.model.layers import CausalConv, Linear, swiglu
from oxjax.model.params import dt_init, ones, out_proj_init, param, uniform
from oxjax.model.registry import Mixer, register


class Mamba1Cache(NamedTuple):
    state: Float[Array, "B E N"]
    window: Float[Array, "B W E"]


def _s4d_real(key: Array, shape: tuple[int, ...]) -> Array:
    """A = −1, −2 ... −N in every channel."""
    return jnp.broadcast_to(jnp.log(jnp.arange(1.0, shape[-1] + 1)), shape)


@register("mamba1", Mamba1Config, title="Mamba")
class Mamba1(Mixer):
    cfg: Mamba1Config

    @nn.compact
    def __call__(
        self, u: Float[Array, "B T D"], ctx: Context, cache: Mamba1Cache | None
    ) -> tuple[Float[Array, "B T D"], Context, Mamba1Cache | None]:
        cfg, width = self.cfg, u.shape[-1]
        inner, rank = cfg.expand * width, cfg.dt_rank or math.ceil(width / 16)
        a_log = param(self, "A_log", (inner, cfg.state_size), axes=("heads", None), init=_s4d_real, log_decay_rate=True)
        d = param(self, "D", (inner,), init=ones)
        state, window = cache or (None, None)

        x, z = jnp.split(Linear(2 * inner, ("heads", "embed"), uniform(width**-0.5), name="in_proj")(u), 2, axis=-1)
        x, window = CausalConv(cfg.conv_size, name="conv1d")(x, ctx, window)
        x_proj = Linear(rank + 2 * cfg.state_size, (None, "heads"), uniform(inner**-0.5), name="x_proj")
        dt, b, c = jnp.split(x_proj(x), [rank, rank + cfg.state_size], axis=-1)
        # In float32: near the bias of −7, bfloat16 would move Δ in steps of 3%.
        dt = Linear(inner, ("heads", None), uniform(rank**-0.5), dt_init, name="dt_proj")(dt.astype(jnp.float32))
        dt = jax.nn.softplus(dt) * ctx.real[..., None]  # With Δ = 0, padding neither decays nor writes.

        y, state = ctx.call(selective_scan, x, dt, -jnp.exp(a_log), b, c, ctx.documents, ctx.resume(state))
        y = swiglu(z, y + d * x).astype(u.dtype)
        y = Linear(width, ("embed", "heads"), out_proj_init(self.model, inner), name="out_proj")(y)
        return y, ctx, None if window is None else Mamba1Cache(state, window)

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> Mamba1Cache:
        cfg = self.cfg
        inner = cfg.expand * self.model.hidden_size
        state = jnp.zeros((batch, inner, cfg.state_size), jnp.float32)
        return Mamba1Cache(state, jnp.zeros((batch, cfg.conv_size - 1, inner), dtype))

    def flops(self, seq_len: int) -> int:
        cfg = self.cfg
        return 4 * cfg.expand * self.model.hidden_size * cfg.state_size  # Writing the state and reading it.

"""Gated DeltaNet-2 (arXiv 2605.22791).

q, k, v = conv(q_proj x), conv(k_proj x), conv(v_proj x)        q and k scaled to lengths K^−½ and 1
g = −exp(A_log) softplus(f_proj x + dt_bias)        b = σ(b_proj x)        w = σ(w_proj x)
S_t = (I − k_t (b_t ⊙ k_t)ᵀ) diag(exp g_t) S_{t−1} + k_t (w_t ⊙ v_t)ᵀ        o_proj(rms(S_tᵀ q_t) ⊙ σ(g_proj x))
"""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.delta_rule import delta_rule
from kernels_pallas.delta_rule.reference import log_decay
from oxjax.layers.basic import Linear, RMSNorm
from oxjax.layers.context import Context
from oxjax.layers.conv import CausalConv
from oxjax.layers.mixers.base import Mixer
from oxjax.layers.mixers.ssm_init import a_log_init, dt_init
from oxjax.params import Initialiser, Role, normal, param, zeros
from oxjax.sharding import KERNEL_AXES


class GDN2Cache(NamedTuple):
    state: Float[Array, "B H K V"]
    windows: tuple[Float[Array, "B W C"], ...]  # Of q, k and v.


class LowRank(nn.Module):
    """Two projections with nothing between them."""

    rank: int
    features: int
    initialiser: Initialiser
    bias: Initialiser | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T O"]:
        x = Linear(self.rank, (None, "embed"), self.initialiser, name="0")(x)
        return Linear(self.features, ("heads", None), self.initialiser, self.bias, name="1")(x)


class GDN2(Mixer):
    operation = "delta_rule"

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T D"], ctx: Context, cache: GDN2Cache | None
    ) -> tuple[Float[Array, "B T D"], Context, GDN2Cache | None]:
        cfg, init = self.model.gdn2, normal(self.model.init_std)
        inner, heads = cfg.heads * cfg.head_dim, (*x.shape[:2], cfg.heads, cfg.head_dim)
        a_log = param(self, "A_log", (cfg.heads,), axes=(None,), role=Role.OTHER, init=a_log_init)
        dt_bias = param(self, "dt_bias", (inner,), axes=(None,), role=Role.OTHER, init=dt_init).reshape(heads[2:])

        def project(name: str) -> Array:
            return Linear(inner, ("heads", "embed"), init, name=f"{name}_proj")(x)

        def convolve(name: str, length: float | None, window: Array | None) -> tuple[Array, Array | None]:
            conv = CausalConv(cfg.conv_size, False, init, cfg.heads, length, name=f"{name}_conv1d")
            y, window = conv(project(name), ctx, window)
            return y.reshape(heads), window

        lengths, before = (cfg.head_dim**-0.5, 1.0, None), cache.windows if cache else [None] * 3
        (q, k, v), windows = zip(*map(convolve, "qkv", lengths, before), strict=True)
        b, w = (jax.nn.sigmoid(project(name)).reshape(heads) for name in "bw")
        b = 2 * b if cfg.allow_neg_eigval else b
        f = LowRank(cfg.head_dim, inner, init, name="f_proj")(x).reshape(heads)

        # With b, w and g zero, padding neither erases, writes nor decays.
        real = ctx.real[..., None, None]
        b, w, f = b * real, w * real, jnp.where(real, f, -jnp.inf)
        g, gate = (f, (a_log, dt_bias)) if cfg.gate_in_kernel else (log_decay(f, a_log, dt_bias), None)
        scan = functools.partial(delta_rule, gate=gate, implementation=ctx.kernels, axes=KERNEL_AXES)
        o, state = scan(q, k, v, g, b, w, ctx.documents, ctx.resume(cache.state if cache else None))

        o = RMSNorm(cfg.norm_eps, name="o_norm")(o).reshape(*x.shape[:2], inner)
        o *= jax.nn.sigmoid(LowRank(cfg.head_dim, inner, init, zeros, name="g_proj")(x))
        y = Linear(x.shape[-1], ("embed", "heads"), init, name="o_proj")(o)
        return y, ctx, cache and GDN2Cache(state, windows)

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> GDN2Cache:
        cfg = self.model.gdn2
        state = jnp.zeros((batch, cfg.heads, cfg.head_dim, cfg.head_dim), jnp.float32)
        window = (batch, cfg.conv_size - 1, cfg.heads * cfg.head_dim)
        return GDN2Cache(state, tuple(jnp.zeros(window, dtype) for _ in "qkv"))

    def mixing_flops(self, seq_len: int) -> int:
        cfg = self.model.gdn2
        return 6 * cfg.heads * cfg.head_dim**2  # Reading what to erase, writing the state and reading it.

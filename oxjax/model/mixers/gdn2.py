"""Gated DeltaNet-2 (arXiv 2605.22791).

q, k, v = conv(q_proj x), conv(k_proj x), conv(v_proj x)        q and k scaled to lengths K^−½ and 1
g = −exp(A_log) softplus(f_proj x + dt_bias)        b = σ(b_proj x)        w = σ(w_proj x)
S_t = (I − k_t (b_t ⊙ k_t)ᵀ) diag(exp g_t) S_{t−1} + k_t (w_t ⊙ v_t)ᵀ        o_proj(rms(S_tᵀ q_t) ⊙ σ(g_proj x))
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.delta_rule import gated_delta_rule
from kernels_pallas.gated_norm import gated_norm
from kernels_pallas.precision import fork
from oxjax.config.model import GDN2Config
from oxjax.model.cache import Context
from oxjax.model.layers import CausalConv, Linear, RMSNorm, causal_conv, project_together
from oxjax.model.params import Initialiser, a_log_init, dt_init, normal, param, zeros
from oxjax.model.registry import Mixer, register


class GDN2Cache(NamedTuple):
    state: Float[Array, "B H K V"]
    window: Float[Array, "B W C"]  # Of each head's q, k and v.


class LowRank(nn.Module):
    """Two projections with nothing between them. The caller applies them, so that it can fuse them with others."""

    rank: int
    features: int
    initialiser: Initialiser

    @nn.compact
    def __call__(self) -> tuple[Linear, Linear]:
        down = Linear(self.rank, (None, "embed"), self.initialiser, name="0")
        return down, Linear(self.features, ("heads", None), self.initialiser, name="1")


@register("gdn2", GDN2Config, title="Gated DeltaNet-2")
class GDN2(Mixer):
    cfg: GDN2Config

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T D"], ctx: Context, cache: GDN2Cache | None
    ) -> tuple[Float[Array, "B T D"], Context, GDN2Cache | None]:
        cfg, init = self.cfg, normal(self.model.init_std)
        (batch, length, width), heads, size = x.shape, cfg.heads, cfg.head_dim
        inner, by_head = heads * size, (batch, length, heads, size)
        state, window = cache or (None, None)
        fused = cache is None

        def project(x: Array, names: str) -> Array:
            layers = [Linear(inner, ("heads", "embed"), init, name=f"{name}_proj") for name in names]
            return project_together(x, layers, heads, fused).reshape(batch, length, -1)

        qkv_input, x = fork(x)
        convs = [CausalConv(cfg.conv_size, False, init, name=f"{name}_conv1d") for name in "qkv"]
        taps = jnp.concatenate([conv.taps(inner).reshape(-1, heads, size) for conv in convs], axis=-1)
        qkv, window = causal_conv(project(qkv_input, "qkv"), taps, None, ctx, window, lengths=(size**-0.5, 1.0, None))

        (f_down, f_up), (g_down, g_up) = (LowRank(size, inner, init, name=name)() for name in ("f_proj", "g_proj"))
        f_low, g_low = jnp.split(project_together(x, [f_down, g_down], 1, fused)[:, :, 0], 2, axis=-1)
        a_log = param(self, "A_log", (heads,), init=a_log_init, log_decay_rate=True)
        dt_bias = param(self, "dt_bias", (inner,), init=dt_init).reshape(heads, size)
        o, state = ctx.call(
            gated_delta_rule,
            qkv.reshape(batch, length, heads, 3, size),
            project(x, "bw").reshape(batch, length, heads, 2, size),
            f_up(f_low).reshape(by_head),
            a_log,
            dt_bias,
            ctx.real,
            ctx.documents,
            ctx.resume(state),
            erase_limit=2.0 if cfg.allow_neg_eigval else 1.0,
            store_decay=not cfg.gate_in_kernel,
        )

        gate, weight = g_up(g_low).reshape(by_head), RMSNorm(cfg.norm_eps, name="o_norm").weight(size)
        bias = param(g_up, "bias", (inner,), init=zeros).reshape(heads, size)
        o = ctx.call(gated_norm, o, gate, weight, bias, eps=cfg.norm_eps)
        y = Linear(width, ("embed", "heads"), init, name="o_proj")(o.reshape(batch, length, inner))
        return y, ctx, None if window is None else GDN2Cache(state, window)

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> GDN2Cache:
        cfg = self.cfg
        state = jnp.zeros((batch, cfg.heads, cfg.head_dim, cfg.head_dim), jnp.float32)
        return GDN2Cache(state, jnp.zeros((batch, cfg.conv_size - 1, 3 * cfg.heads * cfg.head_dim), dtype))

    def flops(self, seq_len: int) -> int:
        cfg = self.cfg
        return 6 * cfg.heads * cfg.head_dim**2  # Reading what to erase, writing the state and reading it.

"""Grouped-query attention (arXiv 2305.13245): o_proj softmax(q kᵀ / √K + mask) v.

Options: QK-norm, partial rotary, a sliding window, a sigmoid gate on the heads' outputs (arXiv 2505.06708), and value
residual (arXiv 2410.17897), in which every layer after the first uses v ← λ₁ v¹ + λ₂ v.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.attention import attention
from oxjax.layers.basic import Linear, RMSNorm
from oxjax.layers.context import Context
from oxjax.layers.kv_cache import KVCache, attend_to_cache
from oxjax.layers.mixers.base import Mixer
from oxjax.layers.rotary import Scaling, angles, rotate
from oxjax.params import Role, constant, normal, param
from oxjax.sharding import KERNEL_AXES


class GQA(Mixer):
    operation = "attention"

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T D"], ctx: Context, cache: KVCache | None
    ) -> tuple[Float[Array, "B T D"], Context, KVCache | None]:
        cfg, init = self.model.gqa, normal(self.model.init_std)

        def to_heads(name: str, heads: int) -> Float[Array, "B T H K"]:
            y = Linear(heads * cfg.head_dim, ("heads", "embed"), init, name=name)(x)
            return y.reshape(*x.shape[:2], heads, cfg.head_dim)

        q, k, v = to_heads("q_proj", cfg.heads), to_heads("k_proj", cfg.kv_heads), to_heads("v_proj", cfg.kv_heads)
        if cfg.qk_norm:
            q = RMSNorm(self.model.norm_eps, name="q_norm")(q)
            k = RMSNorm(self.model.norm_eps, name="k_norm")(k)
        channels = cfg.head_dim if cfg.rotary_dim is None else cfg.rotary_dim
        scaling = Scaling(cfg.rope_factor, cfg.rope_original_len, cfg.rope_low_turns, cfg.rope_high_turns)
        angle = angles(ctx.positions, channels, cfg.rope_theta, scaling)
        q, k = rotate(q, angle, "half"), rotate(k, angle, "half")
        if cfg.value_residual and ctx.first_values is None:
            ctx = ctx.replace(first_values=v)
        elif ctx.first_values is not None:
            mix = param(self, "value_mix", (2,), axes=(None,), role=Role.OTHER, init=constant(0.5))
            v = (mix[0] * ctx.first_values + mix[1] * v).astype(x.dtype)

        if cache is None:
            y = attention(q, k, v, ctx.segment_ids, window=cfg.window, implementation=ctx.kernels, axes=KERNEL_AXES)
        else:
            cache, places = cache.append(ctx, k, v)
            k, v = cache.entries
            reach = jnp.minimum(ctx.positions, cfg.window - 1) if cfg.window else ctx.positions
            y = attend_to_cache(q, k, v, places, reach, cfg.head_dim**-0.5)
        if cfg.output_gate:
            y *= jax.nn.sigmoid(to_heads("gate_proj", cfg.heads))
        return Linear(x.shape[-1], ("embed", "heads"), init, name="o_proj")(y.reshape(*x.shape[:2], -1)), ctx, cache

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> KVCache:
        cfg = self.model.gqa
        return KVCache.empty(batch, cfg.kv_heads, capacity, (cfg.head_dim, cfg.head_dim), dtype)

    def mixing_flops(self, seq_len: int) -> int:
        cfg = self.model.gqa
        return 4 * min(seq_len // 2, cfg.window or seq_len) * cfg.heads * cfg.head_dim  # A token meets half of a row.

"""Mamba-3 (arXiv 2603.15569), with R ranks r: SISO has one.

z, x, B, C, δ, α, τ, θ = in_proj u        Δ = softplus(δ + dt_bias)        λ = σ(τ)        a = −f(α) Δ
φ_t = φ_{t−1} + π tanh(θ_t) Δ_t           B̃_r = rotate(rms(B_r) + B_bias_r, φ), and C̃_r likewise
x_r = x ⊙ mimo_x_r        Z = Σ_r x_r B̃_rᵀ        S_t = exp(a_t) (S_{t−1} + (1 − λ_t) Δ_t Z_{t−1}) + λ_t Δ_t Z_t
y_r = S C̃_r + D x_r       out_proj Σ_r mimo_o_r ⊙ y_r ⊙ silu(z ⊙ mimo_z_r)
"""

import itertools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from kernels_pallas.mamba3 import State, mamba3
from kernels_pallas.mamba3.phase import phase
from kernels_pallas.rotary import rotate
from oxjax.config.model import Mamba3Config
from oxjax.model.cache import Context
from oxjax.model.layers import CausalConv, Linear, RMSNorm
from oxjax.model.params import Initialiser, constant, dt_init, ones, out_proj_init, param, uniform
from oxjax.model.registry import Mixer, register

NORM_EPS = 1e-5
LEAST_RATE = 1e-4


class Mamba3Cache(NamedTuple):
    state: State
    angle: Float[Array, "B H M"] | None
    window: Float[Array, "B W C"] | None


@register("mamba3", Mamba3Config, title="Mamba-3")
class Mamba3(Mixer):
    cfg: Mamba3Config

    @nn.compact
    def __call__(
        self, u: Float[Array, "B T D"], ctx: Context, cache: Mamba3Cache | None
    ) -> tuple[Float[Array, "B T D"], Context, Mamba3Cache | None]:
        cfg, (batch, length, width) = self.cfg, u.shape
        heads, rank, inner = cfg.heads, cfg.mimo_rank, cfg.heads * cfg.head_dim
        bc = rank * cfg.groups * cfg.state_size
        state, angle, window = cache or (None, None, None)
        state = jax.tree.map(ctx.resume, state)

        def weight(name: str, init: Initialiser, *shape: int) -> Array:
            return param(self, name, (heads, *shape), init=init)

        def mimo(name: str, start: float) -> Array | float:
            return weight(f"mimo_{name}", constant(start), rank, cfg.head_dim) if rank > 1 else 1.0

        def for_heads(name: str, v: Array) -> Array:
            v = v.astype(jnp.float32).reshape(batch, length, rank, cfg.groups, -1).swapaxes(2, 3)
            v = jnp.repeat(RMSNorm(NORM_EPS, name=f"{name}_norm")(v), heads // cfg.groups, axis=2)
            return v + weight(f"{name}_bias", ones, rank, cfg.state_size)

        *edges, features = itertools.accumulate((inner, inner + 2 * bc, heads, heads, heads, self._angles()))
        projected = Linear(features, ("heads", "embed"), uniform(width**-0.5), name="in_proj")(u)
        z, xbc, *controls = jnp.split(projected, edges, axis=-1)
        dt, alpha, tau, theta = (v.astype(jnp.float32) for v in controls)
        if cfg.conv_size:
            xbc, window = CausalConv(cfg.conv_size, name="conv1d")(xbc, ctx, window)
        x, b, c = jnp.split(xbc, [inner, inner + bc], axis=-1)
        x, z = x.reshape(batch, length, heads, 1, -1) * mimo("x", 1 / rank), z.reshape(batch, length, heads, 1, -1)
        b, c = for_heads("B", b), for_heads("C", c)

        # With Δ = 0, padding neither decays, turns nor writes.
        dt = jax.nn.softplus(dt + weight("dt_bias", dt_init)) * ctx.real[..., None]
        rate = jnp.where(alpha >= 0, 1 + alpha, 1 / (1 + jnp.abs(alpha)))  # f, with no pole in the untaken branch.
        log_decay = -jnp.maximum(rate, LEAST_RATE) * dt
        trapezoid = jax.nn.sigmoid(tau)
        if self._angles():
            angles = phase(jnp.pi * jnp.tanh(theta)[:, :, None] * dt[..., None], ctx.documents, ctx.resume(angle))
            b, c, angle = rotate_ranks(b, angles), rotate_ranks(c, angles), angles[:, -1]
        x, b, c = (v.astype(u.dtype) for v in (x, b, c))
        if state:
            x, b = _hold(x, state.x, ctx.real), _hold(b, state.b, ctx.real)

        gamma, rho = trapezoid * dt, (1 - trapezoid) * dt
        y, state = ctx.call(mamba3, x, log_decay, gamma, rho, b, c, ctx.documents, state, chunk_size=cfg.chunk_size)
        y += weight("D", ones)[:, None, None] * x
        if cfg.output_norm:
            by_rank = y.swapaxes(2, 3)
            normed = RMSNorm(NORM_EPS, heads, name="norm")(by_rank.reshape(batch, length, rank, inner))
            y = normed.reshape(by_rank.shape).swapaxes(2, 3)
        y = (mimo("o", 1 / rank) * y * jax.nn.silu(z * mimo("z", 1))).sum(3).reshape(batch, length, inner)
        y = Linear(width, ("embed", "heads"), out_proj_init(self.model, inner), name="out_proj")(y.astype(u.dtype))
        return y, ctx, None if cache is None else Mamba3Cache(state, angle, window)

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> Mamba3Cache:
        cfg = self.cfg
        state = State(
            jnp.zeros((batch, cfg.heads, cfg.head_dim, cfg.state_size), jnp.float32),
            jnp.zeros((batch, cfg.heads, cfg.mimo_rank, cfg.head_dim), dtype),
            jnp.zeros((batch, cfg.heads, cfg.mimo_rank, cfg.state_size), dtype),
        )
        channels = cfg.heads * cfg.head_dim + 2 * cfg.mimo_rank * cfg.groups * cfg.state_size
        window = jnp.zeros((batch, cfg.conv_size - 1, channels), dtype) if cfg.conv_size else None
        angle = jnp.zeros((batch, cfg.heads, self._angles()), jnp.float32) if self._angles() else None
        return Mamba3Cache(state, angle, window)

    def flops(self, seq_len: int) -> int:
        cfg = self.cfg
        return 4 * cfg.mimo_rank * cfg.heads * cfg.head_dim * cfg.state_size  # Writing the state and reading it.

    def _angles(self) -> int:
        return int(self.cfg.state_size * self.cfg.rope_fraction / 2)


def rotate_ranks(v: Float[Array, "B T H R N"], angles: Float[Array, "B T H M"]) -> Float[Array, "B T H R N"]:
    """As in the authors' kernels, SISO pairs adjacent channels, and MIMO m with m + N/2 however few pairs turn."""
    if v.shape[3] == 1:
        return rotate(v[:, :, :, 0], angles, "adjacent")[:, :, :, None]
    angles = jnp.pad(angles, ((0, 0), (0, 0), (0, 0), (0, v.shape[-1] // 2 - angles.shape[-1])))
    return jax.vmap(lambda rank: rotate(rank, angles, "half"), 3, 3)(v)


def _hold(v: Float[Array, "B T ..."], before: Float[Array, "B ..."], real: Bool[Array, "B T"]) -> Array:
    """Padding repeats the last real token, which the trapezoidal rule needs again at the next one."""
    latest = jax.lax.cummax(real * jnp.arange(1, real.shape[1] + 1), axis=1)
    return jnp.concatenate([before[:, None], v], axis=1)[jnp.arange(len(v))[:, None], latest]

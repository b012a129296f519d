"""The short causal convolution of recurrent mixers: y_t = silu(bias + Σ_i w[W−1−i] x_{t−i}), within a document.

Rotary position embedding (arXiv 2104.09864): pair m of n channels turns by position · θ^(−2m/n).

Projections, RMSNorm (arXiv 1910.07467) and the SwiGLU MLP (arXiv 2002.05202).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kernels_pallas.dispatch import Implementation
from kernels_pallas.precision import matmul
from kernels_pallas.short_conv import short_conv
from oxjax.model.cache import Context
from oxjax.model.params import Initialiser, Role, ones, param, uniform
from oxjax.model.sharding import KERNEL_AXES, Axes, ways


class Linear(nn.Module):
    """y = W x, in the type of x. W is stored `[out, in]`, as PyTorch does, so that export never transposes."""

    features: int
    axes: Axes
    initialiser: Initialiser
    bias: Initialiser | None = None

    def __call__(self, x: Float[Array, "B T I"]) -> Float[Array, "B T O"]:
        y = matmul("BTI,OI->BTO", x, self.weight(x.shape[-1]), x.dtype, jnp.float32 if self.bias else x.dtype)
        if self.bias:
            y += param(self, "bias", (self.features,), axes=(None,), role=Role.OTHER, init=self.bias)
        return y.astype(x.dtype)

    def weight(self, inputs: int) -> Float[Array, "O I"]:
        return param(self, "weight", (self.features, inputs), axes=self.axes, role=Role.MATRIX, init=self.initialiser)


def project_together(
    x: Float[Array, "B T I"], layers: Sequence[Linear], groups: int, fused: bool
) -> Float[Array, "B T groups O"]:
    """Applies layers that have no bias. Each group of the result holds its share of every layer's outputs in turn.

    If `fused`, this is one matrix product, and the gradient of x needs no additions. That copies the weights, which
    costs little in training but would dominate decoding. The weights stay separate, so Muon sees each by itself.
    """
    if not fused:
        return jnp.concatenate([layer(x).reshape(*x.shape[:2], groups, -1) for layer in layers], axis=-1)
    width = x.shape[-1]
    w = jnp.concatenate([layer.weight(width).reshape(groups, -1, width) for layer in layers], axis=1)
    return matmul("BTI,OI->BTO", x, w.reshape(-1, width), x.dtype, x.dtype).reshape(*x.shape[:2], groups, -1)


class RMSNorm(nn.Module):
    """w ⊙ x / sqrt(mean(x²) + ε), computed in float32. The mean is over each of `groups` runs of channels."""

    eps: float
    groups: int = 1

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        y = x.astype(jnp.float32).reshape(*x.shape[:-1], self.groups, -1)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.eps)
        return (self.weight(x.shape[-1]) * y.reshape(x.shape)).astype(x.dtype)

    def weight(self, width: int) -> Float[Array, " D"]:
        return param(self, "weight", (width,), axes=(None,), role=Role.OTHER, init=ones)


@jax.checkpoint
def swiglu(gate: Float[Array, "... C"], up: Float[Array, "... C"]) -> Float[Array, "... C"]:
    """silu(gate) ⊙ up, rounded once. The backward pass keeps only the two inputs."""
    return (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(up.dtype)


class MLP(nn.Module):
    """down(silu(gate x) ⊙ up x)"""

    width: int
    initialiser: Initialiser

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        gate = Linear(self.width, ("mlp", "embed"), self.initialiser, name="gate_proj")(x)
        up = Linear(self.width, ("mlp", "embed"), self.initialiser, name="up_proj")(x)
        return Linear(x.shape[-1], ("embed", "mlp"), self.initialiser, name="down_proj")(swiglu(gate, up))


class Scaling(NamedTuple):
    """Llama 3's (arXiv 2407.21783): pairs that turned little in the original context turn `factor` times slower."""

    factor: float
    original_len: int
    low_turns: float
    high_turns: float


def frequencies(channels: int, theta: float, scaling: Scaling | None = None) -> tuple[float, ...]:
    """Returns the radians by which each pair turns from one position to the next."""
    rates = theta ** (-np.arange(0, channels, 2) / max(channels, 1))
    if scaling:
        turns = rates * scaling.original_len / (2 * np.pi)
        rates *= np.interp(turns, [scaling.low_turns, scaling.high_turns], [1 / scaling.factor, 1])
    return tuple(rates.tolist())


class CausalConv(nn.Module):
    size: int
    bias: bool = True
    initialiser: Initialiser | None = None  # None: uniform, as in PyTorch.

    def __call__(
        self, x: Float[Array, "B T C"], ctx: Context, window: Float[Array, "B W C"] | None
    ) -> tuple[Float[Array, "B T C"], Float[Array, "B W C"] | None]:
        """`window` holds the last `size` − 1 real inputs, or is None in training."""
        channels = x.shape[-1]
        heads, bias = math.gcd(channels, ways("heads")), None  # Any share of the channels will do for a device.
        if self.bias:
            bias = param(self, "bias", (channels,), axes=(None,), role=Role.OTHER, init=self._init).reshape(heads, -1)
        return causal_conv(x, self.taps(channels).reshape(self.size, heads, -1), bias, ctx, window)

    def taps(self, channels: int) -> Float[Array, "W C"]:
        shape = (channels, 1, self.size)  # As in PyTorch.
        return param(self, "weight", shape, axes=(None, None, None), role=Role.OTHER, init=self._init)[:, 0].T

    @property
    def _init(self) -> Initialiser:
        return self.initialiser or uniform(self.size**-0.5)


def causal_conv(
    x: Float[Array, "B T C"],
    taps: Float[Array, "W H K"],
    bias: Float[Array, "H K"] | None,
    ctx: Context,
    window: Float[Array, "B W C"] | None,
    lengths: tuple[float | None, ...] = (None,),
) -> tuple[Float[Array, "B T C"], Float[Array, "B W C"] | None]:
    """Returns the output and the next window. `lengths` is explained at `short_conv`."""

    def convolve(x: Array, positions: Array, implementation: Implementation) -> Array:
        heads = x.reshape(*x.shape[:2], *taps.shape[1:])
        y = short_conv(heads, taps, bias, positions, lengths=lengths, implementation=implementation, axes=KERNEL_AXES)
        return y.reshape(x.shape)

    if window is None:
        return convolve(x, ctx.positions, ctx.conv_kernels), None

    # Real tokens move to the front, so that padding neither separates them nor enters the window.
    rows, order, kept = jnp.arange(len(x))[:, None], jnp.argsort(~ctx.real, axis=1, stable=True), len(taps) - 1
    history = jnp.concatenate([window, x[rows, order]], axis=1)
    y = convolve(history, jnp.pad(ctx.positions[rows, order], ((0, 0), (kept, 0))), "chunked")
    window = history[rows, ctx.real.sum(1, keepdims=True) + jnp.arange(kept)]
    return y[rows, kept + jnp.argsort(order, axis=1)], window

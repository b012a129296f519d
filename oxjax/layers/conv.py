"""The short causal convolution of recurrent mixers: y_t = silu(bias + Σ_i w[W−1−i] x_{t−i}), within a document."""

import math

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from kernels_pallas.dispatch import Implementation
from kernels_pallas.short_conv import short_conv
from oxjax.layers.context import Context
from oxjax.params import Initialiser, Role, param, uniform
from oxjax.sharding import KERNEL_AXES, ways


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

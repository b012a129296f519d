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
    heads: int | None = None  # Each head's output is scaled to `length`.
    length: float | None = None

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T C"], ctx: Context, window: Float[Array, "B W C"] | None
    ) -> tuple[Float[Array, "B T C"], Float[Array, "B W C"] | None]:
        """`window` holds the last `size` − 1 real inputs, or is None in training."""
        init, channels = self.initialiser or uniform(self.size**-0.5), x.shape[-1]
        w = param(self, "weight", (channels, 1, self.size), axes=(None, None, None), role=Role.OTHER, init=init)
        bias = jnp.zeros(channels)
        if self.bias:
            bias = param(self, "bias", (channels,), axes=(None,), role=Role.OTHER, init=init)

        heads = self.heads or math.gcd(channels, ways("heads"))  # Without heads, any share of the channels will do.

        def convolve(x: Array, positions: Array, implementation: Implementation) -> Array:
            x, taps, offset = (v.reshape(*v.shape[:-1], heads, -1) for v in (x, w[:, 0].T, bias))
            y = short_conv(
                x, taps, offset, positions, length=self.length, implementation=implementation, axes=KERNEL_AXES
            )
            return y.reshape(*y.shape[:2], channels)

        if window is None:
            return convolve(x, ctx.positions, ctx.conv_kernels), None

        # Real tokens move to the front, so that padding neither separates them nor enters the window.
        rows, order = jnp.arange(len(x))[:, None], jnp.argsort(~ctx.real, axis=1, stable=True)
        history = jnp.concatenate([window, x[rows, order]], axis=1)
        y = convolve(history, jnp.pad(ctx.positions[rows, order], ((0, 0), (self.size - 1, 0))), "chunked")
        window = history[rows, ctx.real.sum(1, keepdims=True) + jnp.arange(self.size - 1)]
        return y[rows, self.size - 1 + jnp.argsort(order, axis=1)], window

"""The short causal convolution of recurrent mixers: y_t = silu(bias + Σ_i w[W−1−i] x_{t−i}), within a document."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from oxjax.layers.context import Context
from oxjax.params import Initialiser, Role, param, uniform


class CausalConv(nn.Module):
    size: int
    bias: bool = True
    initialiser: Initialiser | None = None  # None: uniform, as in PyTorch.

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T C"], ctx: Context, window: Float[Array, "B W C"] | None
    ) -> tuple[Float[Array, "B T C"], Float[Array, "B W C"] | None]:
        """`window` holds the last `size` − 1 real inputs, or is None in training."""
        init, channels = self.initialiser or uniform(self.size**-0.5), x.shape[-1]
        w = param(self, "weight", (channels, 1, self.size), axes=(None, None, None), role=Role.OTHER, init=init)
        bias = param(self, "bias", (channels,), axes=(None,), role=Role.OTHER, init=init) if self.bias else 0
        if window is None:
            return _convolve(jnp.pad(x, ((0, 0), (self.size - 1, 0), (0, 0))), ctx.positions, w[:, 0].T, bias), None

        # Real tokens move to the front, so that padding neither separates them nor enters the window.
        rows, order = jnp.arange(len(x))[:, None], jnp.argsort(~ctx.real, axis=1, stable=True)
        history = jnp.concatenate([window, x[rows, order]], axis=1)
        y = _convolve(history, ctx.positions[rows, order], w[:, 0].T, bias)
        window = history[rows, ctx.real.sum(1, keepdims=True) + jnp.arange(self.size - 1)]
        return y[rows, jnp.argsort(order, axis=1)], window


def _convolve(
    history: Float[Array, "B S C"], positions: Int[Array, "B T"], taps: Float[Array, "W C"], bias: Array | int
) -> Float[Array, "B T C"]:
    y, length, x = jnp.asarray(bias), positions.shape[1], history.astype(jnp.float32)
    for i, tap in enumerate(taps):
        in_document = positions[..., None] >= len(taps) - 1 - i
        y += tap * jnp.where(in_document, x[:, i : i + length], 0)
    return jax.nn.silu(y).astype(history.dtype)

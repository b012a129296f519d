"""Projections, RMSNorm (arXiv 1910.07467) and the SwiGLU MLP (arXiv 2002.05202)."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kernels_pallas.precision import matmul
from oxjax.params import Initialiser, Role, ones, param
from oxjax.sharding import Axes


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

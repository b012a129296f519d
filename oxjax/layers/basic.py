"""Projections, RMSNorm (arXiv 1910.07467) and the SwiGLU MLP (arXiv 2002.05202)."""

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

    @nn.compact
    def __call__(self, x: Float[Array, "B T I"]) -> Float[Array, "B T O"]:
        shape = (self.features, x.shape[-1])
        w = param(self, "weight", shape, axes=self.axes, role=Role.MATRIX, init=self.initialiser)
        y = matmul("BTI,OI->BTO", x, w, x.dtype, jnp.float32 if self.bias else x.dtype)
        if self.bias:
            y += param(self, "bias", shape[:1], axes=(None,), role=Role.OTHER, init=self.bias)
        return y.astype(x.dtype)


class RMSNorm(nn.Module):
    """w ⊙ x / sqrt(mean(x²) + ε), computed in float32. The mean is over each of `groups` runs of channels."""

    eps: float
    groups: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        w = param(self, "weight", x.shape[-1:], axes=(None,), role=Role.OTHER, init=ones)
        y = x.astype(jnp.float32).reshape(*x.shape[:-1], self.groups, -1)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.eps)
        return (w * y.reshape(x.shape)).astype(x.dtype)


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

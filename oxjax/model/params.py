"""A weight is declared once. Its axes give its sharding, its role its optimiser, its path its exported name."""

import enum
import functools
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from oxjax.model.sharding import Axes, partition

Params = dict[str, jax.Array]  # Flat, by exported name: "layers.0.mixer.q_proj.weight".
Initialiser = Callable[[jax.Array, tuple[int, ...]], jax.Array]


class Role(enum.Enum):
    MATRIX = "matrix"  # Of a mixer, an MLP or a stack of experts: Muon.
    EMBEDDING = "embedding"  # And the output head: AdamW with weight decay.
    ROUTER = "router"  # AdamW with weight decay.
    SELECTION_BIAS = "selection bias"  # Of a sigmoid router: it follows the load, and has no gradient.
    OTHER = "other"  # Norms, biases, convolutions and decay rates: AdamW without weight decay.


@jax.tree_util.register_static
@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    axes: Axes
    role: Role
    init: Initialiser
    use: float = 1.0  # The share of it that one token meets: top_k / experts for routed experts.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def sharding(self, mesh: Mesh) -> NamedSharding:
        return NamedSharding(mesh, partition(self.shape, self.axes, mesh))


def param(
    module: nn.Module, name: str, shape: tuple[int, ...], *, axes: Axes, role: Role, init: Initialiser, use: float = 1.0
) -> jax.Array:
    """Reads a weight. Under `module.init` it records the declaration instead, in the collection "weights"."""
    if module.is_initializing():
        module.put_variable("weights", name, Weight(shape, axes, role, init, use))
        return jnp.zeros(shape)
    return module.get_variable("params", name)


def initialise(weights: dict[str, Weight], seed: int, mesh: Mesh) -> Params:
    """Draws each weight straight into its shards. The values depend on the seed and the name, not on the mesh."""
    return {
        name: _drawing(w.init, w.shape, w.sharding(mesh))(_key(np.uint32(seed), np.uint32(zlib.crc32(name.encode()))))
        for name, w in weights.items()
    }


@jax.jit
def _key(seed: np.uint32, name: np.uint32) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), name)


@functools.cache
def _drawing(init: Initialiser, shape: tuple[int, ...], sharding: NamedSharding) -> Callable[..., jax.Array]:
    """One small program for each kind of weight compiles much sooner than one for the whole model."""
    return jax.jit(lambda key: init(key, shape), out_shardings=sharding)


@functools.cache
def normal(std: float) -> Initialiser:
    return lambda key, shape: std * jax.random.normal(key, shape)


@functools.cache
def uniform(bound: float) -> Initialiser:
    return lambda key, shape: jax.random.uniform(key, shape, minval=-bound, maxval=bound)


@functools.cache
def constant(value: float) -> Initialiser:
    return lambda key, shape: jnp.full(shape, value, jnp.float32)


zeros, ones = constant(0), constant(1)

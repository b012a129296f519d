"""What a train step carries forward."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from oxjax.params import Params, Weight, initialise


class LossScale(NamedTuple):
    """float16 gradients underflow, so the loss is multiplied by as much as has lately been safe (arXiv 1710.03740)."""

    loss_scale: jax.Array
    good_steps: jax.Array

    @classmethod
    def start(cls) -> Self:
        return cls(jnp.float32(2**16), jnp.int32(0))

    def adjust(self, finite: jax.Array) -> "LossScale":
        """Halves after an overflow and doubles after 2,000 steps without one."""
        good_steps = jnp.where(finite, self.good_steps + 1, 0)
        factor = jnp.where(finite, jnp.where(good_steps == 2000, 2.0, 1.0), 0.5)
        return LossScale(jnp.clip(self.loss_scale * factor, 1, 2**30), good_steps % 2000)


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState
    scale: LossScale  # Present at every precision, so that a run can move to other hardware.


def _around(params: Params, optimizer: optax.GradientTransformation) -> TrainState:
    return TrainState(params, optimizer.init(params), LossScale.start())


def abstract_state(weights: dict[str, Weight], optimizer: optax.GradientTransformation, mesh: Mesh) -> TrainState:
    """Shapes and shardings. What the optimiser keeps for a weight is sharded as that weight is."""

    def place(path: tuple[Any, ...], x: Any) -> jax.ShapeDtypeStruct:
        weight = weights.get(getattr(path[-1], "key", ""))
        sharding = weight.sharding(mesh) if weight else NamedSharding(mesh, PartitionSpec())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    params = {name: jax.ShapeDtypeStruct(weight.shape, jnp.float32) for name, weight in weights.items()}
    return jax.tree.map_with_path(place, jax.eval_shape(lambda p: _around(p, optimizer), params))


def shardings_of(state: TrainState) -> TrainState:
    return jax.tree.map(lambda x: x.sharding, state)


def initial_state(
    weights: dict[str, Weight], optimizer: optax.GradientTransformation, mesh: Mesh, seed: int
) -> TrainState:
    return state_around(initialise(weights, seed, mesh), weights, optimizer, mesh)


def state_around(
    params: Params, weights: dict[str, Weight], optimizer: optax.GradientTransformation, mesh: Mesh
) -> TrainState:
    """Consumes `params`."""
    shardings = shardings_of(abstract_state(weights, optimizer, mesh))
    return jax.jit(lambda p: _around(p, optimizer), out_shardings=shardings, donate_argnums=0)(params)


def named(state: TrainState) -> dict[str, Any]:
    """The leaves in tree order, under names that do not depend on how optax nests its states: "mu:norm.weight"."""

    def name(path: tuple[Any, ...]) -> str:
        return f"{path[-2].name}:{path[-1].key}" if hasattr(path[-1], "key") else path[-1].name

    return {name(path): x for path, x in jax.tree.leaves_with_path(state)}


def from_named(like: TrainState, leaves: dict[str, Any]) -> TrainState:
    return jax.tree.unflatten(jax.tree.structure(like), [leaves[name] for name in named(like)])

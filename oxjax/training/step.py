"""One optimiser step: gradients summed over micro-batches, then one update.

What a train step carries forward.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from oxjax.config.schema import LossConfig
from oxjax.data.dataset import Batch
from oxjax.model.decoder import Model
from oxjax.model.loss import cross_entropy, equalise_slots
from oxjax.model.params import Params, Role, Weight, initialise
from oxjax.model.sharding import RULES, constrain, copy_for_each_device, device_count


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


Metrics = dict[str, Any]

COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},  # Where there is AVX-512, exponentials are a third faster with it.
    # XLA would merge projections of one input, and then copy each result out again for the kernel that reads it.
    "gpu": {"xla_gpu_dot_merger_threshold_mb": 0},
}


def gradients(model: Model, cfg: LossConfig, params: Params, batch: Batch, scale: Any = 1.0) -> tuple[Params, Metrics]:
    """Of the mean loss over all the valid targets of `batch`, whose first axis counts micro-batches."""
    targets, batch = jnp.maximum(batch.loss_mask.sum(), 1), batch._replace(loss_mask=equalise_slots(batch.loss_mask))

    def objective(params: Params, micro: Batch) -> tuple[jax.Array, Metrics]:
        out = model(params, micro.tokens, micro.segment_ids)
        head, kernels = model.head(params), model.implementation("cross_entropy")
        loss, entropy = cross_entropy(out.hidden, head, micro.targets, micro.loss_mask, cfg, kernels)
        metrics: Metrics = {"loss": entropy / targets}
        if out.routing:
            by_row = jnp.stack([layer.balance for layer in out.routing.values()]).mean(0)
            balance = (by_row * micro.loss_mask.sum((1, 2))).sum()
            loss += cfg.balance * balance
            metrics |= {"balance_loss": balance / targets, "load": {i: r.load for i, r in out.routing.items()}}
        return loss * (scale / targets), metrics

    def accumulate(total: Params, micro: Batch) -> tuple[Params, Metrics]:
        grads, metrics = jax.grad(objective, has_aux=True)(params, micro)
        return optax.tree.add(total, grads), metrics

    # XLA moves the layers' all-reduces out of the loop by itself, but not those of the embedding and the LM head.
    tables = [name for name, w in model.weights.items() if w.role is Role.EMBEDDING and device_count() > 1]
    zeros = optax.tree.zeros_like(params)
    params, zeros = (tree | {name: copy_for_each_device(tree[name]) for name in tables} for tree in (params, zeros))
    grads, metrics = jax.lax.scan(accumulate, zeros, batch)
    grads |= {name: constrain(grads[name].sum(0), *model.weights[name].axes) for name in tables}
    return optax.tree.scale(1 / scale, grads), jax.tree.map(lambda x: x.sum(0), metrics)


def _even_out(model: Model, params: Params, load: dict[int | None, jax.Array]) -> Params:
    """Raises the selection bias of experts with less than the mean load, and lowers the others' (arXiv 2408.15664)."""
    loads = {name: load[w.layer] for name, w in model.weights.items() if w.role is Role.SELECTION_BIAS}
    moves = {name: jnp.sign(n.mean() - n) for name, n in loads.items()}
    return params | {name: params[name] + model.cfg.moe.bias_rate * move for name, move in moves.items()}


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(None, RULES["batch"]))


def make_step(model: Model, cfg: LossConfig, optimizer: optax.GradientTransformation, mesh: Mesh) -> jax.stages.Wrapped:
    """The jitted step. It takes the schedule's factor, and consumes the state that it is given."""
    scaled = jnp.dtype(model.dtype) == jnp.float16

    def train_step(state: TrainState, batch: Batch, factor: float) -> tuple[TrainState, Metrics]:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            grads, metrics = gradients(model, cfg, state.params, batch, state.scale.loss_scale if scaled else 1.0)
            updates, optimizer_state = optimizer.update(grads, state.optimizer, state.params)
        params = optax.tree.add_scale(state.params, factor, updates)
        new = _even_out(model, params, metrics.get("load", {})), optimizer_state
        metrics["grad_norm"] = optax.tree.norm(grads)
        if scaled:
            metrics["loss_scale"] = state.scale.loss_scale
        finite = jnp.isfinite(metrics["grad_norm"])
        params, optimizer_state = optax.tree.where(finite, new, (state.params, state.optimizer))
        return TrainState(params, optimizer_state, state.scale.adjust(finite) if scaled else state.scale), metrics

    shardings, whole = (
        shardings_of(abstract_state(model.weights, optimizer, mesh)),
        NamedSharding(mesh, PartitionSpec()),
    )
    return jax.jit(
        train_step,
        in_shardings=(shardings, batch_sharding(mesh), whole),
        out_shardings=(shardings, whole),
        donate_argnums=0,
        compiler_options=COMPILER_OPTIONS.get(mesh.devices.flat[0].platform),
    )

"""Fits a config to the hardware: the mesh, the precision, the kernels and the shape of a step."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from kernels_pallas.dispatch import Implementation
from oxjax import costs, runtime
from oxjax.checkpoint import Progress
from oxjax.config.model import ModelConfig
from oxjax.config.schema import Config
from oxjax.data.batch import make_batch
from oxjax.errors import UserError
from oxjax.loss import chunk_tokens
from oxjax.model import Model
from oxjax.optim import make_optimizer
from oxjax.sharding import make_mesh, ways
from oxjax.training.clock import UNKNOWN_LENGTH
from oxjax.training.kernel_choice import Purpose, choose
from oxjax.training.state import TrainState, abstract_state
from oxjax.training.step import make_step

CPU_TOKENS = 512  # In a pass through a model 384 or more wide. More are no faster on a CPU, and need more memory.
EXPERT_TOKENS = 128  # For each expert in a pass. With fewer, the time goes into reading its weights.


@dataclass(frozen=True, eq=False)
class Plan:
    config: Config  # With the vocabulary and the batch settled.
    mesh: Mesh
    model: Model
    kernel_note: str  # What `auto` rejected, and why.
    shape: tuple[int, int, int]  # Of a step's tokens: passes, rows in each, and T.

    @property
    def device(self) -> jax.Device:
        return self.mesh.devices.flat[0]

    @property
    def rows_per_step(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def tokens_per_step(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        return make_optimizer(self.config.optim, self.model.weights, self.model.dtype)

    @functools.cached_property
    def state(self) -> TrainState:
        """As shapes and shardings."""
        return abstract_state(self.model.weights, self.optimizer, self.mesh)

    @functools.cached_property
    def step(self) -> jax.stages.Wrapped:
        return make_step(self.model, self.config.loss, self.optimizer, self.mesh)

    def using(self, kernels: dict[str, Implementation], note: str) -> "Plan":
        model = dataclasses.replace(self.model, kernels=tuple(kernels.items()))
        return dataclasses.replace(self, model=model, kernel_note=note)

    @functools.cached_property
    def lowered_step(self) -> jax.stages.Lowered:
        """One program serves every phase: it always takes bags of `tst.bag_size`."""
        batch = make_batch([], self.shape, None, self.config.tst.bag_size)
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch)
        return self.step.lower(self.state, batch, 1.0)

    def compile_step(self) -> jax.stages.Compiled:
        compiled = self.lowered_step.compile()
        if self.device.platform == "cpu" and (memory := compiled.memory_analysis()):
            runtime.reuse_scratch(memory.temp_size_in_bytes)
        return compiled

    def state_bytes(self) -> int:
        return _bytes_on_a_device(self.state)

    def memory_estimate(self, rows_on_device: int | None = None) -> int:
        """Bytes on each device: the state, gradients and updates, activations, and a piece of the logits."""
        tokens = (rows_on_device or self.shape[1] // ways("batch", self.mesh)) * self.shape[2]
        vocab = self.model.weights["embed_tokens.weight"].shape[0]
        logits = 3 * 4 * vocab * min(tokens, chunk_tokens(self.config.loss, vocab))
        scratch = (tokens * costs.activation_bytes(self.model) + logits) // ways("mlp", self.mesh)
        return self.state_bytes() + 2 * _bytes_on_a_device(self.state.params) + scratch

    def total_steps(self, rows: int, progress: Progress) -> int:
        """The shortest of the config's lengths, for `rows` rows of data. What has been read counts as it was read."""
        train, tst, workers = self.config.train, self.config.tst, self.config.diloco.workers  # Who share the rows.
        bag = tst.bag_size if progress.step == 0 or progress.bag_size > 1 else 1

        def end(rows_left: float) -> float:
            return (rows_left / self.rows_per_step + progress.step * bag) / (1 + tst.phase_fraction * (bag - 1))

        epochs = train.epochs or (None if train.max_steps or train.max_tokens or train.max_minutes else 1)
        lengths = (
            train.max_steps,
            train.max_minutes and UNKNOWN_LENGTH,
            train.max_tokens and end((train.max_tokens / workers - progress.tokens) / train.seq_len),
            epochs and end(epochs * rows / workers - progress.rows),
        )
        return math.ceil(min(length for length in lengths if length is not None))


def _bytes_on_a_device(tree: Any) -> int:
    return sum(4 * math.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(tree))


def _tokens_in_a_pass(cfg: ModelConfig) -> int:
    """On a CPU. A narrow model takes more, so that its operations are long enough to pay for their calls."""
    routed = EXPERT_TOKENS * cfg.moe.experts // cfg.moe.top_k if "moe" in cfg.kinds else 0
    return max(CPU_TOKENS * min(4, max(1, 384 // cfg.hidden_size)), routed)


def with_global_batch(config: Config, row_shards: int) -> Config:
    train = config.train
    size = train.batch_size * (row_shards if train.batch_per_device else 1)
    return dataclasses.replace(config, train=dataclasses.replace(train, batch_size=size, batch_per_device=False))


def make_plan(
    config: Config, vocab_size: int, devices: Sequence[Any] | None = None, purpose: Purpose = "train"
) -> Plan:
    """Call it before any array is on a GPU: from then on JAX holds most of the memory that the kernels' trials need."""
    runtime.start()
    plan = lay_out(config, vocab_size, devices)
    return plan.using(*choose(config.kernels, plan.model, plan.mesh, plan.shape[1:], purpose))


def lay_out(config: Config, vocab_size: int, devices: Sequence[Any] | None = None) -> Plan:
    """A plan with no kernels chosen. It runs nothing, so the devices may be absent."""
    mesh = make_mesh(config.mesh, devices)
    device, parts = mesh.devices.flat[0], ways("batch", mesh)
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, vocab_size=vocab_size))
    config = with_global_batch(config, parts)
    train = config.train
    if config.mesh.expert > 1 and ("moe" not in config.model.kinds or config.model.moe.experts % config.mesh.expert):
        raise UserError(f"mesh.expert={config.mesh.expert} needs MoE layers, and must divide model.moe.experts")
    if train.batch_size % parts:
        raise UserError(
            f"train.batch_size={train.batch_size} must be a multiple of the {parts} devices that share its rows"
        )

    rows = train.batch_size
    if device.platform == "cpu":  # Accumulation is exact, so a micro-batch may be split further.
        tokens = _tokens_in_a_pass(config.model)
        fits = (n for n in range(parts, rows, parts) if rows % n == 0 and n // parts * train.seq_len >= tokens)
        rows = next(fits, rows)
    shape = (train.batch_size * train.grad_accum // rows, rows, train.seq_len)
    model = Model(config.model, runtime.compute_dtype(train.dtype, device), remat=train.remat)
    return Plan(config, mesh, model, "", shape)

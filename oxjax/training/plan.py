"""Fits a config to the hardware: the mesh, the precision, the kernels and the shape of a step.

The sizes that a micro-batch may have, and the memory that it must fit in.

A config fixes the sequences in a step. Gradient accumulation is exact, so how they are split changes only the rounding.
Every size here counts the sequences on one device.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from kernels_pallas.dispatch import Implementation
from kernels_pallas.gpus import GPU, GPUS
from oxjax.config.fields import Share, convert
from oxjax.config.model import ModelConfig
from oxjax.config.schema import Config, TrainConfig
from oxjax.data.dataset import make_batch
from oxjax.errors import UserError
from oxjax.hardware import memory
from oxjax.model.costs import tracer
from oxjax.model.decoder import Model
from oxjax.model.sharding import make_mesh, ways
from oxjax.runtime import devices as runtime
from oxjax.runtime import distributed
from oxjax.runtime.autotune import Purpose, choose, pallas_obstacle
from oxjax.storage.checkpoint import Progress
from oxjax.training.optimizer import make_optimizer
from oxjax.training.schedule import UNKNOWN_LENGTH
from oxjax.training.step import TrainState, abstract_state, make_step

ACCELERATOR_TOKENS = 32_768  # In a micro-batch. Larger ones save too few launches to be worth their memory.
CPU_TOKENS = 512  # In a pass through a model 384 or more wide. More are no faster on a CPU, and need more memory.
EXPERT_TOKENS = 128  # For each expert in a pass. With fewer, the time goes into reading its weights.
MEMORY_SHARES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def allowed_sizes(train: TrainConfig, devices: int) -> list[int]:
    """Returns the sizes that divide a step evenly over `devices`, in rising order."""
    share, left_over = divmod(train.batch_size * train.grad_accum, devices)
    step = f"train.batch_size={train.batch_size}"
    if train.grad_accum > 1:
        step += f" × train.grad_accum={train.grad_accum}"
    if left_over:
        raise UserError(f"{step} must be a multiple of the {devices} devices that share its sequences")
    small = [n for n in range(1, math.isqrt(share) + 1) if share % n == 0]
    divisors = sorted({*small, *(share // n for n in small)})
    if train.micro_batch_size and train.micro_batch_size not in divisors:
        raise UserError(
            f"train.micro_batch_size={train.micro_batch_size} must divide the {share} sequences that {step} gives "
            f"each of {devices} devices: unset it, or choose from {', '.join(map(str, divisors))}"
        )
    return divisors


def preferred_size(config: Config, devices: int, platform: str, memory_is_known: bool) -> int:
    """Returns the size that would be best if there were enough memory."""
    train, possible = config.train, allowed_sizes(config.train, devices)
    if train.micro_batch_size:
        return train.micro_batch_size
    written = max(1, train.batch_size // devices)
    if platform == "cpu":
        if train.batch_size % devices == 0:
            possible = [n for n in possible if written % n == 0]
        return next((n for n in possible if n * train.seq_len >= _cpu_tokens(config.model)), possible[-1])
    most = max(written, ACCELERATOR_TOKENS // train.seq_len) if memory_is_known else written
    return max(n for n in possible if n <= most)


def _cpu_tokens(cfg: ModelConfig) -> int:
    """A narrow model takes more tokens in a pass, so that its operations are long enough to pay for their calls."""
    routed = EXPERT_TOKENS * cfg.moe.experts // cfg.moe.top_k if "moe" in cfg.kinds else 0
    return max(CPU_TOKENS * min(4, max(1, 384 // cfg.hidden_size)), routed)


def memory_limit(devices: Sequence[Any]) -> int | None:
    """Returns the bytes that JAX may use on the smallest device, or None if unknown. Every process must call this.

    Asking allocates nothing: JAX claims its share of a GPU with the first array, so autotuning still finds it free.
    """
    device = devices[0]
    if device.platform == "cpu":
        return None
    if _is_absent(device):
        return next((usable_bytes(gpu) for gpu in GPUS.values() if gpu.name == device.device_kind), None)

    def local_limits() -> list[int | None]:
        ours = [device for device in devices if device.process_index == jax.process_index()]
        return [(device.memory_stats() or {}).get("bytes_limit") for device in ours]

    return min((limit for limits in distributed.from_each(local_limits) for limit in limits if limit), default=None)


def _is_absent(device: Any) -> bool:
    """Whether the device only stands in for one, as with `oxjax info --gpu`."""
    if isinstance(device, jax.Device):
        return device.client.runtime_type == "compile_only_runtime"
    return not hasattr(device, "memory_stats")


def usable_bytes(gpu: GPU) -> int:
    """JAX takes three quarters of a GPU's memory, unless one of its variables says otherwise."""
    name = next((name for name in MEMORY_SHARES if os.environ.get(name)), MEMORY_SHARES[0])
    return int(gpu.memory_bytes * convert(Share, os.environ.get(name) or 0.75, name))


ESTIMATED_SHARE = 0.9  # Of the memory limit. A smaller micro-batch costs less than compiling the step twice.


@dataclass(frozen=True, eq=False)
class Plan:
    config: Config  # With the vocabulary and the batch settled.
    mesh: Mesh
    model: Model
    kernel_note: str  # What `auto` rejected, and why.
    shape: tuple[int, int, int]  # Of a step's tokens: micro-batches, sequences in each over all devices, and T.
    memory_limit: int | None = None  # The bytes that JAX may use on each accelerator.

    @property
    def device(self) -> jax.Device:
        return self.mesh.devices.flat[0]

    @property
    def rows_per_step(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def tokens_per_step(self) -> int:
        return math.prod(self.shape)

    @property
    def micro_batch_size(self) -> int:
        """The sequences on each device in one micro-batch."""
        return self.shape[1] // ways("batch", self.mesh)

    @property
    def grad_accum(self) -> int:
        return self.shape[0]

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
        batch = make_batch([], self.shape).as_bags(self.config.tst.bag_size)
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch)
        return self.step.lower(self.state, batch, 1.0)

    def compile_step(self) -> jax.stages.Compiled:
        compiled = self.lowered_step.compile()
        if self.device.platform == "cpu" and (memory := compiled.memory_analysis()):
            runtime.reuse_scratch(memory.temp_size_in_bytes)
        return compiled

    def memory_estimate(self, micro_batch_size: int | None = None) -> int:
        """Returns the bytes that a step needs on each device, by default with the plan's own micro-batch."""
        sequences = micro_batch_size or self.micro_batch_size
        return memory.step_bytes(self.config, self.model, self.mesh, sequences, self.memory_limit)

    def resized(self, micro_batch_size: int) -> "Plan":
        """Returns the same step with another split into micro-batches."""
        rows = micro_batch_size * ways("batch", self.mesh)
        return dataclasses.replace(self, shape=(self.rows_per_step // rows, rows, self.shape[2]))

    def fitted(self, below: int | None = None, correction: float = 1.0) -> "Plan":
        """Shrinks the micro-batch until the estimate, times `correction`, fits, or only one sequence is left."""
        if not self.memory_limit or self.config.train.micro_batch_size:
            return self
        room, below = ESTIMATED_SHARE * self.memory_limit / correction, below or self.micro_batch_size + 1
        sizes = allowed_sizes(self.config.train, ways("batch", self.mesh))
        return self.resized(max((n for n in sizes if n < below and self.memory_estimate(n) <= room), default=1))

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


def with_global_batch(config: Config, row_shards: int) -> Config:
    train = config.train
    size = train.batch_size * (row_shards if train.batch_per_device else 1)
    return dataclasses.replace(config, train=dataclasses.replace(train, batch_size=size, batch_per_device=False))


def measuring(config: Config, batch_size: int) -> Config:
    """Returns the config with which an accelerator runs micro-batches of exactly `batch_size`, for a benchmark."""
    mesh, train = make_mesh(config.mesh), dataclasses.replace(config.train, batch_size=batch_size)
    parts = 1 if train.batch_per_device else ways("batch", mesh)
    if batch_size % parts:
        raise UserError(f"the batch size {batch_size} must be a multiple of the {parts} devices that share it")
    if mesh.devices.flat[0].platform != "cpu":  # A CPU splits it further, as in a run.
        train = dataclasses.replace(train, micro_batch_size=batch_size // parts)
    return dataclasses.replace(config, train=train)


def make_plan(
    config: Config, vocab_size: int, devices: Sequence[Any] | None = None, purpose: Purpose = "train"
) -> Plan:
    """Call it before any array is on a GPU: from then on JAX holds most of the memory that the kernels' trials need."""
    runtime.start()
    plan = lay_out(config, vocab_size, devices)
    trace = tracer(plan.model, plan.mesh, plan.shape[1:])
    plan = plan.using(*choose(config.kernels, trace, plan.device, purpose))
    return plan.fitted()  # Again, since a layer that has fallen back to its chunked form needs more memory.


def lay_out(config: Config, vocab_size: int, devices: Sequence[Any] | None = None) -> Plan:
    """Returns a plan with no kernels chosen, whose micro-batch fits with the kernels that are likely to be.

    It runs nothing, so the devices may be absent. With several processes, all must call it.
    """
    mesh = make_mesh(config.mesh, devices)
    device, parts = mesh.devices.flat[0], ways("batch", mesh)
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, vocab_size=vocab_size))
    config = with_global_batch(config, parts)
    train = config.train
    if config.mesh.expert > 1 and ("moe" not in config.model.kinds or config.model.moe.experts % config.mesh.expert):
        raise UserError(f"mesh.expert={config.mesh.expert} needs MoE layers, and must divide model.moe.experts")

    limit = memory_limit(list(mesh.devices.flat))
    rows = parts * preferred_size(config, parts, device.platform, memory_is_known=limit is not None)
    shape = (train.batch_size * train.grad_accum // rows, rows, train.seq_len)
    model = Model(config.model, runtime.compute_dtype(train.dtype, device), remat=train.remat)
    plan = Plan(config, mesh, model, "", shape, limit)
    return with_likely_kernels(plan).fitted().using({}, "")


def with_likely_kernels(plan: Plan) -> Plan:
    """Assumes that autotuning will choose the Pallas kernels wherever the device can run them."""
    if plan.config.kernels not in ("auto", "pallas") or pallas_obstacle(plan.device):
        return plan
    return plan.using(dict.fromkeys(plan.model.operations, "pallas"), "")

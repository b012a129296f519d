"""`oxjax info --gpu`: a config's real train step, compiled for GPUs that have yet to be rented."""

import bisect
import contextlib
import dataclasses
import functools
import logging
import math
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kernels_pallas import aot
from kernels_pallas.cases import Case
from kernels_pallas.dispatch import Implementation
from oxjax import nvidia
from oxjax.config.schema import Config
from oxjax.config.values import Share, convert
from oxjax.errors import UserError, suggest
from oxjax.sharding import ways
from oxjax.training import summary
from oxjax.training.child import Child, Failure
from oxjax.training.kernel_cases import cases_of
from oxjax.training.kernel_choice import pallas_obstacle
from oxjax.training.plan import Plan, lay_out

KERNEL_SECONDS, STEP_SECONDS = 600, 2 * 3600
MEMORY_SHARES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StandIn:
    """Enough of a device to lay a plan out on, without JAX's CUDA plugin."""

    id: int
    device_kind: str
    compute_capability: str
    platform: str = "gpu"
    process_index: int = 0


@dataclass(frozen=True)
class Step:
    """What the compiler made of a train step."""

    memory_bytes: int  # On each device.
    collectives: list[aot.Collective]
    kernel_names: set[str]


def compiler() -> Child:
    return Child({"JAX_PLATFORMS": "cpu"}, aot.available)


def stand_in_plan(config: Config, vocab_size: int, gpu: str, count: int) -> Plan:
    """With no kernels chosen yet."""
    if gpu not in aot.GPUS:
        raise UserError(f"--gpu {gpu} is unknown: {suggest(gpu, aot.GPUS)}")
    if config.mesh.platform == "cpu" or config.kernels == "pallas_interpret":
        raise UserError("--gpu cannot apply to a config with mesh.platform=cpu or kernels=pallas_interpret")
    if config.mesh.devices:
        log.warning("mesh.devices has no effect with --gpu, which takes the number of devices from --devices")
    nvidia.hide_idle_plugin()
    name, (major, minor) = aot.GPUS[gpu].name, aot.GPUS[gpu].capability
    return lay_out(config, vocab_size, [StandIn(i, name, f"{major}.{minor}") for i in range(count)])


def with_kernels(plan: Plan, gpu: str, child: Child) -> Plan:
    """Pallas for each kind of layer whose kernels compile, forward and backward."""
    if plan.config.kernels == "chunked":
        return plan
    chosen: dict[str, Implementation] = {}
    obstacle = pallas_obstacle(plan.device) or (
        "" if aot.available() else "compiling the Pallas kernels needs the extra `aot`"
    )
    obstacles = [obstacle] if obstacle else []
    for kind in () if obstacles else plan.model.operations:
        log.info("Compiling the kernels of %s", kind)
        try:
            for case in cases_of(plan.model, kind, plan.mesh, plan.shape[1:]):
                child.call(_compile_kernels, case, gpu, seconds=KERNEL_SECONDS)
            chosen[kind] = "pallas"
        except Failure as failure:
            obstacles.append(f"pallas for {kind} does not compile: {failure}")
    if obstacles and plan.config.kernels == "pallas":
        raise UserError(f"kernels=pallas cannot run: {'; '.join(obstacles)}")
    return plan.using(chosen, "; ".join(obstacles))


def _compile_kernels(case: Case, gpu: str) -> None:
    mesh = Mesh(aot.devices(gpu, 1), ("device",))
    whole = NamedSharding(mesh, PartitionSpec())
    shapes = jax.eval_shape(lambda: case.arguments(jax.random.key(0)))
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), shapes)
    with jax.set_mesh(mesh), aot.target(gpu):
        jax.jit(functools.partial(case.both_passes, "pallas")).lower(*args).compile()


def compile_step(plan: Plan, gpu: str, child: Child) -> Step:
    log.info("Compiling the train step at a micro-batch of %d, which can take minutes", plan.shape[1])
    config = dataclasses.replace(plan.config, train=dataclasses.replace(plan.config.train, batch_size=plan.shape[1]))
    return child.call(_compile_step, config, dict(plan.model.kernels), gpu, plan.mesh.size, seconds=STEP_SECONDS)


def _compile_step(config: Config, kernels: dict[str, Implementation], gpu: str, count: int) -> Step:
    assert config.model.vocab_size
    plan = lay_out(config, config.model.vocab_size, aot.devices(gpu, count)).using(kernels, "")
    with aot.target(gpu):
        compiled = plan.compile_step()
    memory: Any = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Step(held + memory.temp_size_in_bytes, aot.collectives(compiled), aot.kernel_names(compiled))


def usable_bytes(gpu: str) -> int:
    """What JAX takes of a GPU's memory: three quarters, unless one of its variables says otherwise."""
    name = next((name for name in MEMORY_SHARES if os.environ.get(name)), MEMORY_SHARES[0])
    return int(aot.GPUS[gpu].memory_bytes * convert(Share, os.environ.get(name) or 0.75, name))


def most_rows(memory_at: Callable[[int], int], rows: int, fixed: int, usable: int) -> int:
    """The most rows on a device that fit in `usable` bytes, from the memory at `rows` and at one other size.

    The other size is the answer if all but the `fixed` bytes grew with the rows, which puts it near the true one.
    """
    first = memory_at(rows)
    other = max(1, rows * (usable - fixed) // max(1, first - fixed))
    if other == rows or fixed > usable:
        return rows if first <= usable else 0
    second = memory_at(other)
    slope = max(1, (second - first) / (other - rows))
    # At small sizes the optimiser may set the peak, and then the slope says little about large ones.
    return max(0, min(other + math.floor((usable - second) / slope), 4 * other))


def foresee(config: Config, vocab_size: int, gpu: str, count: int) -> tuple[Plan, dict[str, Any]]:
    """The plan, and the facts that go beyond `summary.plan_facts`."""
    jax.config.update("jax_platforms", "cpu")  # Any GPU that is here may be at work.
    plan, usable = stand_in_plan(config, vocab_size, gpu, count), usable_bytes(gpu)
    with contextlib.closing(compiler()) as child:
        plan = with_kernels(plan, gpu, child)
        step, rows = _compiled(plan, gpu, child, usable) if aot.available() else (None, _estimated(plan, usable))
    return plan, {
        "compiled": bool(step),
        "memory_bytes": step.memory_bytes if step else plan.memory_estimate(),
        "usable_memory_bytes": usable,
        "largest_batch_size": rows and rows * ways("batch", plan.mesh),
        "collectives": step and _totals(step.collectives),
    }


def _compiled(plan: Plan, gpu: str, child: Child, usable: int) -> tuple[Step, int | None]:
    try:
        step = compile_step(plan, gpu, child)
    except Failure as failure:
        raise UserError(f"the train step does not compile for {gpu}: {failure}") from None

    def memory_at(rows: int) -> int:
        resized = dataclasses.replace(plan, shape=(plan.shape[0], rows * ways("batch", plan.mesh), plan.shape[2]))
        return (step if resized.shape == plan.shape else compile_step(resized, gpu, child)).memory_bytes

    try:
        return step, most_rows(memory_at, plan.shape[1] // ways("batch", plan.mesh), plan.state_bytes(), usable)
    except Failure as failure:
        log.warning("That size does not compile, so the largest micro-batch is unknown: %s", failure)
        return step, None


def _estimated(plan: Plan, usable: int) -> int:
    log.warning("This is the analytic estimate. To compile the real step: pip install 'oxjax[aot]'")
    return bisect.bisect(range(1, 1 << 30), usable, key=plan.memory_estimate)


def _totals(collectives: list[aot.Collective]) -> dict[str, dict[str, int]]:
    return {
        name: {"count": count, "bytes": sum(c.result_bytes for c in collectives if c.name == name)}
        for name, count in sorted(Counter(c.name for c in collectives).items())
    }


def in_words(facts: dict[str, Any]) -> dict[str, str]:
    size, memory, usable = summary.size_in_words, facts["memory_bytes"], facts["usable_memory_bytes"]
    source = "as compiled" if facts["compiled"] else "by the analytic estimate"
    verdict = "fits in" if memory <= usable else "does not fit in"
    lines = {"Memory": f"{size(memory)} on each device {source}, which {verdict} the {size(usable)} that JAX takes"}
    if largest := facts["largest_batch_size"]:
        how = "extrapolated from the compiled step" if facts["compiled"] else source
        lines["Batch"] = f"the largest micro-batch is about {largest:,} rows over all devices, {how}"
    elif largest == 0:
        lines["Batch"] = "not even one row for each device fits: raise mesh.fsdp, or set train.remat"
    if facts["compiled"]:
        totals = (f"{c['count']} × {name} ({size(c['bytes'])})" for name, c in facts["collectives"].items())
        lines["Traffic"] = ", ".join(totals) or "no collectives"
    return lines

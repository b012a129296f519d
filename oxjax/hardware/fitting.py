"""The train step, compiled as `config.compile` asks, with a smaller micro-batch if the planned one does not fit.

Whether a plan fits in its devices' memory: by the estimate at first, and then as the compiler has laid it out.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from oxjax.data.dataset import Batch
from oxjax.errors import UserError, is_out_of_memory
from oxjax.hardware import memory
from oxjax.reporting.summary import size_in_words
from oxjax.runtime import distributed
from oxjax.training.plan import ESTIMATED_SHARE, Plan
from oxjax.training.step import Metrics, TrainState, batch_sharding, shardings_of

ESTIMATE_ERROR = 1.25  # An estimate that is less far over the limit may be wrong, so the compiler decides.
COMPILED_SHARE = 0.97  # Of the limit. The rest is for the next batch, and for gaps between arrays.
MOST_DEVICES = 1024  # That the advice considers.
log = logging.getLogger(__name__)


def compiled_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the size of a program's arguments, results and scratch on each device."""
    found: Any = compiled.memory_analysis()
    held = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return held + found.temp_size_in_bytes


def require_fit(plan: Plan) -> None:
    """Refuses a plan that the estimate puts clearly beyond the devices' memory."""
    if plan.memory_limit and (needed := plan.memory_estimate()) > ESTIMATE_ERROR * plan.memory_limit:
        raise refusal(plan, needed)


def step_down(plan: Plan, needed: int) -> Plan | None:
    """Returns the plan to compile next, if the step takes `needed` bytes and a smaller micro-batch is called for."""
    if not plan.memory_limit or needed <= COMPILED_SHARE * plan.memory_limit:
        return None
    if plan.config.train.micro_batch_size or plan.micro_batch_size == 1:
        return None
    smaller = plan.fitted(below=plan.micro_batch_size, correction=needed / plan.memory_estimate())
    log.warning(
        "A micro-batch of %d on each device takes %s of the %s available, so the step is compiled again with %d × %d",
        *(plan.micro_batch_size, size_in_words(needed), size_in_words(plan.memory_limit)),
        *(smaller.micro_batch_size, smaller.grad_accum),
    )
    return smaller


def refusal(plan: Plan, needed: int) -> UserError:
    assert plan.memory_limit
    size, seq_len = plan.micro_batch_size, plan.config.train.seq_len
    batch = "even one sequence" if size == 1 else f"a micro-batch of {size} sequences"
    return UserError(
        f"the model does not fit: {batch} of {seq_len:,} tokens needs about {size_in_words(needed)} on each device, "
        f"and JAX may use {size_in_words(plan.memory_limit)}. {advice(plan, needed)}"
    )


def advice(plan: Plan, needed: int) -> str:
    """Names the changes that would make the plan fit, each with the memory that it would then need."""
    remedies = [f"{change} ({size_in_words(size)})" for change, size in _remedies(plan, needed)]
    if not remedies:
        return "Use a smaller model, or devices with more memory"
    return f"It would fit with {'; or with '.join(remedies)}"


def _remedies(plan: Plan, needed: int) -> Iterator[tuple[str, int]]:
    assert plan.memory_limit
    train, limit, correction = plan.config.train, plan.memory_limit, needed / plan.memory_estimate()

    def estimate(remat: bool, seq_len: int = train.seq_len, fsdp: int | None = None, sequences: int = 1) -> int:
        config = dataclasses.replace(plan.config, train=dataclasses.replace(train, seq_len=seq_len))
        mesh = _with_fsdp(plan.mesh, fsdp) if fsdp else plan.mesh
        model = dataclasses.replace(plan.model, remat=remat)
        return round(correction * memory.step_bytes(config, model, mesh, sequences, limit))

    if plan.micro_batch_size > 1 and (size := estimate(train.remat)) <= limit:
        yield "train.micro_batch_size unset or lower, down to 1", size
        return
    room, choices = ESTIMATED_SHARE * limit, [train.remat]
    if not train.remat:
        if (size := estimate(remat=True)) <= room:
            yield "--config.train.remat", size
        else:
            choices.append(True)

    shorter = [train.seq_len // n for n in (2, 4, 8) if train.seq_len >= n]
    wider = [2**n for n in range(1, MOST_DEVICES.bit_length()) if 2**n > plan.mesh.shape["fsdp"]]
    others = plan.mesh.shape["expert"] * plan.mesh.shape["tensor"]
    for remat in choices:
        prefix = "--config.train.remat and " if remat != train.remat else ""
        if fsdp := next((n for n in wider if estimate(remat, fsdp=n) <= room), None):
            yield f"{prefix}--config.mesh.fsdp={fsdp} on {fsdp * others} devices", estimate(remat, fsdp=fsdp)
        if estimate(remat, sequences=0) > room:  # Then no length is short enough, and each would need a new trace.
            continue
        if seq_len := next((n for n in shorter if estimate(remat, seq_len=n) <= room), None):
            yield f"{prefix}--seq-len {seq_len}", estimate(remat, seq_len=seq_len)


def _with_fsdp(mesh: Mesh, fsdp: int) -> Mesh:
    """Returns a mesh to estimate with. It repeats one device, so nothing can run on it."""
    shape = dict(mesh.shape) | {"data": 1, "fsdp": fsdp}
    return Mesh(np.full(tuple(shape.values()), mesh.devices.flat[0], object), mesh.axis_names, mesh.axis_types)


Step = Callable[[TrainState, Batch, float], tuple[TrainState, Metrics]]


def start_compiling(plan: Plan) -> Future[Step]:
    """The compiler needs no Python and mostly one core, so the rest of the start goes on beside it."""
    if plan.config.compile.enabled:
        log.info("Compiling the train step")
        _ = plan.lowered_step  # Which does need Python, and would only take turns with the caller.
    pool = ThreadPoolExecutor(1)
    step = pool.submit(_step_for, plan)
    pool.shutdown(wait=jax.process_count() > 1)  # Processes keep to one order in all that they do.
    return step


def _step_for(plan: Plan) -> Step:
    def eager(state: TrainState, batch: Batch, factor: float) -> tuple[TrainState, Metrics]:
        with jax.disable_jit(), jax.set_mesh(plan.mesh):
            state, metrics = plan.step(state, batch, factor)
        return jax.device_put(state, shardings_of(plan.state)), metrics

    if not plan.config.compile.enabled:
        return eager
    try:
        return _compile_to_fit(plan)
    except jax.errors.JaxRuntimeError as error:
        if not plan.config.compile.fallback_to_eager or is_out_of_memory(error):
            raise
        log.warning("Compiling failed, so each operation runs by itself, far more slowly: %s", error)
        return eager


def _compile_to_fit(planned: Plan) -> Step:
    """Returns a step that takes batches of the planned shape, whatever micro-batch it has been compiled for."""
    if not planned.memory_limit:
        return planned.compile_step()
    plan = planned
    while True:
        compiled = plan.compile_step()
        needed = max(distributed.from_each(functools.partial(compiled_bytes, compiled)))
        if not (smaller := step_down(plan, needed)):
            break
        plan = smaller
    if needed > planned.memory_limit:
        raise refusal(plan, needed)
    if plan is planned:
        return compiled

    @functools.partial(jax.jit, out_shardings=batch_sharding(plan.mesh))
    def split(batch: Batch) -> Batch:
        return jax.tree.map(lambda x: x.reshape(*plan.shape[:2], *x.shape[2:]), batch)

    return lambda state, batch, factor: compiled(state, split(batch), factor)

"""The train step, compiled as `config.compile` asks, with a smaller micro-batch if the planned one does not fit."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from oxjax import hosts
from oxjax.data.batch import Batch
from oxjax.errors import is_out_of_memory
from oxjax.training import fitting
from oxjax.training.plan import Plan
from oxjax.training.state import TrainState, shardings_of
from oxjax.training.step import Metrics, batch_sharding

Step = Callable[[TrainState, Batch, float], tuple[TrainState, Metrics]]
log = logging.getLogger(__name__)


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
        needed = max(hosts.from_each(functools.partial(fitting.compiled_bytes, compiled)))
        if not (smaller := fitting.step_down(plan, needed)):
            break
        plan = smaller
    if needed > planned.memory_limit:
        raise fitting.refusal(plan, needed)
    if plan is planned:
        return compiled

    @functools.partial(jax.jit, out_shardings=batch_sharding(plan.mesh))
    def split(batch: Batch) -> Batch:
        return jax.tree.map(lambda x: x.reshape(*plan.shape[:2], *x.shape[2:]), batch)

    return lambda state, batch, factor: compiled(state, split(batch), factor)

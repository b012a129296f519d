"""The train step, compiled as `config.compile` asks."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from oxjax.data.batch import Batch
from oxjax.errors import is_out_of_memory
from oxjax.training.plan import Plan
from oxjax.training.state import TrainState, shardings_of
from oxjax.training.step import Metrics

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
        return plan.compile_step()
    except jax.errors.JaxRuntimeError as error:
        if not plan.config.compile.fallback_to_eager or is_out_of_memory(error):
            raise
        log.warning("Compiling failed, so each operation runs by itself, far more slowly: %s", error)
        return eager

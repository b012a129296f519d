"""The train step, compiled as `config.compile` asks."""

import logging
from collections.abc import Callable

import jax

from oxjax.data.batch import Batch
from oxjax.errors import is_out_of_memory
from oxjax.training.plan import Plan
from oxjax.training.state import TrainState, shardings_of
from oxjax.training.step import Metrics

Step = Callable[[TrainState, Batch, float], tuple[TrainState, Metrics]]
log = logging.getLogger(__name__)


def step_for(plan: Plan) -> Step:
    def eager(state: TrainState, batch: Batch, factor: float) -> tuple[TrainState, Metrics]:
        with jax.disable_jit(), jax.set_mesh(plan.mesh):
            state, metrics = plan.step(state, batch, factor)
        return jax.device_put(state, shardings_of(plan.state)), metrics

    if not plan.config.compile.enabled:
        return eager
    log.info("Compiling the train step")
    try:
        return plan.compile_step()
    except jax.errors.JaxRuntimeError as error:
        if not plan.config.compile.fallback_to_eager or is_out_of_memory(error):
            raise
        log.warning("Compiling failed, so each operation runs by itself, far more slowly: %s", error)
        return eager

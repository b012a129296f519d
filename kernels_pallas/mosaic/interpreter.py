"""Runs a kernel on the host under Pallas's interpreter, which raises if the kernel has a race.

The interpreter keeps global state and has side effects. Traced into a program directly, it reports false races between
the devices of a mesh, cannot be rematerialised, and is compiled again for every layer. So each kernel is a program of
its own, which the devices take turns to run.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

_turn = threading.Lock()


def settings() -> Any:
    return plgpu.InterpretGPUParams(detect_races=True)


def call(
    kernel: Callable[..., Sequence[Array]], inputs: Sequence[Array], outputs: Sequence[jax.ShapeDtypeStruct]
) -> Sequence[Array]:
    program = jax.jit(kernel)

    def on_host(*inputs: Array) -> list[np.ndarray]:
        with _turn:
            results = [np.asarray(result) for result in program(*map(np.asarray, inputs))]
            if jax.__version_info__ < (0, 12):
                _raise_recorded_race()
        return results

    return jax.pure_callback(on_host, list(outputs), *inputs)


def _raise_recorded_race() -> None:
    """Before jax 0.12 the interpreter only records a race, and only in a private place."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    if gpu_callbacks.get_races().races_found:
        raise RuntimeError("RACE DETECTED in an interpreted kernel")

"""Runs a kernel on the host under Pallas's interpreter, which raises if the kernel has a race.

The interpreter keeps global state and has side effects. Traced into a program directly, it reports false races between
the devices of a mesh, cannot be rematerialised, and is compiled again for every layer. So each kernel is a program of
its own, which the devices take turns to run.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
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
    # The time goes into the interpreter's callbacks, so optimising the code between them only slows compilation.
    program = jax.jit(kernel, compiler_options={"xla_backend_optimization_level": 0})

    def on_host(*inputs: Array) -> list[np.ndarray]:
        with _turn, _races_raised():
            return [np.asarray(result) for result in program(*map(np.asarray, inputs))]

    return jax.pure_callback(on_host, list(outputs), *inputs, vmap_method="sequential")


@contextlib.contextmanager
def _races_raised() -> Iterator[None]:
    if jax.__version_info__ >= (0, 12):
        yield
        return
    # The older interpreter only records a race, in a private place, and stays broken after a kernel has failed.
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    gpu_callbacks.reset_gpu_interpret_mode_state()
    yield
    if gpu_callbacks.get_races().races_found:
        raise RuntimeError("RACE DETECTED in an interpreted kernel")

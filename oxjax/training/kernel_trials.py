"""The trial of one implementation on one case: checked against the reference, timed, and remembered."""

import contextlib
import dataclasses
import functools
import gc
import hashlib
import json
import logging
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jax

import kernels_pallas
from kernels_pallas.cases import TOLERANCE, Case
from oxjax import files, nvidia, runtime
from oxjax.config.values import build
from oxjax.errors import UserError, first_line
from oxjax.training.child import CannotStart, Child, Failure

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """The verdict "failed" is a crash, an error or a time-out, for which a full or busy machine may be to blame."""

    verdict: Literal["passed", "wrong", "refused", "failed", "untried"]
    reason: str = ""
    error: float | None = None  # The largest among the outputs and the gradients, relative to the reference.
    seconds: float | None = None  # Of the forward and the backward pass.


def measure(spelled: str, implementation: str) -> Trial:
    """Runs in the child."""
    case = _case(spelled)
    gc.collect()  # The arrays of the case before.
    inputs = case.inputs  # Running out of memory here is no refusal, though JAX may call it a ValueError.
    try:
        case.program.trace(implementation, *inputs)  # type: ignore[attr-defined]
    except (ValueError, NotImplementedError) as refusal:
        return Trial("refused", first_line(refusal))
    name, error = max(case.errors(implementation).items(), key=lambda item: item[1])
    if not math.isfinite(error):
        return Trial("wrong", f"{name} is not finite")
    if error > TOLERANCE[case.dtype]:
        return Trial("wrong", f"{name} is off by {error:.2g}, beyond {TOLERANCE[case.dtype]:.2g}", error)
    # XLA and cuDNN may add with atomics, in any order.
    if implementation == "pallas" and not case.repeats(implementation):
        return Trial("wrong", "two runs on the same inputs differ", error)
    return Trial("passed", "", error, case.seconds(implementation))


@functools.lru_cache(maxsize=1)
def _case(spelled: str) -> Case:
    """The candidates of a case share its inputs and the reference's results."""
    return Case(**json.loads(spelled))


def _claim(platform: str) -> None:
    """Raises if the child cannot have such a device, where JAX itself would settle for the CPU."""
    runtime.start()
    jax.device_put(0, jax.devices(platform)[0]).block_until_ready()


class Trials:
    """On one device. Each verdict is a file in the cache, named for everything that it depends on."""

    def __init__(self, device: jax.Device) -> None:
        environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # The run itself may already hold most of the memory.
        if device.platform == "gpu":
            visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), device.local_hardware_id
            environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
        elif device.platform == "cpu":
            environment["JAX_PLATFORMS"] = "cpu"
        self._child = Child(environment, functools.partial(_claim, device.platform))
        sources = sorted(Path(kernels_pallas.__file__).parent.rglob("*.py"))
        self._machine = {
            "device": device.device_kind,
            "versions": nvidia.versions(),
            "xla_flags": os.environ.get("XLA_FLAGS", ""),
            "source": hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest(),
        }

    def remembered(self, case: Case, implementation: str, forget_failure_after: float) -> Trial | None:
        path = self._path(case, implementation)
        with contextlib.suppress(OSError, UserError):  # It is missing, damaged or of a later format.
            trial = build(Trial, files.read_json(path, FORMAT_VERSION))
            expired = trial.verdict == "failed" and abs(time.time() - path.stat().st_mtime) >= forget_failure_after
            if not expired and (trial.verdict == "passed") == (trial.seconds is not None):
                return trial
        return None

    def run(self, case: Case, implementation: str, seconds: float) -> Trial:
        log.info("Trying %s for %s", implementation, in_words(case))
        try:
            trial = self._child.call(measure, json.dumps(dataclasses.asdict(case)), implementation, seconds=seconds)
        except CannotStart as failure:
            cause = "the GPU is in exclusive-process mode" if nvidia.gpu_is_exclusive() else failure
            return Trial("untried", f"a second process cannot use the device: {cause}")
        except Failure as failure:
            trial = Trial("failed", str(failure))
        if trial.verdict == "wrong":  # It may have written over what the next candidate is judged by.
            self.close()
        files.write_json(self._path(case, implementation), FORMAT_VERSION, dataclasses.asdict(trial))
        return trial

    def close(self) -> None:
        self._child.close()

    def _path(self, case: Case, implementation: str) -> Path:
        key = json.dumps([self._machine, dataclasses.asdict(case)], sort_keys=True).encode()
        name = f"{case.operation}-{hashlib.sha256(key).hexdigest()[:32]}-{implementation}.json"
        return files.cache_dir("kernels") / name


def in_words(case: Case) -> str:
    return " ".join([case.operation, *(f"{axis}={size}" for axis, size in case.sizes.items())])

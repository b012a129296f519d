"""Autotuning: the choice of an implementation for each operation that a model calls.

Tracing the model records each call as a case: an operation at one device's sizes. Each candidate is run on each case
in a child process, checked against the reference and timed. That measurement is cached on disk.
"""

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
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax

from kernels_pallas import dispatch
from kernels_pallas.cases import TOLERANCE, Case
from kernels_pallas.dispatch import Implementation
from oxjax import files
from oxjax.config.fields import build
from oxjax.config.schema import Kernels
from oxjax.errors import UserError, first_line
from oxjax.runtime import devices, distributed
from oxjax.runtime.child import CannotStart, Child, Failure

Trace = Callable[[Mapping[str, Implementation]], None]  # Traces a model with the given kernels, by operation.
Purpose = Literal["train", "resume", "doctor", "info"]  # `info` measures nothing, and goes by the cached results.
Choice = tuple[dict[str, Implementation], str]  # The implementation of each operation, and what was rejected.

FORMAT_VERSION = 1
RETRY_FAILURE_SECONDS = {"train": 24 * 3600, "resume": math.inf, "doctor": 0, "info": math.inf}
TRIAL_SECONDS = 180
SPARE_SECONDS = 30  # For the chunked form once a kernel has passed: it is slow to compile, and seldom the faster.
CLEAR_WIN = 1.25  # Timing misses what XLA fuses around the chunked form, so a smaller lead over Pallas is noise.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """The status "failed" is a crash, an error or a time-out, for which a full or busy machine may be to blame."""

    verdict: Literal["passed", "wrong", "refused", "failed", "untried"]
    reason: str = ""
    error: float | None = None  # The largest among the outputs and the gradients, relative to the reference.
    seconds: float | None = None  # Of the forward and the backward pass.


@dataclass(frozen=True)
class Result:
    case: Case
    trials: dict[Implementation, Trial]


def choose(kernels: Kernels, trace: Trace, device: jax.Device, purpose: Purpose) -> Choice:
    if kernels != "auto":
        return by_name(kernels, trace, device), ""
    if candidates("attention", device) == ["chunked"]:  # There is nothing to choose from.
        return {}, pallas_obstacle(device)
    return fastest(run_trials(trace, device, purpose))


def by_name(name: Implementation, trace: Trace, device: jax.Device) -> dict[str, Implementation]:
    """Chooses one implementation for all operations, or raises if a kernel refuses the model's shapes."""
    if name == "chunked":
        return {}
    if name == "pallas" and (obstacle := pallas_obstacle(device)):
        raise UserError(f"kernels=pallas cannot run: {obstacle}")
    chosen: dict[str, Implementation] = dict.fromkeys(dispatch.FAMILIES, name)
    try:
        trace(chosen)
    except ValueError:
        for operation in chosen:  # Tracing them one by one finds the operation to name.
            try:
                trace({operation: name})
            except ValueError as refusal:
                raise UserError(f"kernels={name} cannot run {operation}: {first_line(refusal)}") from None
        raise
    return chosen


def pallas_obstacle(device: jax.Device) -> str:
    """Returns the reason why the Pallas kernels cannot run on `device`, or an empty string."""
    if not _ampere_or_later(device):
        return f"the Pallas kernels need an NVIDIA GPU from Ampere on, and the device is {device.device_kind}"
    try:
        dispatch.require_mosaic()
    except ValueError as refusal:
        return str(refusal)
    return ""


def candidates(operation: str, device: jax.Device) -> list[Implementation]:
    """Returns the implementations to try, in order."""
    names: list[Implementation] = ["pallas", "cudnn", "chunked"] if _ampere_or_later(device) else ["chunked"]
    return [name for name in names if dispatch.supports(name, operation)]


def _ampere_or_later(device: jax.Device) -> bool:
    return (devices.compute_capability(device) or 0) >= 8


def cases_of(trace: Trace) -> dict[str, list[Case]]:
    """Records the distinct calls that the model would make with the Pallas kernels, by their family of operations."""
    found: dict[str, dict[str, Case]] = {}

    def record(operation: str, args: tuple[Any, ...], settings: dict[str, Any]) -> None:
        if settings.get("implementation") == "pallas":
            case = Case.of_call(operation, args, settings)
            found.setdefault(dispatch.family(operation), {})[repr(case)] = case

    with dispatch.recording(record):
        trace(dict.fromkeys(dispatch.FAMILIES, "pallas"))
    return {
        family: _extremes(list(cases.values())) if family.startswith("residual_") else list(cases.values())
        for family, cases in found.items()
    }


def _extremes(cases: list[Case]) -> list[Case]:
    """Of the cases that differ only in how many sources they read, keeps the two smallest and the largest."""
    alike: dict[str, list[Case]] = {}
    for case in sorted(cases, key=lambda case: case.sizes["S"]):
        alike.setdefault(repr(dataclasses.replace(case, sizes=case.sizes | {"S": 0})), []).append(case)
    return [case for some in alike.values() for case in some if case in (*some[:2], some[-1])]


def run_trials(trace: Trace, device: jax.Device, purpose: Purpose) -> list[Result]:
    """Rank 0 measures the candidates, and every process gets its results."""

    def as_json() -> list[dict[str, Any]]:
        with contextlib.closing(Trials(device)) as trials:
            results = [_try_family(trials, cases, device, purpose) for cases in cases_of(trace).values()]
        return [dataclasses.asdict(result) for family in results for result in family]

    return [
        Result(Case(**result["case"]), {name: Trial(**trial) for name, trial in result["trials"].items()})
        for result in distributed.from_first(as_json)
    ]


def _try_family(trials: "Trials", cases: list[Case], device: jax.Device, purpose: Purpose) -> list[Result]:
    """Tries the candidates on one family's cases. Only `doctor` tries anything more once Pallas has passed them all."""
    results = [Result(case, {}) for case in cases]
    passed: list[Implementation] = []
    for name in candidates(cases[0].operation, device):
        cached = [trials.cached(case, name, RETRY_FAILURE_SECONDS[purpose]) for case in cases]
        if "pallas" in passed and purpose != "doctor" and not all(cached):
            continue
        seconds = SPARE_SECONDS if name == "chunked" and passed and purpose != "doctor" else TRIAL_SECONDS
        for result, trial in zip(results, cached, strict=True):
            if trial is None and purpose == "info":
                trial = Trial("untried", "`oxjax doctor` or the first run will try it")
            result.trials[name] = trial or trials.run(result.case, name, seconds)
            if result.trials[name].verdict != "passed" and purpose != "doctor":
                break
        else:
            passed.append(name)
    return results


def fastest(results: list[Result]) -> Choice:
    """Chooses for each family the fastest implementation that has passed all its cases, or else the chunked form."""
    by_family: dict[str, dict[Implementation, list[Trial]]] = {}
    for result in results:
        for name, trial in result.trials.items():
            by_family.setdefault(dispatch.family(result.case.operation), {}).setdefault(name, []).append(trial)

    chosen: dict[str, Implementation] = {}
    rejected: dict[str, list[str]] = {}
    for family, by_candidate in by_family.items():
        seconds = {}
        for name, trials in by_candidate.items():
            if bad := [trial for trial in trials if trial.verdict != "passed"]:
                rejected.setdefault(f"{bad[0].verdict}: {bad[0].reason}", []).append(f"{name} for {family}")
            else:
                seconds[name] = sum(trial.seconds or 0 for trial in trials) / (CLEAR_WIN if name == "pallas" else 1)
        wrong = [trial for trial in by_candidate.get("chunked", ()) if trial.verdict == "wrong"]
        if wrong and not seconds:
            raise UserError(
                f"no implementation of {family} passes on this device, and even in the chunked form {wrong[0].reason}: "
                "try another --dtype, or give --config.kernels=chunked to train without the check"
            )
        chosen[family] = min(seconds, key=seconds.__getitem__, default="chunked")
    return chosen, "; ".join(f"{', '.join(names)} {why}" for why, names in rejected.items())


class Trials:
    """Measures candidates on one device. Each result is cached in a file, named by a hash of all it depends on."""

    def __init__(self, device: jax.Device) -> None:
        environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # The run itself may already hold most of the memory.
        if device.platform == "gpu":
            visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), device.local_hardware_id
            environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
        elif device.platform == "cpu":
            environment["JAX_PLATFORMS"] = "cpu"
        self._child = Child(environment, functools.partial(_claim, device.platform))
        sources = sorted(Path(dispatch.__file__).parent.rglob("*.py"))
        self._machine = {
            "device": device.device_kind,
            "versions": devices.versions(),
            "xla_flags": os.environ.get("XLA_FLAGS", ""),
            "source": hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest(),
        }

    def cached(self, case: Case, implementation: str, retry_failure_seconds: float) -> Trial | None:
        path = self._path(case, implementation)
        with contextlib.suppress(OSError, UserError):  # It is missing, damaged or of a later format.
            trial = build(Trial, files.read_json(path, FORMAT_VERSION))
            expired = trial.verdict == "failed" and abs(time.time() - path.stat().st_mtime) >= retry_failure_seconds
            if not expired and (trial.verdict == "passed") == (trial.seconds is not None):
                return trial
        return None

    def run(self, case: Case, implementation: str, seconds: float) -> Trial:
        log.info("Trying %s for %s", implementation, case)
        try:
            trial = self._child.call(measure, json.dumps(dataclasses.asdict(case)), implementation, seconds=seconds)
        except CannotStart as failure:
            cause = "the GPU is in exclusive-process mode" if devices.nvml().exclusive else failure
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


def measure(case_json: str, implementation: str) -> Trial:
    """Checks and times one implementation on one case. It is called in the child process."""
    case = _case(case_json)
    gc.collect()  # This frees the arrays of the case before.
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
def _case(case_json: str) -> Case:
    """Keeps the last case, so that its candidates share its inputs and the reference's results."""
    return Case(**json.loads(case_json))


def _claim(platform: str) -> None:
    """Raises if the child cannot have such a device, where JAX itself would settle for the CPU."""
    devices.start()
    jax.device_put(0, jax.devices(platform)[0]).block_until_ready()

"""Which implementation each kind of layer gets. With `kernels=auto`, Pallas wherever it passes its trials.

The trial of one implementation on one case: checked against the reference, timed, and remembered.

What a model asks of each operation on one device: the sizes and options at which its kernels are tried.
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
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

import kernels_pallas
from kernels_pallas import dispatch
from kernels_pallas.cases import TOLERANCE, Case
from kernels_pallas.dispatch import Implementation, require_mosaic
from oxjax import files
from oxjax.config.fields import build
from oxjax.config.schema import Kernels, LossConfig
from oxjax.errors import UserError, first_line
from oxjax.model.decoder import Model
from oxjax.model.loss import cross_entropy
from oxjax.runtime import devices, distributed
from oxjax.runtime.child import CannotStart, Child, Failure

# The kinds of `Model.operations` that are no mixer, by the operation that they call.
SHARED = {"short_conv": "conv", "gated_norm": "gated_norm", "residual_mix": "mix", "residual_norm": "norm"}
SHARED |= {"grouped_matmul": "moe", "cross_entropy": "loss"}


def tracer(model: Model, kind: str, choice: Implementation, mesh: Mesh, shape: tuple[int, int]) -> Callable[[], None]:
    """A call that traces the layers of that kind on `shape` rows and positions. A kernel may raise ValueError in it."""
    cfg = model.cfg
    if kind not in ("conv", "norm", "mix"):  # These differ from layer to layer.
        block = {"moe": f"{cfg.blocks[0][0]}+moe", "gated_norm": "gdn2", "loss": cfg.blocks[0][0]}.get(kind, kind)
        cfg = dataclasses.replace(cfg, num_layers=1, pattern=(block,))
    layer = Model(cfg, model.dtype, ((kind, choice),))
    params = {name: jax.ShapeDtypeStruct(w.shape, jnp.float32) for name, w in layer.weights.items()}
    tokens, ids = (jax.ShapeDtypeStruct(shape + bag, jnp.int32) for bag in ((1,), ()))

    def run(params: Any, tokens: jax.Array, ids: jax.Array) -> Any:
        if kind != "loss":
            return layer(params, tokens, ids)
        # The loss's kernel takes each position by itself, so the default chunk stands for any other.
        hidden, weights = jnp.zeros((*shape, cfg.hidden_size), model.dtype), jnp.ones(tokens.shape)
        return jax.vjp(lambda x: cross_entropy(x, layer.head(params), tokens, weights, LossConfig(), choice), hidden)[0]

    def trace() -> None:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            jax.eval_shape(lambda *args: run(*args), params, tokens, ids)  # A new function, so not from JAX's cache.

    return trace


def cases_of(model: Model, kind: str, mesh: Mesh, shape: tuple[int, int]) -> list[Case]:
    """Records the calls of the layers of that kind, so that no mixer's arithmetic is repeated here."""
    cases = {}

    def record(operation: str, args: tuple[Any, ...], settings: dict[str, Any]) -> None:
        if SHARED.get(operation, kind) == kind and settings.get("implementation") == "pallas":
            case = Case.of_call(operation, args, settings)
            cases[repr(case)] = case

    trace = tracer(model, kind, "pallas", mesh, shape)  # Declaring the weights traces too, so it comes first.
    with dispatch.recording(record):
        trace()
    return _extremes(list(cases.values())) if kind in ("norm", "mix") else list(cases.values())


def _extremes(cases: list[Case]) -> list[Case]:
    """Of the kernels that differ only in how many sources they read, keeps the two smallest and the largest."""
    alike: dict[str, list[Case]] = {}
    for case in sorted(cases, key=lambda case: case.sizes["S"]):
        alike.setdefault(repr(dataclasses.replace(case, sizes=case.sizes | {"S": 0})), []).append(case)
    return [case for some in alike.values() for case in some if case in (*some[:2], some[-1])]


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
    devices.start()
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
            "versions": devices.versions(),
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
            cause = "the GPU is in exclusive-process mode" if devices.gpu_is_exclusive() else failure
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


Purpose = Literal["train", "resume", "doctor", "info"]  # `info` tries nothing, and goes by what is remembered.
Choice = tuple[dict[str, Implementation], str]  # By kind of layer, and what was rejected.

FORGET_FAILURE_AFTER = {"train": 24 * 3600, "resume": math.inf, "doctor": 0, "info": math.inf}
TRIAL_SECONDS = 180
SPARE_SECONDS = 30  # For the chunked form once a kernel has passed: it is slow to compile, and seldom the faster.
CLEAR_WIN = 1.25  # A trial cannot see what XLA fuses around the chunked form, so a smaller lead over Pallas is noise.


@dataclass(frozen=True)
class Row:
    kind: str
    case: Case
    trials: dict[Implementation, Trial]


def choose(kernels: Kernels, model: Model, mesh: Mesh, shape: tuple[int, int], purpose: Purpose) -> Choice:
    if kernels != "auto":
        return by_name(kernels, model, mesh, shape), ""
    device = mesh.devices.flat[0]
    if candidates("attention", device) == ["chunked"]:  # There is nothing to choose from.
        return {}, pallas_obstacle(device)
    return fastest(trial_table(model, mesh, shape, purpose))


def by_name(name: Implementation, model: Model, mesh: Mesh, shape: tuple[int, int]) -> dict[str, Implementation]:
    if name == "chunked":
        return {}
    if name == "pallas" and (obstacle := pallas_obstacle(mesh.devices.flat[0])):
        raise UserError(f"kernels=pallas cannot run: {obstacle}")
    for kind in model.operations:
        try:
            tracer(model, kind, name, mesh, shape)()
        except ValueError as refusal:
            raise UserError(f"kernels={name} cannot run {kind}: {first_line(refusal)}") from None
    return dict.fromkeys(model.operations, name)


def pallas_obstacle(device: jax.Device) -> str:
    if not _ampere_or_later(device):
        return f"the Pallas kernels need an NVIDIA GPU from Ampere on, and the device is {device.device_kind}"
    try:
        require_mosaic()
    except ValueError as refusal:
        return str(refusal)
    return ""


def candidates(operation: str, device: jax.Device) -> list[Implementation]:
    """In the order of their trials."""
    if not _ampere_or_later(device):
        return ["chunked"]
    return ["pallas", "cudnn", "chunked"] if operation in ("attention", "qkv_attention") else ["pallas", "chunked"]


def _ampere_or_later(device: jax.Device) -> bool:
    return (devices.compute_capability(device) or 0) >= 8


def trial_table(model: Model, mesh: Mesh, shape: tuple[int, int], purpose: Purpose) -> list[Row]:
    """Process 0 holds the trials, and every process gets its table."""
    device = mesh.devices.flat[0]

    def hold_trials() -> list[dict[str, Any]]:
        with contextlib.closing(Trials(device)) as trials:
            by_kind = (
                [Row(kind, case, {}) for case in cases_of(model, kind, mesh, shape)] for kind in model.operations
            )
            return [dataclasses.asdict(row) for rows in by_kind for row in _try_all(trials, rows, device, purpose)]

    return [
        Row(row["kind"], Case(**row["case"]), {name: Trial(**trial) for name, trial in row["trials"].items()})
        for row in distributed.from_first(hold_trials)
    ]


def _try_all(trials: Trials, rows: list[Row], device: jax.Device, purpose: Purpose) -> list[Row]:
    """Fills in the rows of one kind of layer. Only `doctor` tries anything more once Pallas has passed them all."""
    passed: list[Implementation] = []
    for name in candidates(rows[0].case.operation, device):
        known = [trials.remembered(row.case, name, FORGET_FAILURE_AFTER[purpose]) for row in rows]
        if "pallas" in passed and purpose != "doctor" and not all(known):
            continue
        seconds = SPARE_SECONDS if name == "chunked" and passed and purpose != "doctor" else TRIAL_SECONDS
        for row, trial in zip(rows, known, strict=True):
            if trial is None and purpose == "info":
                trial = Trial("untried", "`oxjax doctor` or the first run will try it")
            row.trials[name] = trial or trials.run(row.case, name, seconds)
            if row.trials[name].verdict != "passed" and purpose != "doctor":
                break
        else:
            passed.append(name)
    return rows


def fastest(rows: list[Row]) -> Choice:
    """A layer with several cases takes one implementation for them all. If none has passed, it is chunked."""
    chosen: dict[str, Implementation] = {}
    rejected: dict[str, list[str]] = {}
    for kind in dict.fromkeys(row.kind for row in rows):
        tables, seconds = [row.trials for row in rows if row.kind == kind], {}
        for name in tables[0]:
            if bad := [table[name] for table in tables if name in table and table[name].verdict != "passed"]:
                rejected.setdefault(f"{bad[0].verdict}: {bad[0].reason}", []).append(f"{name} for {kind}")
            else:
                seconds[name] = sum(table[name].seconds or 0 for table in tables) / (
                    CLEAR_WIN if name == "pallas" else 1
                )
        wrong = [table["chunked"] for table in tables if "chunked" in table and table["chunked"].verdict == "wrong"]
        if wrong and not seconds:
            raise UserError(
                f"no implementation of {kind} passes on this device, and even in the chunked form {wrong[0].reason}: "
                "try another --dtype, or give --config.kernels=chunked to train without the check"
            )
        chosen[kind] = min(seconds, key=seconds.__getitem__, default="chunked")
    return chosen, "; ".join(f"{', '.join(names)} {why}" for why, names in rejected.items())

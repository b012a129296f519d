"""Which implementation each kind of layer gets. With `kernels=auto`, Pallas wherever it passes its trials."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

import jax
from jax.sharding import Mesh

from kernels_pallas.cases import Case
from kernels_pallas.dispatch import Implementation, require_mosaic
from oxjax import hosts, nvidia
from oxjax.config.schema import Kernels
from oxjax.errors import UserError, first_line
from oxjax.model import Model
from oxjax.training.kernel_cases import cases_of, tracer
from oxjax.training.kernel_trials import Trial, Trials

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
    return (nvidia.compute_capability(device) or 0) >= 8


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
        for row in hosts.from_first(hold_trials)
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

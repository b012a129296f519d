"""`oxjax doctor`: the devices, the versions, the precision, and every candidate kernel's trial at a config's shapes."""

import dataclasses
from typing import Any

import jax

from oxjax import files
from oxjax.config.schema import Config
from oxjax.errors import UserError
from oxjax.reporting import summary
from oxjax.runtime import autotune, devices
from oxjax.training.plan import lay_out


def examine(config: Config, vocab_size: int) -> tuple[dict[str, Any], str]:
    """The facts, and the same in words. "problem" is what would stop a run, if anything."""
    devices.start()
    plan, problem = lay_out(config, vocab_size), None
    rows = autotune.trial_table(plan.model, plan.mesh, plan.shape[1:], "doctor")
    try:
        if config.kernels == "auto":
            chosen, _ = autotune.fastest(rows)
        else:
            chosen = autotune.by_name(config.kernels, plan.model, plan.mesh, plan.shape[1:])
        plan = plan.using(chosen, autotune.pallas_obstacle(plan.device))
    except UserError as error:
        problem = str(error)
    planned = summary.plan_facts(plan)
    facts = {
        "devices": [device.device_kind for device in jax.devices()],
        "unseen_gpu": devices.unseen_gpu(),
        "versions": devices.versions(),
        "dtype": planned["dtype"],
        "kernels": {} if problem else planned["kernels"],
        "trials": [
            {"layer": row.kind, "operation": row.case.operation, "sizes": row.case.sizes, "implementation": name}
            | dataclasses.asdict(trial)
            for row in rows
            for name, trial in row.trials.items()
        ],
        "problem": problem,
    }
    words = summary.in_words(planned)
    lines = {
        "Found": ", ".join(f"{facts['devices'].count(kind)} × {kind}" for kind in dict.fromkeys(facts["devices"])),
        "GPU": facts["unseen_gpu"] and f"This machine has one, but {facts['unseen_gpu']}",
        "Versions": ", ".join(f"{name} {version}" for name, version in facts["versions"].items()),
        "Device": words["Device"],
        "Kernels": not problem and words["Kernels"],
        "Cache": str(files.cache_dir("kernels")),
    }
    heading = summary.table({label: text for label, text in lines.items() if text})
    return facts, "\n\n".join([heading, *map(_row_in_words, rows)])


def _row_in_words(row: autotune.Row) -> str:
    lines = [f"{row.kind}: {autotune.in_words(row.case)}"]
    for name, trial in row.trials.items():
        result = f"{trial.seconds * 1e3:9.3f} ms, error {trial.error:.1e}" if trial.seconds else trial.reason
        lines.append(f"  {name:<9}{trial.verdict:<9}{result}")
    return "\n".join(lines)

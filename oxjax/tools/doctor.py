"""`oxjax doctor`: the devices, the versions, the precision, and autotuning of every kernel at a config's shapes."""

import dataclasses
from typing import Any

import jax

from kernels_pallas import dispatch
from oxjax import files
from oxjax.config.schema import Config
from oxjax.errors import UserError
from oxjax.model import costs
from oxjax.model.decoder import Model
from oxjax.reporting import summary
from oxjax.runtime import autotune, devices
from oxjax.training.plan import lay_out

# What a report calls the layers whose operation is not a mixer's own.
LAYERS = {
    "short_conv": "conv",
    "gated_norm": "gated_norm",
    "residual_mix": "mix",
    "residual_norm": "norm",
    "grouped_matmul": "moe",
    "cross_entropy": "loss",
}


def examine(config: Config, vocab_size: int) -> tuple[dict[str, Any], str]:
    """Returns the facts as JSON and as text. "problem" is what would stop a run, if anything."""
    devices.start()
    plan, problem = lay_out(config, vocab_size), None
    trace = costs.tracer(plan.model, plan.mesh, plan.shape[1:])
    results = autotune.run_trials(trace, plan.device, "doctor")
    try:
        if config.kernels == "auto":
            chosen, _ = autotune.fastest(results)
        else:
            chosen = autotune.by_name(config.kernels, trace, plan.device)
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
            {"layer": _layer(plan.model, result.case.operation), "operation": result.case.operation}
            | {"sizes": result.case.sizes, "implementation": name, **dataclasses.asdict(trial)}
            for result in results
            for name, trial in result.trials.items()
        ],
        "problem": problem,
    }
    words = summary.in_words(planned)
    lines = {
        "Found": ", ".join(f"{facts['devices'].count(kind)} × {kind}" for kind in dict.fromkeys(facts["devices"])),
        "GPU": f"This machine has one, but {facts['unseen_gpu']}" if facts["unseen_gpu"] else None,
        "Versions": ", ".join(f"{name} {version}" for name, version in facts["versions"].items()),
        "Device": words["Device"],
        "Kernels": None if problem else words["Kernels"],
        "Cache": str(files.cache_dir("kernels")),
    }
    heading = summary.table({label: text for label, text in lines.items() if text})
    return facts, "\n\n".join([heading, *map(_describe, results)])


def _layer(model: Model, operation: str) -> str:
    """Names the kinds of layer that call `operation`."""
    family = dispatch.family(operation)
    mixers = dict.fromkeys(mixer for mixer, _ in model.cfg.blocks)
    return LAYERS.get(family) or ", ".join(kind for kind in mixers if family in model.with_one_block(kind).operations)


def _describe(result: autotune.Result) -> str:
    lines = [str(result.case)]
    for name, trial in result.trials.items():
        outcome = f"{trial.seconds * 1e3:9.3f} ms, error {trial.error:.1e}" if trial.seconds else trial.reason
        lines.append(f"  {name:<9}{trial.verdict:<9}{outcome}")
    return "\n".join(lines)

"""What a run says of itself before its first step.

A model and its plan, in numbers and in words: the banner of a run, and `oxjax info`.
"""

import itertools
from typing import Any

from oxjax.data.corpus import Corpus
from oxjax.data.loader import sequences_per_source
from oxjax.model import costs
from oxjax.model.decoder import Model
from oxjax.storage.checkpoint import Progress
from oxjax.training.plan import Plan
from oxjax.training.schedule import UNKNOWN_LENGTH, phases


def model_facts(model: Model, seq_len: int) -> dict[str, Any]:
    return {
        "layers": ["+".join(filter(None, block)) for block in model.cfg.blocks],
        "hidden_size": model.cfg.hidden_size,
        "vocab_size": model.cfg.vocab_size,
        "seq_len": seq_len,
        "parameters": costs.parameters(model),
        "active_parameters": costs.active_parameters(model),
        "training_flops_per_token": costs.training_flops(model, seq_len),
        "weight_bytes": 4 * costs.parameters(model),
    }


def plan_facts(plan: Plan) -> dict[str, Any]:
    model = plan.model
    kernels = {operation: model.implementation(operation) for operation in model.operations}
    return model_facts(model, plan.shape[2]) | {
        "device": plan.device.device_kind,
        "mesh": dict(plan.mesh.shape),
        "dtype": model.dtype,
        "kernels": kernels,
        "kernel_note": plan.kernel_note,
        "tokens_per_step": plan.tokens_per_step,
        "micro_batch_size": plan.micro_batch_size,
        "grad_accum": plan.grad_accum,
        "usable_memory_bytes": plan.memory_limit,
        "estimated_memory_bytes": plan.memory_estimate(),
    }


def in_words(facts: dict[str, Any]) -> dict[str, str]:
    runs = [(name, len(list(same))) for name, same in itertools.groupby(facts["layers"])]
    active = f" ({facts['active_parameters']:,} active)" if facts["active_parameters"] < facts["parameters"] else ""
    lines = {
        "Model": f"{facts['parameters']:,} parameters{active}, width {facts['hidden_size']}, "
        f"vocabulary {facts['vocab_size']:,}",
        "Layers": ", ".join(f"{count} × {name}" if count > 1 else name for name, count in runs),
        "Work": f"{facts['training_flops_per_token'] / 1e6:,.1f} MFLOP to train on a token, "
        f"in rows of {facts['seq_len']:,}",
    }
    if "device" not in facts:
        return lines | {"Memory": f"{size_in_words(facts['weight_bytes'])} of float32 weights"}
    mesh = "".join(f", {axis} × {n}" for axis, n in facts["mesh"].items() if n > 1)
    note = f" ({facts['kernel_note']})" if facts["kernel_note"] else ""
    operations: dict[str, list[str]] = {}
    for operation, choice in facts["kernels"].items():
        operations.setdefault(choice, []).append(operation)
    kernels = [
        f"{choice} for {', '.join(some)}" if len(operations) > 1 else choice for choice, some in operations.items()
    ]
    usable = f", of the {size_in_words(limit)} that JAX may use" if (limit := facts["usable_memory_bytes"]) else ""
    return lines | {
        "Device": f"{facts['device']}{mesh}, {facts['dtype']}",
        "Kernels": "; ".join(kernels) + note,
        "Step": f"{facts['tokens_per_step']:,} tokens: a micro-batch of {facts['micro_batch_size']:,} × "
        f"{facts['seq_len']:,} on each device, and gradient accumulation over {facts['grad_accum']:,}",
        "Memory": f"about {size_in_words(facts['estimated_memory_bytes'])} of arrays on each device{usable}",
    }


def size_in_words(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def table(lines: dict[str, str]) -> str:
    return "\n".join(f"{label:<9}{text}".replace("\n", "\n" + " " * 9) for label, text in lines.items())


def banner(plan: Plan, corpus: Corpus, progress: Progress, where: str) -> str:
    rows, step, bags = progress.rows, progress.step, ""
    for phase in phases(plan.config.tst, progress):
        rows += (phase.until - step) * plan.rows_per_step * phase.bag_size
        bags += f"; bags of {phase.bag_size} up to step {phase.until:,}" if phase.bag_size > 1 else ""
        step = phase.until
    rows *= (workers := plan.config.diloco.workers)
    data, minutes = plan.config.data, plan.config.train.max_minutes
    sources = [
        f"{source.name}: {part.num_tokens:,} tokens" + ("" if minutes else f", {count / len(part):,.2f} epochs")
        for source, part, count in zip(
            corpus.sources, corpus.train.parts, sequences_per_source(rows, data.weights), strict=True
        )
    ]
    ends = "documents that share a row are kept apart" if data.doc_masking else "a row is read as one document"
    ends = ends if corpus.tokenizer else "no tokenizer, so no document ends, samples or bits per byte"
    held_out = f"of {corpus.validation.name}" if corpus.validation else "held out"
    length = f"steps of {plan.tokens_per_step:,} positions" + f" on each of {workers} workers" * (workers > 1)
    if minutes:
        limit = plan.total_steps(len(corpus.train), progress)
        length = f"as many {length} as fit in {minutes:g} minutes" + f", up to {limit:,}" * (limit < UNKNOWN_LENGTH)
    else:
        length = f"{progress.total_steps:,} {length}: {rows * plan.shape[2]:,} tokens"
        length += f", {rows / len(corpus.train):,.2f} epochs{bags}"
    lines = in_words(plan_facts(plan)) | {
        "Data": "\n".join([*sources, f"{corpus.held_out.num_tokens:,} tokens {held_out} for validation; {ends}"]),
        "Length": length,
        "Run": where,
    }
    return table(lines)

"""Compiles real train steps for absent GPUs, and fails unless each holds its kernels, fits and gathers no activation.

    python -m tests.training.compile_steps [--layers 4] [TARGET ...]

At full depth each target takes many minutes. It needs the extra `aot`.
"""

import argparse
import contextlib
import json
import sys

import oxjax
from kernels_pallas import aot
from oxjax.sharding import ways
from oxjax.training import absent_gpus, summary

HYBRID_7B = {
    "model.hidden_size": 3840,
    "model.num_layers": 32,
    "model.mlp.width": 12032,
    "model.gdn2.heads": 30,
    "model.gdn2.head_dim": 128,
    "model.gqa.heads": 30,
    "model.gqa.kv_heads": 6,
    "model.gqa.head_dim": 128,
    "train.seq_len": 4096,
    "train.batch_size": 128,
    "train.remat": True,
    "mesh.fsdp": 64,
}
# The preset, its overrides, the GPU and how many. No weight has a side as long as a row, or as all the rows.
TARGETS = {
    "oleander_1": ("oleander_150m", {"train.batch_size": 32}, "h100", 1),
    "oleander_8": ("oleander_150m", {"train.batch_size": 32 * 8}, "h100", 8),
    "oleander_64": ("oleander_150m", {"train.batch_size": 32 * 64}, "h100", 64),
    "hybrid_7b_64": ("oleander_150m", HYBRID_7B, "h100", 64),
    "nano_8": ("nano", {"train.batch_size": 40, "train.seq_len": 512, "mesh.fsdp": 2}, "h100", 8),
    "nano_t4": ("nano", {}, "t4", 1),
}


def examine(target, layers=None):
    preset, overrides, gpu, count = TARGETS[target]
    config = oxjax.load_config(preset, overrides | ({"model.num_layers": layers} if layers else {}))
    with contextlib.closing(absent_gpus.compiler()) as child:
        plan = absent_gpus.stand_in_plan(config, config.tokenizer.vocab_size, gpu, count)
        plan = absent_gpus.with_kernels(plan, gpu, child)
        step = absent_gpus.compile_step(plan, gpu, child)  # Which serves both phases of token superposition.
    _, rows, length = plan.shape
    positions = {length, rows * length, rows // ways("batch", plan.mesh) * length}
    gathered = [shape for c in step.collectives if c.name == "all-gather" for shape in c.shapes]
    tokens = sorted((rows, length, config.tst.bag_size))  # An embedding that FSDP has split looks up every row's ids.
    facts = summary.plan_facts(plan)
    return {name: facts[name] for name in ("parameters", "dtype", "kernels", "kernel_note")} | {
        "kernel_names": sorted(step.kernel_names),
        "memory_bytes": step.memory_bytes,
        "estimated_memory_bytes": facts["estimated_memory_bytes"],
        "gathered_activations": [shape for shape in gathered if positions & set(shape) and sorted(shape) != tokens],
    }


def faults(target, found):
    gpu = TARGETS[target][2]
    dtype, implementation = ("float16", "chunked") if gpu == "t4" else ("bfloat16", "pallas")
    kernels = dict(found["kernels"])
    if target == "hybrid_7b_64" and "The Pallas norm has no room" in found["kernel_note"]:  # Beyond 5 sources so wide.
        del kernels["residual_norm"]
    inside = {name.partition("_")[0] for name in found["kernel_names"]}
    wanted = {operation.partition("_")[0] for operation in kernels} if implementation == "pallas" else set()
    holds = {
        f"is not in {dtype}": found["dtype"] == dtype,
        f"is not all {implementation}": set(kernels.values()) == {implementation},
        "lacks a kernel, or has one too many": inside == wanted,
        "does not fit": found["memory_bytes"] < min(80e9, aot.GPUS[gpu].memory_bytes),
        "gathers activations": not found["gathered_activations"],
    }
    return [f"{target} {fault}" for fault, fine in holds.items() if not fine]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--layers", type=int, help="in place of each model's depth")
    args, all_faults = parser.parse_args(), []
    for name in args.targets or TARGETS:
        result = examine(name, args.layers)
        print(name, json.dumps(result), flush=True)
        all_faults += faults(name, result)
    sys.exit("\n".join(all_faults) or 0)

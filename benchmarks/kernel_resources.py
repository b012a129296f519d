"""What each Pallas kernel uses and does, compiled for a GPU that need not be attached. It needs the extra `aot`.

JAX_PLATFORMS=cpu python -m benchmarks.kernel_resources [--gpu l4] [--json]
"""

import argparse
import dataclasses
import json
import math
import re
from types import SimpleNamespace

import jax

from benchmarks.shapes import CASES
from kernels_pallas import aot
from kernels_pallas.cases import Case

# Mamba-3 runs SSD's kernels, and the number of experts changes only a grid.
REPEATS = ("mamba3", "grouped_matmul, 32")


def flops(kernel: str, case: Case) -> float:
    """As executed, padding included, for rows of one document. Outside the tensor cores the counts are approximate."""
    s = SimpleNamespace(**case.sizes | {a: -(-n // 64) * 64 for a, n in case.sizes.items() if a in "KVP"})
    if case.operation == "grouped_matmul":
        return 2 * s.M * s.I * s.O
    if case.operation == "cross_entropy":
        return 7 * s.B * s.V
    if case.operation in ("qkv_attention", "gated_delta_rule"):
        s.V = s.K
    if case.operation == "qkv_attention":
        s.H *= s.S - (1 if case.options["separate_values"] else 2)
    if case.operation.endswith("attention"):
        reach = math.ceil((case.options.get("window", s.T) - 1) / 64) + 1
        keys = 64 * sum(min(i + 1, reach) for i in range(s.T // 64)) / (s.T // 64)
        for_a_pair = {"forward": s.K + s.V, "backward_queries": 2 * s.K + s.V, "backward_keys": 2 * s.K + 2 * s.V}
        return 2 * s.B * s.T * s.H * keys * for_a_pair[kernel.removeprefix("attention_")]
    sources = case.sizes.get("S", 0) + bool(case.options.get("mixture"))
    attended = sources if sources > 1 else 0
    for_a_token = {
        "ssd_forward": lambda: 2 * s.H * s.P * (3 * s.N + 64),
        "ssd_backward": lambda: 2 * s.H * s.P * (7 * s.N + 128),
        "delta_rule_chunks_forward": lambda: 2 * s.H * 64 * (21 * s.K + 640),
        "delta_rule_chunks_backward": lambda: 2 * s.H * s.K * (5 * s.V + 42 * 64),
        "delta_rule_states": lambda: 2 * s.H * s.V * (3 * s.K + 128),
        "selective_scan_forward": lambda: 7 * s.E * s.N,
        "selective_scan_backward": lambda: 22 * s.E * s.N,
        "short_conv_forward": lambda: s.H * s.K * (2 * s.W + 9),
        "short_conv_backward": lambda: s.H * s.K * (6 * s.W + 20),
        "gated_norm_forward": lambda: 10 * s.H * s.K,
        "gated_norm_backward": lambda: 22 * s.H * s.K,
        "residual_norm_forward": lambda: s.D * (6 * attended + 4),
        "residual_norm_backward": lambda: s.D * (16 * attended + 14),
        "residual_mix_forward": lambda: s.D * s.S * (4 * s.Q + 2),
        "residual_mix_backward": lambda: s.D * s.S * (8 * s.Q + 4),
    }
    return s.B * s.T * next(count() for name, count in for_a_token.items() if kernel.startswith(name))


def measure(name: str, case: Case, gpu: str) -> list[dict]:
    args, tree = jax.tree.flatten(jax.eval_shape(case.arguments, jax.random.key(0)))
    try:
        found = aot.resources(lambda *x: case.both_passes("pallas", *tree.unflatten(x)), *args, gpu=gpu)
    except ValueError as refusal:
        return [{"case": name, "refused": str(refusal)}]
    return [
        {"case": name, "kernel": k, **dataclasses.asdict(used), "flops": flops(k, case)} for k, used in found.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="h100", choices=sorted(aot.GPUS))
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16"))
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the cases whose names hold one")
    parser.add_argument("--json", action="store_true", help="print a JSON list in place of the table")
    args = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program comes without a report.
    rows = [
        row
        for name, case in CASES.items()
        if not name.startswith(REPEATS) and any(word in name for word in args.only)
        for row in measure(name, dataclasses.replace(case, dtype=args.dtype), args.gpu)
    ]
    if args.json:
        print(json.dumps(rows))
        return
    print("| Case | Kernel | Registers | Spilled bytes | Shared KiB | GFLOP | MB moved |", "|---" * 7 + "|", sep="\n")
    for row in (SimpleNamespace(**row) for row in rows):
        if hasattr(row, "refused"):
            print(f"| {row.case} | {row.refused} |")
            continue
        kernel = re.sub(r"^\w*?_(?=(chunks_|states_)?(for|back)ward)", "", row.kernel)
        used = f"{row.registers} | {row.spill_bytes} | {row.shared_bytes >> 10}"
        print(f"| {row.case} | {kernel} | {used} | {row.flops / 1e9:.1f} | {row.moved_bytes / 1e6:.0f} |")


if __name__ == "__main__":
    main()

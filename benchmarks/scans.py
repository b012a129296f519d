"""Time and memory of each recurrent mixer's scan, forward and backward, in float32.

python -m benchmarks.scans [--json] [scan ...]

The chunked form runs at every length. At one length it alternates with the token-by-token reference, whose memory
rules out the longest. Times are medians; memory is the scratch space of the compiled program.
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from kernels_pallas.delta_rule import delta_rule
from kernels_pallas.dispatch import Implementation
from kernels_pallas.mamba3 import mamba3
from kernels_pallas.selective_scan import selective_scan
from kernels_pallas.ssd import ssd
from oxjax.runtime import devices

LENGTHS, COMPARED_AT, REPEATS = (1024, 2048, 4096, 8192, 16384), 2048, 5
HEADS, SIZE = 4, 64  # SIZE is that of a head and of its state. Mamba-1 has HEADS × SIZE channels and a state of 16.

Draw = Callable[..., np.ndarray]  # Uniform in [0, 1), with the given shape for each token.


def mamba1_inputs(draw: Draw) -> tuple[np.ndarray, ...]:
    a = -np.tile(np.arange(1, 17, dtype=np.float32), (HEADS * SIZE, 1))
    return draw(HEADS * SIZE) - 0.5, draw(HEADS * SIZE) / 10, a, draw(16) - 0.5, draw(16) - 0.5


def mamba2_inputs(draw: Draw) -> tuple[np.ndarray, ...]:
    return draw(HEADS, SIZE) - 0.5, -draw(HEADS) / 10, draw(1, SIZE) - 0.5, draw(1, SIZE) - 0.5


def mamba3_inputs(rank: int, draw: Draw) -> tuple[np.ndarray, ...]:
    x, b, c = (draw(HEADS, rank, SIZE) - 0.5 for _ in range(3))
    return x, -draw(HEADS) / 10, draw(HEADS) / 10, draw(HEADS) / 10, b, c


def gdn2_inputs(draw: Draw) -> tuple[np.ndarray, ...]:
    q, k, v, g, b, w = (draw(HEADS, SIZE) for _ in range(6))
    return q - 0.5, (k - 0.5) / np.linalg.norm(k - 0.5, axis=-1, keepdims=True), v - 0.5, -g / 10, b, w


SCANS = {
    "mamba1": (selective_scan, mamba1_inputs),
    "mamba2": (ssd, mamba2_inputs),
    "mamba3": (mamba3, functools.partial(mamba3_inputs, 1)),
    "mamba3-mimo": (mamba3, functools.partial(mamba3_inputs, 4)),
    "gdn2": (delta_rule, gdn2_inputs),
}


def measure(name: str, length: int) -> list[dict[str, Any]]:
    (scan, draw_inputs), rng = SCANS[name], np.random.default_rng(0)
    ids = 1 + np.arange(length, dtype=np.int32)[None] // 700  # Documents that end inside chunks.
    args = jax.device_put((ids, *draw_inputs(lambda *shape: rng.random((1, length, *shape), np.float32))))

    def both_passes(implementation: Implementation, ids: Array, *inputs: Array) -> Any:
        y, backward = jax.vjp(lambda *inputs: scan(*inputs, ids, implementation=implementation)[0], *inputs)
        return y, backward(y)

    forms = ("chunked", "reference") if length == COMPARED_AT else ("chunked",)
    programs = {form: jax.jit(both_passes, static_argnums=0).lower(form, *args).compile() for form in forms}
    seconds: dict[str, list[float]] = {form: [] for form in forms}
    for _ in range(1 + REPEATS):
        for form, program in programs.items():
            start = time.perf_counter()
            jax.block_until_ready(program(*args))
            seconds[form].append(time.perf_counter() - start)
    return [
        {
            "scan": name,
            "implementation": form,
            "tokens": length,
            "ms": round(1e3 * statistics.median(seconds[form][1:]), 1),
            "MB": round(program.memory_analysis().temp_size_in_bytes / 1e6, 1),
        }
        for form, program in programs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", nargs="*", help=f"any of {', '.join(SCANS)} (default: all)")
    parser.add_argument("--json", action="store_true", help="print a JSON list in place of the table")
    args = parser.parse_args()
    if unknown := set(args.scans) - set(SCANS):
        parser.error(f"unknown scan {min(unknown)!r}: choose from {', '.join(SCANS)}")
    devices.start()
    results = {name: [row for length in LENGTHS for row in measure(name, length)] for name in args.scans or SCANS}
    if args.json:
        print(json.dumps([row for rows in results.values() for row in rows]))
        return
    print("| scan |", " | ".join(f"{n:,} tokens" for n in LENGTHS), f"| reference at {COMPARED_AT:,} | speed-up |")
    print("|---" * (len(LENGTHS) + 3) + "|")
    for name, rows in results.items():
        *chunked, reference = sorted(rows, key=lambda row: row["implementation"])
        cells = " | ".join(f"{row['ms']:.0f} ms, {row['MB']:.0f} MB" for row in (*chunked, reference))
        print(f"| {name} | {cells} | {reference['ms'] / chunked[LENGTHS.index(COMPARED_AT)]['ms']:.1f}× |")


if __name__ == "__main__":
    main()

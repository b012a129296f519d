"""Registers, spills and shared memory of each Pallas kernel, compiled for a GPU that need not be attached.

JAX_PLATFORMS=cpu python -m benchmarks.kernel_resources [--json]            (needs the extra `aot`)
"""

import argparse
import dataclasses
import json
from collections.abc import Callable
from typing import Any

import jax
from jax import ShapeDtypeStruct
from jaxtyping import Array

from kernels_pallas import aot
from kernels_pallas.attention.mosaic import attention
from kernels_pallas.ssd.mosaic import ssd

BATCH, LENGTH = 4, 512

Case = tuple[Callable[..., Any], list[ShapeDtypeStruct]]


def per_token(*shape: int, dtype: str) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((BATCH, LENGTH, *shape), dtype)


def attention_case(heads: int, groups: int, key_size: int, value_size: int, dtype: str = "bfloat16") -> Case:
    def function(ids: Array, q: Array, k: Array, v: Array) -> Array:
        return attention(q, k, v, ids, key_size**-0.5, interpret=False)

    shapes = (heads, key_size), (groups, key_size), (groups, value_size)
    return function, [per_token(*shape, dtype=dtype) for shape in shapes]


def ssd_case(heads: int, groups: int, head_size: int, state_size: int, dtype: str = "bfloat16") -> Case:
    def function(ids: Array, x: Array, log_decay: Array, b: Array, c: Array, state: Array) -> tuple[Array, Array]:
        return ssd(x, log_decay, b, c, ids, state, interpret=False)

    b = per_token(groups, state_size, dtype=dtype)
    state = ShapeDtypeStruct((BATCH, heads, head_size, state_size), "float32")
    return function, [per_token(heads, head_size, dtype=dtype), per_token(heads, dtype="float32"), b, b, state]


CASES = {
    "H=6 G=2 K=64 V=64": attention_case(6, 2, 64, 64),
    "H=6 G=2 K=64 V=64 float16": attention_case(6, 2, 64, 64, "float16"),
    "H=6 G=6 K=80 V=64": attention_case(6, 6, 80, 64),
    "H=6 G=2 K=128 V=128": attention_case(6, 2, 128, 128),
    "H=6 G=6 K=192 V=128": attention_case(6, 6, 192, 128),
    "H=12 G=1 P=64 N=64": ssd_case(12, 1, 64, 64),
    "H=12 G=1 P=64 N=64 float16": ssd_case(12, 1, 64, 64, "float16"),
    "H=12 G=2 P=128 N=128": ssd_case(12, 2, 128, 128),
}


def measure(case: Case, gpu: str) -> dict[str, aot.Resources]:
    function, inputs = case

    def both_passes(ids: Array, *inputs: Array) -> Any:
        outputs, backward = jax.vjp(lambda *inputs: function(ids, *inputs), *inputs)
        return outputs, backward(outputs)

    return aot.resources(both_passes, per_token(dtype="int32"), *inputs, gpu=gpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="h100", choices=sorted(aot.GPUS))
    parser.add_argument("--json", action="store_true", help="print a JSON list in place of the table")
    args = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program comes without a report.
    rows = [
        {"kernel": kernel, "shape": shape, **dataclasses.asdict(used)}
        for shape, case in CASES.items()
        for kernel, used in measure(case, args.gpu).items()
    ]
    if args.json:
        print(json.dumps(rows))
        return
    print("| kernel | shape | target | registers | spilled bytes | shared bytes |\n|---|---|---|---|---|---|")
    for row in rows:
        print("|", " | ".join(map(str, row.values())), "|")


if __name__ == "__main__":
    main()

"""Every kernel compiles to machine code for an H100 that is not attached, within its budgets."""

import json

import pytest

from kernels_pallas import aot
from tests.kernels.mosaic_helpers import needs_mosaic, run_module

pytestmark = [
    pytest.mark.aot,
    needs_mosaic,
    pytest.mark.skipif(not aot.available(), reason="JAX's CUDA plugin is absent: install the extra `aot`"),
]

KERNELS = ["attention_backward_keys", "attention_backward_queries", "attention_forward", "ssd_backward", "ssd_forward"]


def test_resources():
    rows = json.loads(run_module("benchmarks.kernel_resources", "--gpu", "h100", "--json", timeout=600))
    assert sorted({row["kernel"] for row in rows}) == KERNELS
    for row in rows:
        assert row["architecture"] == "sm_90a", row
        assert row["spill_bytes"] <= (0 if row["kernel"].endswith("forward") else 256), row
        assert row["shared_bytes"] < aot.GPUS["h100"].shared_bytes, row


def test_a_sharded_program_holds_the_kernels_and_gathers_nothing():
    one, eight = json.loads(run_module("tests.kernels.mosaic_program", "compile", timeout=600))
    assert one == eight == {"kernels": KERNELS, "gathers": 0}

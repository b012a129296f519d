"""Every kernel compiles to machine code for GPUs that are not attached, within its budgets."""

import json

import pytest

from kernels_pallas import aot
from kernels_pallas.operations import OPERATIONS
from tests.helpers import exhaustive
from tests.kernels.mosaic_helpers import needs_mosaic, run_module

pytestmark = [
    pytest.mark.aot,
    needs_mosaic,
    pytest.mark.skipif(not aot.available(), reason="JAX's CUDA plugin is absent: install the extra `aot`"),
]

KERNELS = ["attention_backward_keys", "attention_backward_queries", "attention_forward", "ssd_backward", "ssd_forward"]
PRESETS = ["llama_124m", "nano", "delta_rule, oleander", "gated_norm", "residual_mix", "selective_scan"]


def resources(*flags):
    rows = json.loads(run_module("benchmarks.kernel_resources", "--json", *flags, timeout=900))
    assert not [row for row in rows if "refused" in row]
    return rows


def test_every_kernel_keeps_its_budgets_on_an_h100():
    rows = resources("--gpu", "h100")
    assert {row["case"].partition(",")[0] for row in rows} == OPERATIONS.keys() - {"mamba3"}  # Which runs SSD's.
    for row in rows:
        assert row["architecture"] == "sm_90a", row
        assert row["spill_bytes"] <= (0 if "forward" in row["kernel"] else 256), row
        assert row["shared_bytes"] < aot.GPUS["h100"].shared_bytes, row


@pytest.mark.parametrize(
    ("gpu", "architecture", "dtype"),
    [exhaustive("a100", "sm_80", "float16"), ("l4", "sm_89", "bfloat16"), exhaustive("rtx6000", "sm_120a", "bfloat16")],
)
def test_every_kernel_fits_in_the_shared_memory_of_other_gpus(gpu, architecture, dtype):
    rows = resources("--gpu", gpu, "--dtype", dtype, "--only", *PRESETS)
    assert {row["case"].partition(",")[0] for row in rows} == OPERATIONS.keys() - {"mamba3"}
    for row in rows:
        assert row["architecture"] == architecture, row
        assert row["shared_bytes"] + 1024 <= aot.GPUS[gpu].shared_bytes, row


def test_what_a_gpu_has_no_room_for_is_refused():
    flags = "--json", "--gpu", "l4", "--only", "delta_rule, heads of 128"
    (row,) = json.loads(run_module("benchmarks.kernel_resources", *flags, timeout=600))
    assert "bytes of shared memory on this GPU" in row["refused"]


def test_a_sharded_program_holds_the_kernels_and_gathers_nothing():
    one, eight = json.loads(run_module("tests.kernels.mosaic_program", "compile", timeout=600))
    assert one == eight == {"kernels": KERNELS, "gathers": 0}

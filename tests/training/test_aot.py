"""`oxjax info --gpu`, and whole train steps compiled for GPUs that are not attached."""

import json
import os

import pytest

from kernels_pallas import aot
from oxjax.main import main
from oxjax.training import absent_gpus
from oxjax.training.absent_gpus import most_rows
from oxjax.training.bench import data_sheet_flops
from tests.helpers import TINY, exhaustive
from tests.kernels.mosaic_helpers import needs_mosaic
from tests.training import compile_steps

needs_plugin = pytest.mark.skipif(not aot.available(), reason="JAX's CUDA plugin is absent: install the extra `aot`")
SMALL = [str(TINY), "--config.mesh.data=none", "--config.model.pattern=mamba2,gqa+mlp", "--dtype=auto"]
compile_kernels = absent_gpus._compile_kernels


def info(capsys, *flags):
    assert main(["info", *SMALL, "--json", *flags]) == 0
    out, err = capsys.readouterr()
    return json.loads(out), err


@pytest.mark.aot
@needs_mosaic
@needs_plugin
@pytest.mark.parametrize("target", ["nano_8", exhaustive("oleander_8"), exhaustive("nano_t4")])
def test_a_step_holds_its_kernels_fits_and_gathers_no_activation(target):
    found = compile_steps.examine(target, layers=4)
    assert not compile_steps.faults(target, found), found


def aborts_on_ssd(case, gpu):
    return os.abort() if case.operation == "ssd" else compile_kernels(case, gpu)


@pytest.mark.aot
@needs_mosaic
@needs_plugin
@pytest.mark.exhaustive
def test_info_compiles_the_step_without_a_kernel_that_aborts_the_compiler(capsys, monkeypatch):
    monkeypatch.setattr(absent_gpus, "_compile_kernels", aborts_on_ssd)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.001")
    facts, _ = info(capsys, "--gpu=h100", "--devices=2", "--config.optim.name=adamw")
    assert facts["compiled"]
    assert facts["kernels"] == {
        "ssd": "chunked",
        "attention": "pallas",
        "short_conv": "pallas",
        "residual_norm": "pallas",
    }
    assert "pallas for mamba2 does not compile: crashed" in facts["kernel_note"]
    assert facts["collectives"]["all-reduce"]["bytes"] >= 2 * facts["parameters"]  # Each gradient, in 16 bits or more.
    assert 3 * facts["weight_bytes"] < facts["memory_bytes"] < facts["usable_memory_bytes"] < 1e8
    assert facts["largest_batch_size"] > 4


def test_without_the_extra_info_gives_the_analytic_estimate_and_says_so(capsys, monkeypatch):
    monkeypatch.setattr(aot, "available", lambda: False)
    facts, err = info(capsys, "--gpu=t4", "--devices=4")
    assert "analytic estimate" in err
    assert (facts["compiled"], facts["collectives"], facts["dtype"]) == (False, None, "float16")
    assert (facts["device"], facts["mesh"]["data"]) == ("Tesla T4", 4)
    for more, fits in ((0, True), (4, False)):
        at_size, _ = info(capsys, "--gpu=t4", "--devices=4", f"--batch-size={facts['largest_batch_size'] + more}")
        assert (at_size["memory_bytes"] <= facts["usable_memory_bytes"]) == fits
    assert main(["info", *SMALL, "--gpu=t4"]) == 0
    assert "by the analytic estimate, which fits" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rows", "usable", "most"), [(4, 1000, 87), (200, 1000, 87), (1, 140, 1), (4, 135, 0), (4, 50, 0)]
)
def test_the_largest_batch_comes_from_at_most_two_sizes(rows, usable, most):
    asked = []
    assert most_rows(lambda n: asked.append(n) or 130 + 10 * n, rows, 100, usable) == most
    assert len(asked) <= 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu=h10", "did you mean h100?"),
        ("--devices=8", "--devices has no meaning without --gpu"),
        ("--gpu=h100 --devices=0", "--devices=0 must be at least 1"),
        ("--gpu=h100 --devices=3", "train.batch_size=4 must be a multiple of the 3 devices"),
        ("--gpu=h100 --target-device=cpu", "--gpu cannot apply"),
        ("--gpu=t4 --config.kernels=pallas", "kernels=pallas cannot run"),
    ],
)
def test_mistake(flags, message, capsys):
    assert main(["info", *SMALL, *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_data_sheet_is_matched_by_whole_words():
    names = ("NVIDIA A100-SXM4-40GB", "NVIDIA L4", "NVIDIA L40", "NVIDIA H200 NVL")
    assert [data_sheet_flops(name) for name in names] == [312e12, 121e12, None, 835e12]

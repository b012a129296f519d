"""`kernels=auto` and `oxjax doctor`. The CPU stands in for a GPU by being offered several candidates."""

import json
import os
import socket
import subprocess
import sys

import jax
import pytest

from kernels_pallas.cases import Case
from oxjax import UserError, load_config
from oxjax.main import main
from oxjax.model.costs import tracer
from oxjax.runtime import autotune, devices
from oxjax.runtime.autotune import Result, Trial, candidates, cases_of, fastest
from oxjax.runtime.child import CannotStart, Child, Failure
from oxjax.tools.aot import AbsentGPU
from oxjax.training.plan import lay_out, make_plan
from tests.helpers import ROOT, TINY, oxjax_cli, records, tiny
from tests.training import faulty_kernels

ATTENTION = {"model.pattern": "gqa", "model.num_layers": 1}
FLAGS = [str(TINY), "--batch-size=2", *(f"--config.{name}={value}" for name, value in ATTENTION.items())]


def passed(seconds):
    return Trial("passed", "", 1e-6, seconds)


def offered(*names):
    return lambda operation, _: list(names) if operation.endswith("attention") else ["chunked"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    devices.start()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "oxjax" / "kernels"


@pytest.mark.slow
def test_wrong_crashing_and_hanging_candidates_are_rejected_and_training_goes_on(cache, tmp_path, monkeypatch, capsys):
    run_trial, used = autotune.Trials.run, set()

    def impatient(trials, case, name, seconds):
        return run_trial(trials, case, name, 5 if name == "hangs" else seconds)

    monkeypatch.setattr(autotune.Trials, "run", impatient)
    monkeypatch.setattr(autotune, "_claim", faulty_kernels.install)
    monkeypatch.setattr(autotune, "candidates", offered(*faulty_kernels.FAULTY, "sound"))
    monkeypatch.setattr(faulty_kernels.MODULE, "select", lambda _, name: used.add(name) or faulty_kernels.sound)
    train = ["train", *FLAGS, "--data=random", f"--workdir={tmp_path / 'run'}"]

    assert main([*train, "--max-steps=2"]) == 0
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Kernels")]
    for report in (
        "chunked for residual_norm, cross_entropy; sound for attention (",
        "refuses for attention refused: it takes only heads of 64",
        "aborts for attention failed: crashed (Abort",
        "hangs for attention failed: no result in 5 s",
        "forgets_documents for attention wrong: ",
        "drops_a_gradient for attention wrong: d_packed is off by",
        "pallas for attention wrong: two runs on the same inputs differ",
    ):
        assert report in line
    assert used - {"chunked"} == {"sound"}  # The chunked form is traced to learn the shapes.

    assert main([*train, "--max-steps=3"]) == 0
    resumed = capsys.readouterr().err
    assert line in resumed
    assert "Trying" not in resumed
    assert [record["step"] for record in records(tmp_path / "run", "loss")] == [1, 2, 3]


@pytest.mark.slow
def test_doctor_checks_the_kernels_of_this_machine(cache, capsys):
    assert main(["doctor", *FLAGS, "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    _, trial, _ = facts["trials"]
    assert [trial["layer"] for trial in facts["trials"]] == ["norm", "gqa", "loss"]
    assert (trial["implementation"], trial["verdict"], trial["sizes"]["T"]) == ("chunked", "passed", 32)
    assert 0 < trial["error"] < 1e-5
    assert (facts["kernels"], facts["dtype"], facts["problem"]) == (
        dict.fromkeys(["attention", "residual_norm", "cross_entropy"], "chunked"),
        "float32",
        None,
    )
    assert facts["versions"]["jax"] == jax.__version__

    assert main(["doctor", *FLAGS, "--config.kernels=pallas"]) == 2
    out, err = capsys.readouterr()
    assert f"{trial['seconds'] * 1e3:.3f} ms" in out
    assert "kernels=pallas cannot run" in err


@pytest.mark.slow
def test_a_platform_that_cannot_start_gets_one_line():
    done = oxjax_cli("doctor", TINY, status=2, env={"JAX_PLATFORMS": "abacus"})
    assert done.stderr.splitlines()[-1].startswith("oxjax: JAX cannot start: Unable to initialize backend 'abacus'")


@pytest.fixture
def script(cache, monkeypatch):
    """What the child would say of each candidate. Its key "asked" lists those that it was asked about."""
    script = {"pallas": passed(1.0), "cudnn": passed(3.0), "chunked": passed(2.0), "asked": {}}

    def call(child, function, case, name, seconds):
        if "attention" not in case:
            return passed(1.0)
        script["asked"][name] = seconds
        if isinstance(script[name], Exception):
            raise script[name]
        return script[name]

    monkeypatch.setattr(Child, "call", call)
    monkeypatch.setattr(autotune, "candidates", offered("pallas", "cudnn", "chunked"))
    return script


def outcome(script, purpose="train", **overrides):
    script["asked"].clear()
    plan = make_plan(tiny(ATTENTION | overrides), 20, purpose=purpose)
    return plan.model.implementation("attention"), list(script["asked"])


def test_a_verdict_is_kept_until_the_case_the_versions_or_its_file_change(script, cache, monkeypatch):
    tried = ("pallas", ["pallas"])
    assert outcome(script, "info") == ("chunked", [])
    assert outcome(script) == tried
    assert outcome(script) == outcome(script, "info") == ("pallas", [])

    (path,) = cache.glob("*attention-*-pallas.json")
    for damage in ("{", '{"verdict": "passed"}', '{"verdict": "passed", "seconds": "few"}', '{"format_version": 99}'):
        path.write_text(damage)
        assert outcome(script) == tried
    assert outcome(script, **{"model.gqa.window": 8}) == tried
    monkeypatch.setattr(devices, "versions", lambda: {"driver": "999.1"})
    assert outcome(script) == tried


@pytest.mark.parametrize(("seconds", "winner"), [(2.2, "pallas"), (9.0, "chunked")])
def test_only_doctor_races_a_kernel_that_passes_and_only_a_clear_win_counts(script, seconds, winner):
    script["pallas"] = passed(seconds)
    assert outcome(script) == ("pallas", ["pallas"])
    assert outcome(script, "doctor") == (winner, ["cudnn", "chunked"])
    assert outcome(script) == (winner, [])


def test_the_chunked_form_gets_little_time_once_cudnn_has_passed(script):
    script["pallas"] = Trial("refused", "no")
    assert outcome(script) == ("chunked", ["pallas", "cudnn", "chunked"])
    assert script["asked"]["chunked"] < script["asked"]["cudnn"]


@pytest.mark.slow
def test_a_first_oleander_run_holds_at_most_13_trials(cache, monkeypatch):
    asked = []
    monkeypatch.setattr(Child, "call", lambda _, __, case, name, seconds: asked.append(name) or passed(1.0))
    monkeypatch.setattr(autotune, "_ampere_or_later", lambda _: True)
    plan = lay_out(load_config("oleander_150m"), 32_770)
    chosen, _ = autotune.choose("auto", tracer(plan.model, plan.mesh, (32, 1024)), plan.device, "train")
    assert set(chosen.values()) == set(asked) == {"pallas"}
    assert len(chosen) == 7 < len(asked) <= 13


def test_kernels_are_timed_on_dense_cotangents():
    case = Case("attention", "float32", {"B": 3, "T": 4, "H": 9, "G": 9, "K": 2, "V": 2})
    assert case.inputs[2][0].all()


def test_a_failure_is_tried_again_by_doctor_or_after_a_day_but_not_on_resuming(script, cache):
    script.update(pallas=Failure("out of memory"), cudnn=Trial("wrong", "d_q is not finite"))
    assert outcome(script)[0] == "chunked"
    assert script["asked"]["chunked"] == script["asked"]["pallas"]
    assert outcome(script) == ("chunked", [])
    assert outcome(script, "doctor") == ("chunked", ["pallas"])
    script["pallas"] = passed(1.0)
    for path in cache.iterdir():
        os.utime(path, (0, path.stat().st_mtime - 25 * 3600))
    assert outcome(script, "resume") == ("chunked", [])
    assert outcome(script) == ("pallas", ["pallas"])


def test_a_gpu_that_takes_no_second_process_is_explained_and_not_remembered(script, cache, monkeypatch):
    script.update(dict.fromkeys(["pallas", "cudnn", "chunked"], CannotStart("CUDA_ERROR_DEVICE_UNAVAILABLE")))
    monkeypatch.setattr(devices, "nvml", lambda: devices.Driver(exclusive=True))
    plan = make_plan(tiny(ATTENTION), 20)
    assert plan.model.implementation("attention") == "chunked"
    assert "exclusive-process mode" in plan.kernel_note
    assert not list(cache.glob("*attention-*"))


def test_a_layer_takes_what_is_fastest_over_all_its_cases_and_never_what_is_wrong():
    def choice(*tables):
        case = Case("grouped_matmul", "float32", {})
        return fastest([Result(case, {"pallas": pallas, "chunked": chunked}) for pallas, chunked in tables])

    wrong = Trial("wrong", "output is not finite")
    assert choice((passed(3), passed(2)), (passed(1), passed(4))) == ({"grouped_matmul": "pallas"}, "")
    assert choice((passed(1), passed(2)), (wrong, passed(2)))[0] == {"grouped_matmul": "chunked"}
    with pytest.raises(UserError, match="even in the chunked form output is not finite"):
        choice((Trial("refused", "no"), wrong))


def test_the_candidates_follow_the_gpu():
    t4, a100 = AbsentGPU(0, "Tesla T4", "7.5"), AbsentGPU(0, "NVIDIA A100", "8.0")
    assert candidates("attention", a100) == ["pallas", "cudnn", "chunked"]
    assert candidates("delta_rule", a100) == ["pallas", "chunked"]
    assert candidates("attention", t4) == candidates("attention", jax.devices()[0]) == ["chunked"]


@pytest.mark.slow
def test_the_cases_are_one_devices_share_of_every_kind_of_layer():
    overrides = {"mesh.data": 2, "mesh.tensor": 2, "model.num_layers": 6, "model.moe.width": 48, "model.gqa.window": 8}
    overrides |= {"model.gdn2.gate_in_kernel": True, "model.mamba3.mimo_rank": 2, "train.dtype": "bfloat16"}
    plan = lay_out(tiny(overrides, pattern=("gqa+moe", "mla", "mamba1", "mamba2", "mamba3", "gdn2")), 20)
    cases = cases_of(tracer(plan.model, plan.mesh, plan.shape[1:]))
    assert [case.sizes for case in cases["grouped_matmul"]] == [
        {"M": 128, "I": 32, "E": 4, "O": 24},
        {"M": 128, "I": 24, "E": 4, "O": 32},
    ]
    (gqa, _), (_, mamba3), (gdn2,) = cases["attention"], cases["ssd"], cases["delta_rule"]
    assert (gqa.sizes, gqa.options["window"]) == ({"B": 2, "T": 32, "H": 1, "S": 4, "K": 8}, 8)
    assert (mamba3.operation, mamba3.sizes["R"], gdn2.operation, gdn2.sizes["H"]) == (
        "mamba3",
        2,
        "gated_delta_rule",
        3,
    )
    assert (cases["short_conv"][-1].sizes["H"], cases["short_conv"][-1].options["lengths"]) == (3, (1 / 8, 1, None))
    assert [(case.sizes, case.options["kept"]) for case in cases["residual_norm"]] == [
        ({"S": 1, "B": 2, "T": 32, "D": 32}, "float32")
    ]
    assert [case.sizes for case in cases["cross_entropy"]] == [{"B": 32, "V": 128, "S": 1}]
    assert tuple(cases) == plan.model.operations
    assert len(cases) == 9
    for case in (case for group in cases.values() for case in group):
        assert case.dtype == "bfloat16"
        case = Case(**json.loads(json.dumps(vars(case))))
        outputs = jax.eval_shape(lambda case=case: case.forward("chunked", *case.draw(jax.random.key(0))))
        assert "bfloat16" in [x.dtype for x in outputs]


HOST = """
import sys, jax
address, me = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.distributed.initialize(address, 2, me, cluster_detection_method="deactivate", coordinator_bind_address=address,
                           initialization_timeout=200, heartbeat_timeout_seconds=60, shutdown_timeout_seconds=60)
from oxjax.runtime import autotune
from oxjax.training import plan
from tests.helpers import tiny
autotune.candidates = lambda *_: ["pallas", "cudnn", "chunked"]
for best in ("chunked", "chunked") if me else ("cudnn", "pallas"):
    autotune.Trials.run = lambda _, case, name, limit: autotune.Trial("passed" if name == best else "refused")
    print("chose", plan.make_plan(tiny({"mesh.data": 2}, pattern=("gqa",)), 20).model.implementation("attention"))
"""


@pytest.mark.slow
def test_every_host_takes_the_choice_of_process_zero(cache):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = [sys.executable, "-c", HOST, port]
    hosts = [subprocess.Popen([*command, me], cwd=ROOT, stdout=subprocess.PIPE, text=True) for me in "01"]
    try:
        for host in hosts:
            assert "chose cudnn\nchose pallas\n" in host.communicate(timeout=400)[0]
            assert host.returncode == 0
    finally:
        for host in hosts:
            host.kill()


@pytest.mark.parametrize(
    ("found", "platforms", "visible", "advice"),
    [
        ({}, "cpu", "0", "unset JAX_PLATFORMS"),
        ({}, None, "", "CUDA_VISIBLE_DEVICES hides"),
        ({}, None, "0", "check the driver"),
        ({"driver": "550.54"}, None, "0", "no CUDA plugin: pip install 'oxjax[cuda12]'"),
        ({"driver": "550.54", "jax-cuda13-plugin": "1.1"}, None, "0", "too old for CUDA 13"),
        ({"driver": "580.65", "gpus": ((8, 0), (7, 0))}, None, "0", "pip install 'oxjax[cuda12]'"),
        ({"driver": "580.65", "jax-cuda13-plugin": "1.0"}, None, "0", "1.0 does not match jaxlib 1.1"),
        ({"driver": "580.65", "jax-cuda13-plugin": "1.1"}, None, "0", "'oxjax[cuda13]' brings its libraries"),
    ],
)
def test_a_gpu_that_jax_cannot_see_is_explained(found, platforms, visible, advice, monkeypatch):
    monkeypatch.setattr(devices, "gpu_present", lambda: False)
    assert devices.unseen_gpu() is None
    monkeypatch.setattr(devices, "gpu_present", lambda: True)
    monkeypatch.setattr(devices, "versions", lambda: {"jaxlib": "1.1"} | found)
    monkeypatch.setattr(devices, "nvml", lambda: devices.Driver(capabilities=found.get("gpus", ((7, 5),))))
    monkeypatch.setattr(type(jax.config), "jax_platforms", platforms)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert advice in devices.unseen_gpu()

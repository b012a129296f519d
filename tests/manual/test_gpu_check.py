"""The staged GPU check survives whatever its stages do. `.ci/run` rehearses the real stages at toy sizes."""

import json
import math
import subprocess
import sys
import time
from functools import partial

import filelock
import jax
import pytest

from benchmarks import gpu
from benchmarks.gpu_jobs import kernel_times
from benchmarks.gpu_stages import Stage, run_stages
from tests.helpers import ROOT

# It says where it is, starts a child that holds a lock, and never ends.
HANGS = """
import subprocess, sys, time
holder = "import fcntl, sys, time; fcntl.flock(f := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(); time.sleep(99)"
subprocess.Popen([sys.executable, "-c", holder, sys.argv[1]], stdout=subprocess.PIPE).stdout.readline()
print('{"compile_s": 1.5}')
print("Starting: first_run")
def stuck(): time.sleep(99)
stuck()
"""


def python(name, script, *arguments, seconds=60, **settings):
    return Stage(name, seconds, lambda job: gpu.figures_of(job, sys.executable, "-c", script, *arguments), **settings)


def results_in(folder):
    return {x["stage"]: x for x in map(json.loads, (folder / "report.jsonl").read_text().splitlines())}


@pytest.mark.slow
def test_a_stage_that_hangs_or_crashes_costs_only_itself(tmp_path):
    count = "import sys; print('{\"written\": %d}' % len(open(sys.argv[1]).readlines()))"
    stages = [
        python("hangs", HANGS, tmp_path / "lock", seconds=4),
        python("crashes", "raise KeyError('why')"),
        python("is excused", "exit(3)", excused=("failed",)),
        python("passes", count, tmp_path / "report.jsonl"),
    ]
    assert run_stages(stages, math.inf, tmp_path / "report.md") == ["hangs", "crashes"]
    hung, crashed, _, passed = results_in(tmp_path).values()
    assert (hung["status"], hung["figures"]) == ("timed out", {"compile_s": 1.5})
    assert "Starting: first_run" in hung["reason"] and "in stuck" in (tmp_path / "report.log").read_text()
    filelock.FileLock(tmp_path / "lock").acquire(timeout=30).lock.release()  # So the stage's child is gone too.
    assert (crashed["status"], crashed["reason"]) == ("failed", "exit status 1: KeyError: 'why'")
    assert (passed["status"], passed["figures"]) == ("passed", {"written": 3})
    assert "| hangs | timed out |" in (tmp_path / "report.md").read_text()


def test_no_stage_outlasts_the_command(tmp_path):
    deadline, seen = time.monotonic() + 100, []
    stages = [Stage("long", 1000, lambda job: seen.append(job.deadline))]
    assert run_stages(stages, deadline, tmp_path / "report.md") == []
    assert run_stages(stages, time.monotonic(), tmp_path / "report.md") == ["long"]
    assert seen == [deadline] and results_in(tmp_path)["long"]["reason"] == "no time was left"


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        ({"loss": 5, "val_loss": 5}, None),
        ({"loss": 9, "val_loss": 5}, "have not both fallen"),
        ({"loss": 5, "val_loss": None}, "have not both fallen"),
        ({"loss": None, "val_loss": 5}, "a loss is not finite"),
        ({"loss": 5, "val_loss": 5, "skipped_steps": 1}, "a gradient is not finite"),
    ],
)
def test_a_run_passes_only_with_a_finite_loss_that_falls(last, reason, tmp_path):
    lines = "\n".join(json.dumps(record | {"tokens_per_second": 7}) for record in ({"loss": 9}, last))
    run_stages([Stage("train", 60, partial(gpu.train, ["echo", lines], {}))], math.inf, tmp_path / "report.md")
    result = results_in(tmp_path)["train"]
    assert reason in result["reason"] if reason else result["status"] == "passed"
    assert result["figures"]["tokens_per_second"] == 7


def test_a_gpus_profile_is_summed_by_kernel_and_counts_each_launch_once():
    names = "".join(
        f'event_metadata {{ key: {i} value {{ id: {i} name: "{name}" }} }}'
        for i, name in enumerate(["loop_add_fusion_3", "loop_add_fusion_41", "attention_forward"], 1)
    )
    events = "".join(f"events {{ metadata_id: {i} duration_ps: {ms}000000000 }}" for i, ms in [(1, 1), (2, 2), (3, 4)])
    lines = "".join(f'lines {{ name: "{name}" {events} }}' for name in ("Stream #13(Compute)", "XLA Ops"))
    planes = "".join(f'planes {{ name: "{name}" {lines} {names} }}' for name in ("/host:CPU", "/device:GPU:0"))
    times = kernel_times(jax.profiler.ProfileData.from_text_proto(planes))
    assert times == [("attention_forward", 1, 4), ("loop_add_fusion", 2, 3)]


@pytest.mark.slow
def test_without_a_gpu_it_stops_at_once_and_says_so(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "1", "-o", tmp_path / "report.md"]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, timeout=200).returncode == 1
    machine, *others = results_in(tmp_path).values()
    assert "JAX sees no GPU" in machine["reason"] and {x["status"] for x in others} == {"skipped"}

"""One process against damage, kills, signals, a second run, the clock, and a lack of space or memory."""

import contextlib
import math
import os
import random
import shutil
import signal
import sys

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import oxjax
from benchmarks.soak import outcome, soak
from oxjax.files import CHECKPOINT_RECORD, saved_steps
from oxjax.main import main
from oxjax.reporting.records import Reporter
from oxjax.storage import checkpoint
from oxjax.storage.run_folder import RunFolder
from oxjax.training import schedule
from oxjax.training.loop import Loop
from tests.helpers import oxjax_cli, records
from tests.runs.helpers import FLAGS, ODD_NAME, at_step, running, train

pytestmark = pytest.mark.xdist_group("runs")


@pytest.fixture
def run(calm, tmp_path):
    """As it was at step 15."""
    return shutil.copytree(calm, tmp_path / ODD_NAME, ignore=shutil.ignore_patterns("export", "20"))


def largest(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_bit(folder):
    data = bytearray(largest(folder).read_bytes())
    data[len(data) // 2] ^= 1
    largest(folder).write_bytes(data)


def flip_position(folder):
    path = folder / CHECKPOINT_RECORD
    path.write_text(path.read_text().replace('"rows": 60', '"rows": 61'))


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


DAMAGE = {
    "a flipped bit": flip_bit,
    "a flipped bit in the record": flip_position,
    "a truncated file": lambda folder: largest(folder).write_bytes(largest(folder).read_bytes()[:1000]),
    "a missing file": lambda folder: largest(folder).unlink(),
    "an empty folder": empty,
}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.older_jax
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(calm, run, damage, capsys):
    DAMAGE[damage](run / "checkpoints/15")
    damaged = contents(run / "checkpoints/15")
    assert train(run).steps_taken == 10
    assert "step 15 is damaged. It is set aside" in capsys.readouterr().err
    assert contents(run / "checkpoints/set-aside/15") == damaged
    assert outcome(run) == outcome(calm)


def test_with_every_checkpoint_damaged_nothing_is_touched(run):
    for step in ("10", "15"):
        flip_bit(run / "checkpoints" / step)
    before = contents(run)
    with pytest.raises(oxjax.UserError, match="no earlier one to continue from"):
        train(run)
    assert contents(run) == before


def test_a_checksum_sees_any_bit_and_any_swap_but_not_the_sharding():
    rng, x = random.Random(0), np.random.default_rng(0).normal(size=(4, 6, 2)).astype(np.float32)
    want, mesh = checkpoint.checksum(x), jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    assert checkpoint.checksum(jax.device_put(x, NamedSharding(mesh, PartitionSpec("b", "a")))) == want
    assert checkpoint.checksum(x[[1, 0, 2, 3]]) != want
    for bit in range(32):
        y = x.copy()
        y.view(np.uint32).flat[rng.randrange(x.size)] ^= 1 << bit
        assert checkpoint.checksum(y) != want


def test_a_second_run_is_kept_out(calm, run, monkeypatch):
    refusals = []
    at_step(monkeypatch, 17, lambda: refusals.append(oxjax_cli("train", *FLAGS, "--workdir", run, status=2).stderr))
    train(run)
    assert "another run is using" in refusals[0]
    assert outcome(run) == outcome(calm)


def test_a_refused_run_leaves_no_folder(tmp_path):
    with pytest.raises(oxjax.UserError, match="needs a checkpoint"):
        train(tmp_path / "runs/new", resume="local")
    with pytest.raises(oxjax.UserError, match="with no backslash"):
        train(tmp_path / "a\\b")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_that_step(calm, run, number, monkeypatch, capsys):
    before = signal.signal(number, signal.default_int_handler)
    try:
        at_step(monkeypatch, 17, lambda: signal.raise_signal(number))
        assert main(["train", *FLAGS, "--workdir", str(run)]) == 0
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    assert "will continue from step 17" in capsys.readouterr().out
    assert "Steps, unfinished" in (run / "report.html").read_text(encoding="utf-8")
    assert train(run).steps_taken == 3
    assert outcome(run) == outcome(calm)


def test_a_run_folder_is_a_config_that_continues_the_run(calm, run, cli):
    cli("train", run)
    assert outcome(run) == outcome(calm)
    assert cli("inspect-dataset", run, "--json").out == cli("inspect-dataset", *FLAGS, "--json").out
    assert "is a folder, but no run" in cli("train", run / "checkpoints", status=2).err


def test_ctrl_c_does_not_wait_for_the_compiler(tmp_path):
    script = """
import os, signal, sys, threading
from oxjax.main import main
from oxjax.training.plan import Plan
signal.signal(signal.SIGINT, signal.default_int_handler)
Plan.compile_step = lambda _: (os.kill(os.getpid(), signal.SIGINT), threading.Event().wait())
sys.exit(main())
"""
    with running(sys.executable, "-c", script, "train", *FLAGS, "--workdir", tmp_path) as process:
        assert process.wait(300) == 130
        assert process.stderr.read().endswith("oxjax: interrupted\n")


def test_a_run_whose_reader_has_gone_saves_and_stops(run, monkeypatch):
    reading, writing = os.pipe()
    at_step(monkeypatch, 17, lambda: os.close(reading))
    with os.fdopen(writing, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert main(["train", *FLAGS, "--workdir", str(run), "--headless"]) == 0
    assert RunFolder(run).latest().step == 17


def test_in_python_a_signal_ends_the_call_too(run, monkeypatch):
    at_step(monkeypatch, 16, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt, match="from step 16"):
        train(run)
    assert RunFolder(run).latest().step == 16


@pytest.fixture
def slow_steps(monkeypatch):
    """On the run's clock a step takes ten seconds, and nothing else takes any."""
    now, progress = [0.0], Reporter.progress
    monkeypatch.setattr(schedule, "time", type("Time", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(Reporter, "progress", lambda *args: (progress(*args), now.__setitem__(0, now[0] + 10)))


def test_saves_go_by_time(tmp_path, slow_steps):
    train(tmp_path, {"checkpoint.every": 0, "checkpoint.keep": 0, "checkpoint.every_minutes": 1})
    assert saved_steps(tmp_path / "checkpoints") == [6, 12, 18, 20]


def test_the_decay_is_fitted_into_a_time_limit_across_a_restart(tmp_path, slow_steps, monkeypatch):
    settings = {"train.max_steps": None, "train.max_minutes": 5, "data.val_tokens": 0, "checkpoint.cpt": True}
    settings |= {"schedule.decay_shape": "linear", "checkpoint.every": 0}
    at_step(monkeypatch, 11, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, settings)
    assert train(tmp_path, settings).step == 30
    rates = [record["learning_rate"] for record in records(tmp_path, "loss")]
    assert rates[7:] == pytest.approx([0.02] * 11 + [0.02 * left / 12 for left in range(12, 0, -1)])
    assert RunFolder(tmp_path).find("cpt").step == 18
    assert train(tmp_path, settings).steps_taken == 0
    at_step(monkeypatch, 31, lambda: 1 / 0)  # Before the extension's first checkpoint.
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, settings | {"train.max_minutes": 6})
    assert train(tmp_path, settings | {"train.max_minutes": 6}).step == 36


def test_steps_that_are_not_finite_are_counted_and_push_out_no_checkpoint(run, monkeypatch):
    step = Loop._step

    def ruin(self, batches):
        if self.progress.step == 16:
            self.state = self.state._replace(trainable=jax.tree.map(lambda w: w * math.nan, self.state.params))
        step(self, batches)

    monkeypatch.setattr(Loop, "_step", ruin)
    with pytest.raises(oxjax.UserError, match="10 steps in a row were not finite, and the checkpoint of step 16 is"):
        train(run, {"train.max_steps": 40, "checkpoint.every": 1})
    assert records(run, "loss")[-1]["skipped_steps"] == 10
    with pytest.raises(oxjax.UserError, match="4 steps in a row were not finite"):
        train(run)
    assert all(np.isfinite(w).all() for w in oxjax.load_model(run).params.values())


def test_running_out_of_memory_gives_advice(run, monkeypatch):
    at_step(monkeypatch, 17, lambda: jax.numpy.zeros(1 << 45).block_until_ready())
    with pytest.raises(oxjax.UserError, match=r"out of memory: lower --config\.train\.micro_batch_size"):
        train(run)


@pytest.mark.parametrize(("limit", "cause"), [(16_000, "the checkpoint of step 20 cannot be"), (1000, "cannot write")])
def test_a_full_disk_stops_the_run_and_costs_no_checkpoint(calm, run, limit, cause, capsys):
    resource = pytest.importorskip("resource")
    before, limits = contents(run / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(oxjax.UserError, match=f"{cause}.*File too large"):
            train(run, {"checkpoint.keep": 1})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(run / "checkpoints").items() >= before.items()
    train(run)
    assert outcome(run) == outcome(calm)


@pytest.mark.slow
def test_a_short_soak(tmp_path, text_file):
    arguments = [*FLAGS[:-2], "--data", str(text_file), "--config.tst.bag_size=2", "--config.sample.max_tokens=0"]
    landed, different = soak([*arguments, "--max-steps", "100"], kills=4, seed=0, folder=tmp_path)
    assert landed["in a save"]
    assert not different


def test_the_records_after_a_checkpoint_are_dropped_even_those_of_its_step(tmp_path):
    """DiLoCo makes records between a step's two checkpoints, and makes them again if it was killed there."""
    path = tmp_path / "metrics.jsonl"
    with contextlib.closing(Reporter(path, 0, headless=False)) as reporter:
        reporter.record({"step": 8, "loss": 1.0})
        saved = reporter.sync()
    for _ in range(2):
        with contextlib.closing(Reporter(path, saved, headless=False)) as reporter:
            reporter.record({"step": 8, "round": 2})
    assert [record.get("round") for record in records(tmp_path, "step")] == [None, 2]

"""Workers that really train."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import oxjax
from oxjax.diloco.protocol import Member
from oxjax.errors import Stopped, UserError
from oxjax.files import saved_steps
from oxjax.storage.checkpoint import Progress
from oxjax.storage.store import FolderStore, HubStore
from oxjax.training.loop import Loop
from oxjax.training.plan import lay_out
from tests.diloco.test_protocol import eventually
from tests.helpers import ROOT, TINY, assert_close, exhaustive, oxjax_cli, records, tiny

pytestmark = pytest.mark.xdist_group("diloco")

# Rounds end at 4, 8, 12, 16 and 18. The switch from bags, at 6, falls inside one.
PLAIN = {"model.pattern": ["mamba2"], "model.num_layers": 1, "optim.name": "adamw", "data.paths": ["random"]}
PLAIN |= {"train.max_steps": 18, "tst.bag_size": 3, "tst.phase_fraction": 0.33, "eval.every": 10}
PLAIN |= {"tst.alog_shift_at_switch": True, "tst.reset_opt_at_switch": True}
ALONE = {"enabled": True, "n_workers": 1, "inner_steps": 4, "poll_s": 0.05, "opt_snapshot_rounds": 2, "ramp_steps": 4}
ALONE |= {"outer_lr": 0.7, "outer_momentum": 0.9}


def settings(folder, name="run", overrides=None, **diloco):
    diloco = ALONE | {"local_dir": folder / "store"} | diloco
    return PLAIN | {"workdir": folder / name} | {f"diloco.{k}": x for k, x in diloco.items()} | (overrides or {})


def train(*args, **kwargs):
    result = oxjax.train(tiny(settings(*args, **kwargs)))
    return result.workdir


def flags(settings):
    return [f"--config.{name}={json.dumps(x) if isinstance(x, list) else x}" for name, x in settings.items()]


def exported(run):
    return safetensors.numpy.load_file(run / "export" / "model.safetensors")


def column(run, key):
    return {record["step"]: record[key] for record in records(run, key)}


@contextlib.contextmanager
def stopped_after(step):
    honest = Loop._step

    def then_stop(loop, batches):
        honest(loop, batches)
        if loop.progress.step == step:
            loop.signals = [signal.SIGTERM]

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Loop, "_step", then_stop)
        yield


@pytest.fixture(scope="module", autouse=True)
def last_is_exported():
    """Random tokens cannot be learnt, so whether an earlier checkpoint is clearly better is a matter of chance."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("oxjax.training.loop.CLEARLY_WORSE", math.inf)
        yield


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"))


@pytest.mark.slow
def test_one_worker_with_a_trivial_outer_step_is_plain_training(tmp_path, whole):
    steady = {"optim.adamw_eps": 1e-5}  # With less, AdamW turns the rounding of a gradient near 0 into a whole step.
    oxjax.train(tiny(PLAIN | steady | {"workdir": tmp_path / "plain"}))
    run = train(tmp_path, overrides=steady, outer_lr=1, outer_momentum=0, delta_dtype="float32")
    plain = exported(tmp_path / "plain")
    assert_close(column(run, "loss"), column(tmp_path / "plain", "loss"), 1e-5)
    assert_close(exported(run), plain, 1e-4)
    # Within Δ, the shift of ln 3 would have been applied nearly three times over.
    (name,) = (name for name in plain if name.endswith("A_log"))
    assert 0 < np.abs(exported(whole)[name] - plain[name]).max() < math.log(3) / 3


def test_validation_checkpoint_and_export_are_of_the_published_weights(whole):
    view = FolderStore(whole.parent / "store").view()
    published = safetensors.numpy.load(view.read(json.loads(view.read("run.json"))["weights"]))
    assert_close(exported(whole), published, 0)
    assert_close(dict(oxjax.load_model(whole, checkpoint="final").params), published, 0)
    assert list(column(whole, "round")) == [4, 8, 12, 16, 18] and list(column(whole, "val_loss")) == [12, 18]
    assert "lease.json" not in view.files and not (whole / ".diloco").exists()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_worker_that_is_stopped_again_and_again_ends_the_same(tmp_path, whole):
    for step in (7, 12, 18):  # Within a round, while it waits, and while it waits for the final weights.
        with stopped_after(step), pytest.MonkeyPatch.context() as patch:
            if step % 4 != 3:
                finish = Member.finish_round

                def held(member, start, end, at, bag_size, finish=finish, step=step):
                    return member.coordinator.cancel.wait() if at == step else finish(member, start, end, at, bag_size)

                patch.setattr(Member, "finish_round", held)
            train(tmp_path)
        assert saved_steps(tmp_path / "run/checkpoints")[-1] == min(step, 17)
    assert_close(exported(train(tmp_path)), exported(whole), 0)
    assert column(tmp_path / "run", "weights_sha256") == column(whole, "weights_sha256")
    assert list(column(train(tmp_path, overrides={"train.max_steps": 23}), "round"))[-3:] == [18, 22, 23]


@pytest.mark.slow
@pytest.mark.parametrize(("snapshots", "ramp"), [(2, [1, 1, 1, 1]), (0, [0.25, 0.5, 0.75, 1])])
def test_a_worker_on_an_empty_machine_joins_after_the_switch(tmp_path, whole, snapshots, ramp):
    with stopped_after(9):
        train(tmp_path, "lost", opt_snapshot_rounds=snapshots)
    run = train(tmp_path, opt_snapshot_rounds=snapshots)
    rates, usual = column(run, "learning_rate"), column(whole, "learning_rate")
    assert [rates[step] / usual[step] for step in range(9, 13)] == pytest.approx(ramp) and min(rates) == 9
    assert column(run, "tokens").items() <= column(whole, "tokens").items()
    assert column(run, "loss")[9] == column(whole, "loss")[9]
    assert (column(run, "weights_sha256")[18] == column(whole, "weights_sha256")[18]) == bool(snapshots)


@pytest.mark.parametrize("length", [{"train.epochs": 2}, {"train.max_tokens": 2 * 120 * 32}])
def test_epochs_and_tokens_are_counted_over_all_workers(tmp_path, length):
    config = tiny(settings(tmp_path, overrides={"train.max_steps": None, "tst.bag_size": 1} | length, n_workers=3))
    for progress in (Progress("", None), Progress("", None, step=7, rows=7 * 4, tokens=7 * 4 * 32)):
        assert lay_out(config, 512).total_steps(120, progress) == 20


def test_workers_of_another_run_are_refused(tmp_path, whole):
    other = {"schedule.warmup_steps": 3, "train.max_steps": 16}
    with pytest.raises(UserError, match=r"steps=18, not 16; schedule.warmup_steps=8, not 3"):
        train(tmp_path, overrides=other, local_dir=whole.parent / "store")
    with pytest.raises(UserError, match=r"worker 0 has train\.seed=0, not 1; optim\.adamw_lr=0\.02, not 0\.1"):
        train(tmp_path, overrides={"train.seed": 1, "optim.adamw_lr": 0.1}, local_dir=whole.parent / "store")
    with pytest.raises(UserError, match=r"diloco\.n_workers=1, not 2"):
        train(whole.parent, n_workers=2)


@pytest.mark.slow
def test_the_leader_samples_and_uploads_the_model_and_no_checkpoint(tmp_path, hub, text_file, monkeypatch):
    pushed, more = [], {"data.paths": [text_file], "hub.repo": "me/model", "hub.push": True}
    monkeypatch.setattr("oxjax.formats.hub_sync.Uploads.model", lambda _, model: pushed.append(model.step))
    run = train(tmp_path, overrides=more, og_push_rounds=2, sample_every_rounds=3)
    assert pushed == [8, 16] and list(column(run, "sample")) == [12, 18]
    assert hub.files("me/model")["model.safetensors"] == (run / "export/model.safetensors").read_bytes()
    assert hub.files("me/model").keys() == {".gitattributes", *(path.name for path in (run / "export").iterdir())}
    with pytest.raises(UserError, match=r"with.* tokenizer="):
        train(tmp_path, "other", more | {"tokenizer.kind": "byte_bpe"})


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_worker_may_be_a_sharded_run_of_two_processes(tmp_path, whole):
    with stopped_after(9):
        train(tmp_path, "lost")
    sharded = settings(tmp_path, overrides={"mesh.fsdp": 2, "eval.every": 0})
    oxjax_cli("train", TINY, "--num-processes", 2, *flags(sharded))
    losses = column(tmp_path / "run", "loss")
    assert_close(losses, {step: column(whole, "loss")[step] for step in range(9, 19)}, 1e-4)
    assert_close(exported(tmp_path / "run"), exported(whole), 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("transport", [exhaustive("local"), "hub"])
def test_three_processes_finish_with_a_killed_leader_garbage_and_a_late_joiner(tmp_path, transport, hub):
    team = {"n_workers": 3, "min_workers": 2, "quorum_grace_s": 0.3, "lease_beat_s": 0.5, "lease_ttl_s": 8}
    team |= {"poll_s": 0.25, "transport": transport, "support_repo_id": "me/support", "squash_every_rounds": 2}
    store = HubStore("me/support") if transport == "hub" else FolderStore(tmp_path / "store")
    runs, logs = [tmp_path / str(k) for k in range(3)], [tmp_path / f"{k}.log" for k in range(3)]

    with contextlib.ExitStack() as stack:

        def start(k, fault):
            arguments = flags(settings(tmp_path, str(k), {"eval.every": 0}, worker_id=k, **team))
            command = [sys.executable, "-m", "tests.diloco.faulty_worker", fault, "train", TINY, *arguments]
            log = stack.enter_context(logs[k].open("w"))
            process = stack.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, env=os.environ))
            stack.callback(process.kill)
            return process

        def await_line(k, process, text):
            eventually(lambda: text in logs[k].read_text() or process.poll() is not None, seconds=400)
            assert text in logs[k].read_text()

        leader = start(0, "killed")
        await_line(0, leader, "This worker leads")
        for status, pattern in [(429, "/preupload/"), (500, "/commit/"), ("lost", "/commit/"), (503, "/revision/")]:
            hub.fail(status, pattern)
        liar = start(1, "garbage")
        assert leader.wait(400) == -signal.SIGKILL, logs[0].read_text()
        await_line(1, liar, "in round 3, which needs 2 deltas")
        late = start(2, "none")
        assert [liar.wait(400), late.wait(400)] == [0, 0], logs[1].read_text() + logs[2].read_text()

    assert "it is not finite" in logs[0].read_text() and "its norm of" in logs[0].read_text()
    assert "leads, in place of worker 0" in logs[1].read_text() and "Joining at step 12" in logs[2].read_text()
    assert list(column(runs[1], "workers").values()) == [[0], [0], [0, 1], [1, 2], [1, 2]]
    assert transport == "local" or not hub.faults
    train(tmp_path, "0", worker_id=0, **team)  # The killed one comes back.
    for run in runs:
        assert column(run, "weights_sha256").items() <= column(runs[1], "weights_sha256").items()
        view = store.view()
        assert_close(exported(run), safetensors.numpy.load(view.read(*view.under("rounds/5/weights"))), 0)
    assert column(runs[0], "loss")[1] != column(runs[1], "loss")[1]  # The same weights, on other rows.

"""Pushes and resumes, with the real client against the stand-in for the Hub."""

import shutil
import signal

import pytest

import oxjax
from benchmarks.soak import outcome
from oxjax import hub as hub_store
from oxjax.files import saved_steps
from oxjax.formats import hub_sync
from oxjax.main import main
from oxjax.training import resume
from tests.hub_server import READ_TOKEN, SIGNATURE, TOKEN
from tests.runs.helpers import FLAGS, at_step, train
from tests.runs.test_crashes import contents, flip_bit

pytestmark = pytest.mark.xdist_group("runs")
PUSH = {"hub.repo": "me/model", "hub.push": True, "hub.model_every": 10, "hub.checkpoint_every": 5}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(hub_store, "FIRST_PAUSE", 0.01)


def stop_at(step, workdir, monkeypatch, settings=PUSH):
    at_step(monkeypatch, step, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        train(workdir, settings)


def steps_in(files):
    return {int(name.split("/")[2]) for name in files if name.startswith("last-checkpoint/checkpoints/")}


@pytest.mark.parametrize("resume", ["auto", pytest.param("remote", marks=pytest.mark.slow)])
def test_a_run_resumes_in_an_empty_folder_through_faults(hub, calm, tmp_path, resume, monkeypatch, capsys):
    hub.fail(429, "/commit/", headers={"Retry-After": "1"})
    hub.fail(500, "/preupload/", times=2)
    hub.fail("cut", "PUT ")
    hub.fail("lost", "/commit/")
    stop_at(13, tmp_path / "first", monkeypatch)
    assert not hub.faults
    assert hub.repos["me/model"].private
    assert steps_in(hub.files("me/model")) == {13}
    assert "model.safetensors" in hub.files("me/model")

    hub.fail(500, "/resolve/", times=2)
    assert train(tmp_path / "second", PUSH, resume=resume).steps_taken == 7
    assert outcome(tmp_path / "second") == outcome(calm)
    assert steps_in(hub.files("me/model")) == {20}
    assert hub.files("me/model")["model.safetensors"] == (calm / "export/model.safetensors").read_bytes()
    written = [capsys.readouterr().err.encode(), *contents(tmp_path).values(), *hub.files("me/model").values()]
    assert not any(secret.encode() in data for data in written for secret in (TOKEN, SIGNATURE))


@pytest.mark.slow
def test_auto_takes_the_later_checkpoint_and_remote_always_the_hubs(hub, tmp_path, monkeypatch):
    quiet = {"hub.repo": "me/model"}
    stop_at(7, tmp_path / "a", monkeypatch)
    for name in ("behind", "late"):
        shutil.copytree(tmp_path / "a", tmp_path / name)
    stop_at(12, tmp_path / "a", monkeypatch)
    stop_at(17, tmp_path / "a", monkeypatch, quiet)
    shutil.copytree(tmp_path / "a", tmp_path / "ahead")
    commits = len(hub.repos["me/model"].commits)
    assert train(tmp_path / "behind", quiet).steps_taken == 8
    assert train(tmp_path / "ahead", quiet).steps_taken == 3
    assert train(tmp_path / "a", quiet, resume="remote").steps_taken == 8
    assert saved_steps(tmp_path / "a/checkpoints/set-aside") == [15, 17]
    stop_at(11, tmp_path / "late", monkeypatch, PUSH | {"hub.resume": False})
    assert len(hub.repos["me/model"].commits) == commits

    for attempt, cause in [
        (lambda: train(tmp_path / "new", PUSH, resume="never"), "holds another run's checkpoint"),
        (lambda: train(tmp_path / "new", PUSH | {"train.seed": 1}), "on the Hub holds a run with train.seed=0, not 1"),
        (lambda: train(tmp_path / "new", {"hub.repo": "me/none"}, resume="remote"), "either it does not exist"),
    ]:
        with pytest.raises(oxjax.UserError, match=cause):
            attempt()
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_a_damaged_checkpoint_on_the_hub_gives_way_to_a_local_one(hub, calm, tmp_path, monkeypatch):
    stop_at(7, tmp_path / "a", monkeypatch)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    stop_at(12, tmp_path / "a", monkeypatch)
    flip_bit(tmp_path / "a/checkpoints/12")
    damaged = contents(tmp_path / "a/checkpoints/12")
    hub.put("me/model", {f"last-checkpoint/checkpoints/12/{name}": data for name, data in damaged.items()})
    assert train(tmp_path / "b", PUSH).steps_taken == 13
    assert outcome(tmp_path / "b") == outcome(calm)


def test_training_waits_for_no_upload(hub, calm, tmp_path, monkeypatch, capsys):
    """The Hub never answers the first upload, so the last step can only come while that one hangs."""
    hub.fail("hang", "/preupload/")
    at_step(monkeypatch, 20, lambda: (seen.append(len(hub.repos["me/model"].commits)), hub.closing.set()))
    seen = []
    train(tmp_path, PUSH | {"checkpoint.keep": 1})
    assert seen == [1]
    assert steps_in(hub.files("me/model")) == {20}
    assert saved_steps(tmp_path / "checkpoints") == [15, 20]
    assert "not uploaded" not in capsys.readouterr().err


def test_a_hub_that_is_down_costs_only_the_uploads(hub, calm, tmp_path, monkeypatch, capsys):
    for module, name in (
        (hub_sync, "RETRY_SECONDS"),
        (hub_sync, "RETRY_SECONDS_AT_START"),
        (resume, "HUB_RETRY_SECONDS"),
    ):
        monkeypatch.setattr(module, name, 0.2)
    hub.fail(503, times=10_000)
    with pytest.raises(oxjax.UserError, match="give --resume never"):
        train(tmp_path, PUSH)
    train(tmp_path, PUSH, resume="never")
    assert outcome(tmp_path) == outcome(calm)
    assert "The model of step 20 is not uploaded" in capsys.readouterr().err

    hub.faults.clear()
    monkeypatch.setattr(hub_sync, "RETRY_SECONDS", 60)
    monkeypatch.setattr(hub_sync, "RETRY_SECONDS_AT_START", 60)
    assert train(tmp_path, PUSH | {"hub.private": False}).steps_taken == 0
    assert steps_in(hub.files("me/model")) == {20}
    assert not hub.repos["me/model"].private
    capsys.readouterr()
    train(tmp_path, PUSH | {"hub.private": False})
    assert "Uploaded the checkpoint" not in capsys.readouterr().err


@pytest.mark.parametrize(("token", "cause"), [("", "needs a token"), (READ_TOKEN, "the token was refused")])
def test_a_token_that_cannot_push_is_reported_before_training(hub, tmp_path, token, cause, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", token)
    assert main(["train", *FLAGS, "--workdir", str(tmp_path / "run"), "--repo", "me/model", "--push"]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_tokenizer_is_uploaded_only_when_asked(hub, text_file, tmp_path):
    flags = ["train-tokenizer", str(text_file), "--vocab-size", "512", "-o", str(tmp_path)]
    assert (main(flags), hub.requests) == (0, [])
    assert main([*flags, "--push", "--repo", "me/words"]) == 0
    assert hub.repos["me/words"].private
    assert hub.files("me/words")["tokenizer.json"] == (tmp_path / "tokenizer.json").read_bytes()

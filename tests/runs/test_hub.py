"""Pushes and resumes, with the real client against the stand-in for the Hub."""

import json
import shutil
import signal
import threading

import pytest

import oxjax
from benchmarks.soak import outcome
from oxjax import hub as hub_store
from oxjax.files import saved_steps
from oxjax.formats import hub_sync
from oxjax.main import main
from oxjax.runtime import distributed
from oxjax.storage.run_folder import RunFolder
from oxjax.training import resume
from tests.hub_server import READ_TOKEN, SIGNATURE, TOKEN, XET_TOKEN, both_transports, sha256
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


@pytest.mark.parametrize(
    ("hub", "resume"), [("xet", "auto"), pytest.param("lfs", "remote", marks=pytest.mark.slow)], indirect=["hub"]
)
def test_a_run_resumes_in_an_empty_folder_through_faults(hub, calm, tmp_path, resume, monkeypatch, capsys):
    hub.fail(429, "/commit/", headers={"Retry-After": "1"})
    hub.fail(500, "/preupload/", times=2)
    hub.fail("cut", hub.uploads)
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
    assert not any(secret.encode() in data for data in written for secret in (TOKEN, SIGNATURE, XET_TOKEN))
    assert hub.repos["me/model"].stored.keys() <= set(map(sha256, hub.files("me/model").values()))  # Nothing replaced.


@pytest.mark.slow
def test_no_path_goes_up_and_the_run_resumes_from_other_paths(hub, text_file, tmp_path, monkeypatch):
    def settings(place):
        return PUSH | {"data.paths": [place / "story.txt"], "init.path": place / "base", "sample.max_tokens": 0}

    here, there = tmp_path / "secret-place", tmp_path / "elsewhere"
    train(here / "base", {"data.paths": [text_file], "train.max_steps": 1, "sample.max_tokens": 0})
    shutil.copy(text_file, here / "story.txt")
    shutil.copytree(here, there)
    stop_at(7, here / "run", monkeypatch, settings(here))
    uploaded = [item for commit in hub.repos["me/model"].commits for item in commit.files.items()]
    assert [name for name, data in uploaded if b"secret-place" in data or tmp_path.name.encode() in data] == []
    shutil.rmtree(here)
    assert train(there / "run", settings(there)).steps_taken == 13


@pytest.mark.parametrize(
    ("held", "private", "settings", "cause"),
    [
        ({}, False, {}, "me/model exists and is public"),
        ({}, True, {"export.license": "apache2"}, 'would refuse the model card .HTTP 400, "license" must be one of'),
        ({"model.safetensors": b"1", "config.json": b"{}"}, True, {}, "holds another model"),
        ({"config.json": b'{"oxjax": {"model_id": "other"}}'}, True, {}, "holds another model"),
        ({"config.json": b'{"oxjax": {}}'}, True, {}, "holds another model"),
    ],
)
@pytest.mark.parametrize("diloco", [False, True])
def test_a_repository_that_cannot_be_used_is_refused_before_the_first_step(
    hub, tmp_path, held, private, settings, cause, diloco
):
    hub.put("me/model", held, private)
    settings = settings | {"hub.repo": "me/model", "hub.push": True}
    if diloco:
        settings |= {"diloco.enabled": True, "diloco.n_workers": 1, "diloco.local_dir": tmp_path / "store"}
    with pytest.raises(oxjax.UserError, match=cause):
        train(tmp_path / "run", settings)
    assert len(hub.repos["me/model"].commits) == 2 and not saved_steps(tmp_path / "run/checkpoints")


def test_dilocos_store_may_be_public_only_if_the_user_says_so(hub, tmp_path):
    hub.put("me/support", {}, private=False)
    settings = {"diloco.enabled": True, "diloco.n_workers": 1, "diloco.transport": "hub", "train.max_steps": 2}
    settings |= {"diloco.support_repo_id": "me/support", "diloco.poll_s": 0.05}
    with pytest.raises(oxjax.UserError, match="me/support exists and is public"):
        train(tmp_path, settings)
    assert len(hub.repos["me/support"].commits) == 2
    assert train(tmp_path, settings | {"hub.private": False}).step == 2


def test_a_repository_that_turns_public_gets_nothing_more(hub, tmp_path, monkeypatch, capsys):
    at_step(monkeypatch, 1, lambda: setattr(hub.repos["me/model"], "private", False))
    command = ["train", *FLAGS, "--workdir", str(tmp_path), "--repo", "me/model", "--push"]
    assert main(command) == 2
    out, err = capsys.readouterr()
    assert len(hub.repos["me/model"].commits) == 1 and "exists and is public" in err
    assert "The last checkpoint and the last model did not reach me/model" in out
    hub.repos["me/model"].private = True
    assert main(command) == 0 and steps_in(hub.files("me/model")) == {20}


def test_a_model_that_is_uploaded_before_any_checkpoint_is_known_as_the_runs(hub, tmp_path, monkeypatch):
    uploaded = threading.Event()
    monkeypatch.setattr(hub_sync.Uploads, "_prune", lambda *_: uploaded.set())
    at_step(monkeypatch, 2, lambda: uploaded.wait(60))
    result = train(tmp_path, PUSH | {"hub.model_every": 1, "export.write_training_meta": False, "train.max_steps": 3})
    configs = [json.loads(commit.files["config.json"])["oxjax"] for commit in hub.repos["me/model"].commits[1:]]
    assert {config["model_id"] for config in configs} == {RunFolder(tmp_path).run_id()}
    assert (configs[0]["step"], configs[-1]["step"], result.failed_uploads) == (1, 3, ())


def test_a_link_in_a_run_folder_publishes_no_file_and_replaces_no_model(hub, calm, tmp_path):
    run, mine = shutil.copytree(calm, tmp_path / "run"), tmp_path / "mine"
    (run / "export").rename(mine)
    (run / "export").symlink_to(mine)
    model = oxjax.load_model(run, checkpoint="final")
    oxjax.export(model, run / "export")  # The link leads to this run's own export.
    config = json.loads((mine / "config.json").read_bytes())
    (mine / "config.json").write_text(json.dumps(config | {"oxjax": config["oxjax"] | {"model_id": "other"}}))
    with pytest.raises(oxjax.UserError, match="holds another model"):
        oxjax.export(model, run / "export")
    assert train(run, PUSH).failed_uploads == ("model",) and "config.json" not in hub.files("me/model")

    (secret := tmp_path / "secret").write_text("private words\n")
    (run / "metrics.jsonl").unlink()
    (run / "metrics.jsonl").symlink_to(secret)
    with pytest.raises(oxjax.UserError, match=r"metrics\.jsonl is a symbolic link"):
        train(run, PUSH)
    assert not any(b"private words" in data for data in hub.files("me/model").values())


def test_an_export_of_the_first_release_is_known_by_its_losses(hub, calm, tmp_path):
    files = {str(name): data for name, data in contents(calm / "export").items()}
    config = json.loads(files["config.json"])
    del config["oxjax"]["model_id"]
    hub.put("me/model", files | {"config.json": json.dumps(config).encode()})
    train(shutil.copytree(calm, tmp_path / "run"), PUSH)
    assert hub.files("me/model")["config.json"] == files["config.json"]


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
    assert train(tmp_path, PUSH, resume="never").failed_uploads == ("checkpoint", "model")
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


@both_transports
def test_a_tokenizer_goes_to_no_public_repository_and_replaces_no_other(hub, text_file, tmp_path, cli):
    hub.put("me/words", {"tokenizer.json": b"another"}, private=False)
    flags = ["train-tokenizer", text_file, "--vocab-size", 512, "-o", tmp_path, "--push", "--repo", "me/words"]
    assert "is public" in cli(*flags, status=2).err and not list(tmp_path.iterdir())
    assert "holds another tokenizer" in cli(*flags, "--public", status=2).err
    assert len(hub.repos["me/words"].commits) == 2
    cli(*flags, "--public", "--force")
    cli(*flags, "--public")
    assert hub.files("me/words")["tokenizer.json"] == (tmp_path / "tokenizer.json").read_bytes()


def test_a_host_of_a_pod_without_a_coordinator_is_told_how_to_start(monkeypatch):
    monkeypatch.setattr("jax.process_count", lambda: 4)
    with pytest.raises(oxjax.UserError, match=r"one of 4, as on a TPU pod.*OXJAX_COORDINATOR"):
        distributed.from_first(list)


def test_a_tokenizer_is_uploaded_only_when_asked(hub, text_file, tmp_path):
    flags = ["train-tokenizer", str(text_file), "--vocab-size", "512", "-o", str(tmp_path)]
    assert (main(flags), hub.requests) == (0, [])
    assert main([*flags, "--push", "--repo", "me/words"]) == 0
    assert hub.repos["me/words"].private
    assert hub.files("me/words")["tokenizer.json"] == (tmp_path / "tokenizer.json").read_bytes()

"""A run's folder, its export and its repository are that run's, and its defaults suit what it starts from."""

import json
import shlex
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest

import oxjax
from benchmarks.soak import outcome
from oxjax import config_loader
from oxjax.config.load import kept_on_resume, updated
from oxjax.evaluation.perplexity import Evaluation
from oxjax.files import saved_steps
from oxjax.storage.checkpoint import Progress
from oxjax.storage.run_folder import RunFolder
from oxjax.training import identity, loop
from oxjax.training.origin import for_trained_weights
from tests.helpers import ROOT, assert_close, records, tiny
from tests.runs.helpers import FLAGS, ODD_NAME, SMALLEST, at_step, train
from tests.runs.test_crashes import contents

pytestmark = pytest.mark.xdist_group("runs")


@pytest.fixture
def run(calm, tmp_path):
    return shutil.copytree(calm, tmp_path / ODD_NAME)


@pytest.mark.parametrize(
    "change",
    [
        {"optim.adamw_lr": 0.001},
        {"optim.adamw_betas": (0.5, 0.6), "train.max_steps": 30},
        {"schedule.warmup_steps": 2},
        {"train.batch_size": 8},
        {"loss.z_loss": 0.1},
        {"data.doc_masking": False},
        {"train.dtype": "bfloat16"},
    ],
    ids=str,
)
def test_another_experiment_is_refused_and_changes_nothing(run, change):
    before = contents(run)
    with pytest.raises(oxjax.UserError, match=f"with {next(iter(change))}=.*another --workdir.*`oxjax train"):
        train(run, change)
    assert contents(run) == before


def test_other_hardware_and_other_logging_are_the_same_run():
    other = {"train.batch_size": 2, "train.grad_accum": 2, "train.remat": True, "train.dtype": "float16"}
    other |= {"mesh.data": 2, "eval.every": 3, "train.max_steps": 99, "optim.muon_lr": 1}  # No weight takes Muon.
    assert identity.recipe_changes(tiny(SMALLEST), tiny(SMALLEST | other)) == []


def test_the_refusals_command_changes_the_run_and_the_card_says_when(run, cli):
    refusal = cli("train", *FLAGS, "--workdir", run, "--config.schedule.stable_until=1", status=2).err
    command = shlex.split(refusal.partition("use `oxjax ")[2].rpartition("`")[0])
    cli(*command, "--max-steps", 22)
    card = (run / "export/README.md").read_text("utf-8")
    assert "- After step 20, schedule.stable_until went from 0.6 to 1.0\n" in card
    assert "- After step 20, train.max_steps went from 20 to 22\n" in card
    cli("pack", run, "-c", 20)
    meta = json.loads((run / "export/training_meta.json").read_bytes())
    assert (meta["changes"], meta["recipe"]["schedule"]["stable_until"]) == ([], 0.6)
    with pytest.raises(oxjax.UserError, match="loss_terms"):
        oxjax.train(oxjax.load_config(run), loss_terms={"new": print})


def kept(first, second, progress=None):
    """Returns what a run that `first` began keeps of its own when `second` resumes it."""
    if progress is None:
        identity.record_source(progress := Progress("", None), first)
    return kept_on_resume(identity.as_stated(second(), progress), first, same_machine=True)


def test_a_file_that_lacks_a_line_means_the_default(tmp_path):
    (a := tmp_path / "a.yaml").write_text("optim: {adamw_lr: 0.5}")
    (b := tmp_path / "b.yaml").write_text("log: {every: 1}")
    assert kept(oxjax.load_config(a, {"loss.z_loss": 1}), lambda: oxjax.load_config(b)) == {"loss.z_loss": 1}


@pytest.mark.parametrize("upgraded", [False, True])
def test_a_preset_changes_by_the_users_edit_unless_oxjax_has_changed_too(upgraded, tmp_path, monkeypatch):
    path = Path(shutil.copy(ROOT / "configs/nano.py", tmp_path))
    monkeypatch.setattr(config_loader, "presets", lambda: {"nano": path})

    def edited():
        path.write_text(path.read_text().replace("muon_ns_steps = 3", "adamw_wd = 0.5"))
        if upgraded:
            monkeypatch.setattr(identity, "__version__", "99")
        return oxjax.load_config("nano")

    own = {"optim.muon_ns_steps": 3, "optim.adamw_wd": 0} if upgraded else {}
    assert kept(oxjax.load_config("nano", {"loss.z_loss": 1}), edited) == own | {"loss.z_loss": 1}


def test_a_run_of_the_first_release_is_continued_only_by_its_own_preset():
    old = updated(oxjax.load_config("llama_124m"), {"model.residual_dtype": "float32"})
    assert kept(old, lambda: oxjax.load_config("llama_124m"), Progress("", None)) == {"model.residual_dtype": "float32"}
    theirs = kept(old, lambda: oxjax.load_config("nano"), Progress("", None))
    assert not theirs.keys() & {"model.hidden_size", "model.pattern", "optim.adamw_lr", "train.batch_size"}


def test_a_run_from_a_model_refuses_a_change_to_that_model(calm, tmp_path, cli):
    cli("train", *FLAGS, "--from", calm, "--workdir", tmp_path, "--config.train.max_steps=1")
    for config in ([tmp_path], [*FLAGS, "--workdir", tmp_path]):
        refusal = cli("train", *config, "--config.model.gqa.rope_theta=5", status=2).err
        assert "holds a run with model.gqa.rope_theta=10000.0, not 5.0" in refusal


@pytest.mark.parametrize(
    ("given", "name", "adamw", "muon"),
    [
        ({}, "adamw", 1e-4, None),
        ({"model.hidden_size": 2048}, "adamw", 2e-5, None),
        ({"optim.adamw_lr": 0.003}, "adamw", 0.003, None),
        ({"optim.adamw_lr": 0.003, "optim.muon_lr": 0.003}, "adamw", 0.003, None),
        ({"optim.name": "muon"}, "muon", 1e-4, 5e-4),
        ({"optim.muon_variant": "moonlight"}, "muon", 1e-4, 1e-4),
        ({"optim.muon_lr": 0.01}, "muon", 1e-4, 0.01),
        ({"init.state": True}, "muon", 0.02, 0.02),
    ],
    ids=str,
)
def test_trained_weights_get_fine_tunings_settings_unless_the_user_has_others(given, name, adamw, muon):
    config = oxjax.load_config("nano", given | {"model.vocab_size": 512})
    optim = for_trained_weights(config, config.model).optim
    assert (optim.name, optim.adamw_rate) == (name, adamw)
    assert muon is None or optim.muon_rate == pytest.approx(muon)


def test_a_presets_own_file_is_no_choice_of_learning_rate():
    config = oxjax.load_config(ROOT / "configs" / "llama_124m.py", {"model.vocab_size": 512})
    optim = for_trained_weights(config, config.model).optim
    assert (optim.name, optim.adamw_rate) == ("adamw", 7e-5)


def test_trained_weights_keep_the_settings_that_their_shapes_do_not_show():
    theirs = oxjax.load_config(
        "tiny", {"model.vocab_size": 512, "model.gqa.rope_theta": 5, "model.norm_eps": 0.1}
    ).model
    model = for_trained_weights(oxjax.load_config("tiny", {"model.norm_eps": 0.2}), theirs).model
    assert model == replace(theirs, vocab_size=None, norm_eps=0.2)


@pytest.mark.slow
def test_an_extension_warms_up_keeps_the_old_end_and_resumes_bit_for_bit(run, tmp_path, monkeypatch):
    longer, stopped = {"train.max_steps": 60, "checkpoint.every": 15}, shutil.copytree(run, tmp_path / "stopped")
    branch = train(tmp_path / "branch", longer | {"init.path": run, "init.state": True}).workdir
    train(run, longer)
    lrs = [record["learning_rate"] for record in records(run, "loss")]
    assert lrs[19:31] == pytest.approx([0.0025 + 0.00175 * n for n in range(11)] + [0.02])
    assert [record["learning_rate"] for record in records(branch, "loss")] == lrs[20:]
    assert {20, 60} < set(saved_steps(run / "checkpoints"))
    at_step(monkeypatch, 24, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        train(stopped, longer)
    train(stopped, longer)
    assert outcome(stopped) == outcome(run)


def validating(monkeypatch, losses):
    """The validation loss at each step is given."""

    def score(self, *_):
        return Evaluation(losses.get(self.progress.step, 9.0), 1.0, None, 1), {}

    monkeypatch.setattr(loop.Loop, "_score", score)


@pytest.mark.parametrize(("last", "step"), [(2.03, 6), (2.1, 2)])
def test_the_model_is_the_best_checkpoint_if_the_last_is_clearly_worse(last, step, tmp_path, monkeypatch, cli):
    validating(monkeypatch, {2: 2.0, 4: 3.0, 6: last})
    command = ["train", *FLAGS, "--workdir", tmp_path, "--config.train.max_steps=6", "--eval-every", 2]
    for _ in range(2):  # The second finds the run finished, and its export missing.
        shutil.rmtree(tmp_path / "export", ignore_errors=True)
        said = cli(*command).out
        assert ("are the best checkpoint: step 2, with validation loss 2.000" in said) == (step == 2)
        assert_close(*(oxjax.load_model(*x).params for x in ([tmp_path / "export"], [tmp_path])), 0)
        assert oxjax.load_model(tmp_path / "export").step == oxjax.load_model(tmp_path).step == step
    assert_close(oxjax.load_model(tmp_path).params, oxjax.load_model(tmp_path, checkpoint=step).params, 0)
    assert oxjax.load_model(tmp_path, checkpoint="latest").step == 6
    assert f"Packed step {step} " in cli("pack", tmp_path, typed="\n").err


@pytest.mark.slow
def test_early_stopping_counts_across_a_resume_and_can_be_lifted(calm, tmp_path, monkeypatch):
    validating(monkeypatch, {2: 3.0, 4: 3.1, 6: 2.0, 8: 1.95, 10: 1.96})
    settings = {"eval.every": 2, "eval.patience": 2, "eval.min_delta": 0.1}
    at_step(monkeypatch, 9, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, settings)
    for steps in (1, 0):
        result = train(tmp_path, settings)
        assert (result.step, result.steps_taken, result.stopped_early, result.model_step) == (10, steps, True, 8)
    assert RunFolder(tmp_path).find("final").step == 10 and oxjax.load_model(tmp_path / "export").step == 8
    assert not train(tmp_path, settings | {"eval.patience": None}).stopped_early
    assert outcome(tmp_path)["state"] == outcome(calm)["state"]


def test_another_models_export_is_replaced_only_by_force(run, tmp_path, cli):
    other, folder = ROOT / "tests/stored/v1/run", tmp_path / "model"
    shutil.copytree(other.with_name("export"), folder)  # Of the first release, which stored no id.
    (folder / "README.md").write_text("About the other model")
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    assert "holds another model" in cli("pack", run, "-o", folder, status=2).err
    assert contents(folder) == before
    cli("pack", other, "-o", folder)
    with pytest.raises(oxjax.UserError, match="holds another model"):
        oxjax.export(oxjax.load_model(run / "export"), folder)
    cli("pack", run, "-o", folder, "--force")
    cli("pack", run)
    assert contents(folder) == contents(run / "export") | {Path("notes.txt"): b"mine"}
    cli("pack", run, "-c", 15, "-o", folder)

    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_version": "5"}))  # It has fine-tuned it.
    assert "holds another model" in cli("pack", run, "-o", folder, status=2).err


def test_another_models_repository_is_replaced_only_by_force(run, hub, tmp_path, cli):
    cli("push", run, "--repo", "me/model", "-y")
    before = dict(hub.files("me/model"))
    with pytest.raises(oxjax.UserError, match="holds another model"):
        train(tmp_path / "new", {"hub.repo": "me/model", "hub.push": True})
    other = ["push", ROOT / "tests/stored/v1/export", "--repo", "me/model", "-y"]
    assert "holds another model" in cli(*other, status=2).err
    assert hub.files("me/model") == before and not (tmp_path / "new").exists()
    cli(*other, "--force")
    assert hub.files("me/model")["model.safetensors"] == (other[1] / "model.safetensors").read_bytes()

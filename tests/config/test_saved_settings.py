"""A resumed run keeps its own settings where the user sets none, so that defaults and presets can change."""

import dataclasses
import json
from pathlib import Path

import pytest

from oxjax import Config, config_loader, load_config
from oxjax.config.load import kept_on_resume, save_config, updated
from oxjax.main import main
from tests.config.samples import OLEANDER, OXIDIZR, write
from tests.helpers import TINY, prose, records


def python_config(body, preset=""):
    lines = ["from oxjax import default_config", "def get_config():", f"  config = default_config({preset!r})"]
    return "\n".join([*lines, f"  {body}", "  return config"])


@pytest.fixture
def release(monkeypatch):
    """Installs the preset `wee`, as some release of oxjax might have it."""
    path = Path("wee.py").absolute()
    monkeypatch.setattr(config_loader, "presets", lambda: {"wee": path, "other": Path("other.py").absolute()})
    small = "config.model.update(num_layers=1, pattern=('gqa',)); config.sample.max_tokens = 0"
    return lambda body: path.write_text(TINY.read_text().replace("return config", f"{small}; {body}; return config"))


@pytest.mark.slow
def test_a_run_outlives_its_preset(release, capsys, monkeypatch):
    def train(*flags, status=0):
        assert main(["train", "wee", *flags]) == status
        return "".join(capsys.readouterr())

    def saved():
        return json.loads(Path("runs/wee/config.json").read_text())

    Path("text.txt").write_text(prose(300))
    release("pass")
    train("--data", "text.txt", "--tokenizer", "bytes", "--max-steps", "2", "--config.optim.adamw_lr=0.005")
    first = saved()
    assert "already finished, at step 2" in train()

    release("config.model.update(hidden_size=48, residual_dtype='auto'); config.train.seq_len = 16")
    assert "with model.hidden_size=32, not 48" in train("--max-steps", "3", status=2)  # As yet, it is the user's edit.
    monkeypatch.setattr("oxjax.training.identity.__version__", "99")
    shown = train("--max-steps", "3")
    assert "keeps its own model.hidden_size=32, model.residual_dtype='float32'" in shown
    assert saved() == first | {"train": first["train"] | {"max_steps": 3}}
    assert [record["step"] for record in records("runs/wee", "loss")] == [1, 2, 3]
    assert "with train.seq_len=32, not 16" in train("--seq-len", "16", status=2)
    assert "model.residual_dtype='float32', not 'auto'" in train("--config.model.residual_dtype=auto", status=2)


@pytest.mark.slow
def test_another_preset_does_not_continue_the_run(release, capsys):
    release("pass")
    Path("other.py").write_text(python_config("config.model.hidden_size = 48", "wee"))
    Path("mine.py").write_text(python_config("pass", "other"))
    Path("text.txt").write_text(prose(300))
    flags = ["--workdir", "run", "--data", "text.txt", "--tokenizer", "bytes", "--max-steps", "1"]
    assert main(["train", "wee", *flags]) == 0
    for config in ("other", "mine.py"):
        assert main(["train", config, *flags]) == 2
        assert "with model.hidden_size=32, not 48" in capsys.readouterr().err
    assert main(["train", "run"]) == 0


def test_a_section_that_a_foreign_file_switches_off_is_not_kept():
    saved = load_config(write(OLEANDER, {"tst": {"enabled": True, "bag_size": 4}}))
    config = load_config(write(OLEANDER, {"tst": {"enabled": False, "bag_size": 4}}))
    assert updated(config, kept_on_resume(config, saved, same_machine=True)).tst.bag_size == 1


def test_a_users_file_sets_what_it_assigns_even_to_the_presets_value(release):
    release("config.optim.update(muon_wd=0.1, adamw_wd=0.1, muon_ns_steps=3)")
    Path("mine.py").write_text(python_config("config.optim.muon_wd = 0.1; config.optim.update(adamw_wd=0.1)", "wee"))
    config = load_config("mine.py")
    saved = updated(config, {"optim.muon_wd": 0.2, "optim.adamw_wd": 0.2, "optim.muon_ns_steps": 4, "log.every": 7})
    assert kept_on_resume(config, saved, same_machine=True) == {"optim.muon_ns_steps": 4, "log.every": 7}


def test_a_json_or_foreign_file_sets_only_what_it_names_or_implies():
    for path in (write({"log": {"every": 1}}, name="mine.json"), write(OXIDIZR)):
        config = load_config(path)
        saved = updated(config, {"log.every": 7, "sample.top_k": 3})
        assert kept_on_resume(config, saved, same_machine=True) == {"sample.top_k": 3}


@pytest.mark.parametrize(
    ("before", "now", "kept"),
    [
        ({"train.max_minutes": 5}, {}, {"train.max_steps": None, "train.max_minutes": 5}),
        ({"train.max_minutes": 5}, {"train.max_steps": 9}, {}),
        ({"schedule.warmup_fraction": 0.1}, {"schedule.warmup_steps": 5}, {}),
        ({"train.batch_size": 16}, {"train.batch_per_device": True}, {}),
        ({"hub.repo": "a/b", "hub.push": True, "log.wandb_project": "p"}, {}, {}),
        ({"mesh.fsdp": 2, "kernels": "pallas", "train.micro_batch_size": 1, "diloco.reset_support": True}, {}, {}),
    ],
)
def test_what_a_flag_that_is_left_out_means(before, now, kept):
    assert kept_on_resume(load_config("nano", now), load_config("nano", before), same_machine=True) == kept


def test_a_checkpoint_from_the_hub_names_no_file_here():
    saved = load_config("nano", {"data.paths": "/home/a/books", "data.prepared": "/home/a/shards", "data.seed": 3})
    assert kept_on_resume(load_config("nano"), saved, same_machine=False) == {"data.seed": 3}


def test_python_sets_what_it_replaces_or_constructs():
    config, saved = load_config("nano"), load_config("nano", {"log.every": 7, "sample.top_k": 3})
    replaced = dataclasses.replace(config, log=dataclasses.replace(config.log, every=2))
    assert kept_on_resume(replaced, saved, same_machine=True) == {"sample.top_k": 3}
    assert kept_on_resume(Config(), saved, same_machine=True) == {}


def test_a_saved_config_cannot_have_python_run(capsys):
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/code.py").write_text("open('ran', 'w').close()")
    save_config(load_config("nano", {"init.path": "run/code.py", "init.architecture": True}), Path("run/config.json"))

    def refused(*words):
        return main(words) == 2 and "would be run" in capsys.readouterr().err

    assert refused("train", "run")
    Path("run/checkpoints/1").mkdir()
    assert load_config("run").init.path == "run/code.py"  # It can resume, which does not open that file.
    assert refused("train", "run", "--workdir", "new")
    assert refused("preprocess", "run")
    assert not Path("ran").exists()

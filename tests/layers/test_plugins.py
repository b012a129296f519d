"""Layers of a user's own: the file in docs/extending.md, mistakes in such a file, and a new file in the package."""

import contextlib
import json
import operator
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import oxjax
from oxjax import UserError, layers
from oxjax.config import plugins
from oxjax.main import main
from oxjax.model.decoder import Model
from oxjax.runtime.child import Child
from tests.helpers import ROOT, TINY, records
from tests.manual.pages import blocks

(SOURCE,) = (block.text for block in blocks(ROOT / "docs" / "extending.md") if block.text.startswith("# my_model.py"))
SMALL = {"heads": 2, "head_dim": 8}
OVERRIDES = {"model.pattern": "retention+relu2", "model.num_layers": 1, "model.retention.head_dim": 8}
FLAGS = [f"--config.{name}={value}" for name, value in OVERRIDES.items()]


def forget():
    for kind in ("retention", "relu2"):
        plugins.REGISTERED.pop(kind, None)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_model.py").write_text(SOURCE, "utf-8")


def load(old="", new=""):
    assert old in SOURCE
    Path("my_model.py").write_text(SOURCE.replace(old, new), "utf-8")
    plugins.load_plugin("my_model.py")


@pytest.mark.slow
def test_a_plugin_trains_resumes_generates_and_exports_and_is_never_imported_unasked(text_file, capsys):
    def run(*words, plugin=True):
        forget()
        status = main([*map(str, words), *(["--plugin", "my_model.py"] if plugin else [])])
        out, err = capsys.readouterr()
        assert status == (0 if plugin else 2), err
        return out if plugin else err

    run("train", TINY, *FLAGS, "--data", text_file, "--workdir=run", "--max-steps=2")
    assert json.loads(Path("run/config.json").read_text())["model"]["retention"] == {"heads": 4, "head_dim": 8}
    assert f"--plugin {Path('my_model.py').resolve()}" in run("train", "run", "--max-steps=3")
    assert [record["step"] for record in records(Path("run"), "loss")] == [1, 2, 3]
    run("pack", "run", "--output=export")
    run("report", "run")
    greedy = ["--prompt=The", "--temperature=0", "--max-tokens=4"]
    assert run("generate", "export", *greedy) == run("generate", "run", *greedy) != ""
    assert json.loads(run("info", "export", "--json"))["layer_types"] == ["retention"]

    config, card = json.loads(Path("export/config.json").read_text()), Path("export/README.md").read_text("utf-8")
    assert config["oxjax"]["requires"] == {"relu2": "my_model.py", "retention": "my_model.py"}
    assert not config.keys() & {"architectures", "auto_map"} and not list(Path("export").glob("*.py"))
    assert "| Gated linear attention | `heads=4`, `head_dim=8` |" in card and "--plugin my_model.py" in card
    assert "transformers" not in card

    shutil.copy("my_model.py", "export")
    for words in (("generate", "export"), ("generate", "run"), ("info", "export"), ("train", "run")):
        assert "--plugin FILE_OR_MODULE" in run(*words, plugin=False)
        assert "retention" not in plugins.REGISTERED
    assert main(["train", "run", "--plugin=my_model.py", "--max-steps=4", "--config.model.retention.heads=2"]) == 2
    assert "model.retention.heads" in capsys.readouterr().err


def test_a_section_is_checked_and_is_stored_only_if_it_is_used(caplog):
    load("from dataclasses", "from __future__ import annotations\nfrom dataclasses")
    assert oxjax.load_config("my_model.py").model.retention.heads == 2
    with pytest.raises(UserError, match=r"model\.retention\.heads=0 must be at least 1"):
        oxjax.load_config("my_model.py", {"model.retention.heads": "0"})
    with pytest.raises(UserError, match=r"did you mean model\.retention\.heads"):
        oxjax.load_config("my_model.py", {"model.retention.haeds": 1})
    with pytest.raises(UserError, match=r"write mixer or mixer\+feed-forward"):
        oxjax.load_config("my_model.py", {"model.pattern": "relu2+retention"})
    unused = oxjax.load_config("my_model.py", {"model.pattern": "gqa", "model.retention.heads": 3})
    assert type(unused.model) is type(oxjax.Config().model)
    assert "no layer is retention" in caplog.text


def test_its_operations_are_found_and_a_child_process_rebuilds_its_config():
    load()
    config = oxjax.load_config(TINY, OVERRIDES | {"model.vocab_size": 8})
    assert Model(config.model).operations == ("residual_norm", "ssd", "cross_entropy")
    with contextlib.closing(Child({}, int)) as child:
        assert child.call(operator.attrgetter("model.retention.head_dim"), config, seconds=120) == 8


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"retention", R', '"gqa", R', "oxjax uses the name model.gqa itself"),
        ('"retention", R', '"hidden_size", R', "oxjax uses the name model.hidden_size itself"),
        ('"relu2", R', '"retention", R', "retention is already the name of Retention"),
        ('"retention", R', '"a+b", R', "must be lower-case letters"),
        ("frozen=True", "", r"must be a @dataclass\(frozen=True\)"),
        ("Count = 4", "Count", "needs a default for heads"),
        ("def init_cache", "def empty_cache", "Retention must define init_cache"),
        ("(layers.Mixer)", "(nn.Module)", "must be a subclass of Mixer or FeedForward"),
    ],
)
def test_a_wrong_registration_is_explained(old, new, message):
    with pytest.raises(UserError, match=rf"my_model.py, line \d+: .*{message}"):
        load(old, new)


@pytest.mark.parametrize("returned", ["y", "y, cache"])
def test_a_mixer_that_returns_too_little_is_told_what_to_return(returned):
    load("return y, ctx, None if cache is None else state", f"return {returned}")
    with pytest.raises(UserError, match=r"retention must return \(y, ctx, cache\)"):
        layers.check_contract("retention", SMALL)


def test_flax_parameters_and_missing_plugins_are_explained(capsys):
    load('layers.Linear(self.cfg.width, ("mlp", "embed"), init, name="up_proj")', "nn.Dense(4)")
    with pytest.raises(UserError, match=r"declare its weights with oxjax\.layers\.Linear"):
        layers.check_contract("relu2")
    for name, message in (("absent.py", "there is no such file"), ("absent", "No module named 'absent'")):
        assert main(["info", "nano", "--plugin", name]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("        y, state =", "        q += q.mean(1, keepdims=True)\n        y, state =", "is not causal"),
        ("q, ctx.documents", "q, 0 * ctx.documents", "leaks across documents"),
        ("jnp.zeros((batch,", "jnp.ones((batch,", "must start its recurrent state as zeros"),
        ("(batch, self.cfg.heads,", "(batch, capacity,", "in a KVCache"),
        pytest.param("ctx.resume(cache)", "cache", "outputs with a cache", marks=pytest.mark.slow),
        pytest.param("v *= ctx.real[..., None, None]", "pass", "change with padding", marks=pytest.mark.slow),
    ],
)
def test_the_contract_catches_a_broken_mixer(old, new, message):
    load(old, new)
    with pytest.raises(AssertionError, match=message):
        layers.check_contract("retention", SMALL, dtypes=["float32"])


def test_the_contract_catches_a_feed_forward_part_that_mixes_tokens():
    load("jax.nn.relu(hidden)", "hidden.cumsum(1)")
    with pytest.raises(AssertionError, match="relu2 leaks across documents"):
        layers.check_contract("relu2", {"width": 8})


NEW_MIXER = """
from dataclasses import dataclass
import flax.linen as nn
from oxjax.model.params import constant, param
from oxjax.model.registry import Mixer, register

@dataclass(frozen=True)
class ScaleConfig:
    factor: float = 1.0

@register("scale", ScaleConfig, title="Scale")
class Scale(Mixer):
    @nn.compact
    def __call__(self, x, ctx, cache):
        return (self.cfg.factor * x * param(self, "gain", x.shape[-1:], init=constant(1))).astype(x.dtype), ctx, cache

    def init_cache(self, batch, capacity, dtype):
        return None
"""
NEW_TWIN = """
from torch import nn
from .layers_oxjax import filled

class Twin(nn.Module):
    def __init__(self, model, first):
        super().__init__()
        self.factor, self.gain = model.scale.factor, filled(1, model.hidden_size)

    def forward(self, x, ctx, cache):
        return self.factor * x * self.gain, ctx
"""
USE = """
import importlib.util, sys, numpy as np, oxjax
oxjax.default_config("nano").model.scale.factor = 2
assert "jax" not in sys.modules
config = oxjax.load_config("nano", {"model.pattern": "scale", "model.scale.factor": "3", "model.vocab_size": 8})
from oxjax.model.decoder import Model
model, rng = Model(config.model), np.random.default_rng(0)
params = {name: rng.normal(size=w.shape).astype("float32") for name, w in model.weights.items()}
trained = oxjax.TrainedModel(model, params, None, 8, True, 1)
folder = oxjax.export(trained, "export", dtype="float32")
assert oxjax.load_model(folder).model.cfg.scale.factor == 3
assert "from .scale_oxjax import" in (folder / "modeling_oxjax.py").read_text()
if importlib.util.find_spec("torch"):
    from oxjax.formats.verify import verify
    verify(trained, folder, config.export)
"""


@pytest.mark.slow
@pytest.mark.parametrize("side", ["jax", pytest.param("torch", marks=pytest.mark.torch)])
def test_a_new_mixer_in_the_package_needs_only_its_file_and_its_twin(side, monkeypatch):
    if side == "torch":
        pytest.importorskip("torch")
    for name in ("oxjax", "configs"):
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("__pycache__"))
    Path("oxjax/model/mixers/scale.py").write_text(NEW_MIXER)
    Path("oxjax/formats/pytorch/scale_oxjax.py").write_text(NEW_TWIN)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("HF_MODULES_CACHE", str(Path("modules").resolve()))
    done = subprocess.run([sys.executable, "-c", USE], capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr

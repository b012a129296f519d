"""The other trainers' own example files, as they are."""

import dataclasses
import json
import math

import numpy as np
import pytest

from oxjax import load_config
from oxjax.config.schema import ExportConfig
from oxjax.config_loader import Source
from oxjax.data.corpus import prepare_corpus
from tests.config.samples import KRILL, OXIDIZR, assert_fields, write
from tests.helpers import oxjax_cli, shared

HYBRID = ("mamba2", "mamba2", "mamba2", "mla+moe")
EXPECTED = {
    "oxidizr/nano-start.yaml": {"model.pattern": HYBRID, "model.mla.head_dim": 32, "checkpoint.keep": 3},
    "oxidizr/nano.yaml": {"model.pattern": HYBRID, "model.num_layers": 8, "model.moe.width": 1536},
    "oxidizr/nano_mamba2.yaml": {"model.pattern": ("mamba2",), "model.mamba2.heads": 48},
    "oxidizr/nano_mamba3.yaml": {"model.pattern": ("mamba3",), "model.mamba3.heads": 48, "model.mamba3.conv_size": 0},
    "krill/llama-pico-1k.yaml": {"model.gqa.head_dim": 4, "optim.muon_lr": 0.001, "train.batch_size": 2048},
    "krill/qwen-pico-1k.yaml": {"model.gqa.head_dim": 128, "model.hidden_size": 16},
    "krill/qwen-micro-1k.yaml": {"model.hidden_size": 256, "optim.muon_variant": "moonlight"},
    "oleander.json": {"model.num_layers": 28, "model.attn_res_block": 8, "data.val_tokens": 2048 * 1024}
    | {"eval.max_tokens": 2048 * 1024, "train.grad_accum": 16, "checkpoint.cpt": True, "log.every": 20}
    | {"export.model_name": "Oleander-150M", "export.license": "apache-2.0", "export.arch_name": "OleanderForCausalLM"},
}


def test_every_file_loads():
    folder = shared("configs")
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.*") if path.suffix != ".md"}
    assert found.keys() == EXPECTED.keys()
    for name, path in found.items():
        assert_fields(load_config(path), EXPECTED[name])


@pytest.mark.slow
def test_a_vocabulary_may_lack_the_special_tokens_that_splintr_has_added_since():
    pytest.importorskip("splintr")
    config = load_config(write(OXIDIZR, {"model.tokenizer_vocab": "cl100k_base", "model.vocab_size": 100_315}))
    tokenizer = prepare_corpus(config).tokenizer
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.encode("Hello world")) == (100_315, 100_257, [9906, 1917])


def test_oleanders_preset_is_the_published_run():
    path = shared("configs", "oleander.json")
    same = {"data.paths": "random", "tokenizer.path": None, "workdir": "w", "hub.repo": "me/x", "hub.private": True}
    preset, published = load_config(write({"preset": "full"}), same), load_config(path, same)
    assert preset == dataclasses.replace(published, export=ExportConfig())
    assert [notice.partition(": ")[2][:12] for notice in Source(path).load({}).notices()] == [
        "compile.mode",
        "hf.output_re",
    ]


def test_oleanders_parameters(cli):
    assert json.loads(cli("info", shared("configs", "oleander.json"), "--json").out)["parameters"] == 147_652_553


@pytest.mark.parametrize(
    ("arch", "preset", "parameters"),
    [
        ("llama", "pico", 520_272),
        ("llama", "micro", 19_994_880),
        ("llama", "small", 186_524_928),
        ("qwen3", "pico", 584_272),
        ("qwen3", "micro", 22_357_248),
        ("qwen3", "small", 228_999_168),
    ],
)
def test_krills_parameters(cli, arch, preset, parameters):
    path = write(KRILL, {"train.arch": arch, "train.model_config_name": preset})
    assert json.loads(cli("info", path, "--json").out)["parameters"] == parameters


@pytest.mark.slow
@pytest.mark.exhaustive
def test_nano_start_learns(tmp_path):
    rng = np.random.default_rng(0)
    np.tile(rng.integers(100_315, size=50), 130).astype("<u4").tofile(tmp_path / "tokens.bin")
    done = oxjax_cli(
        "train", "-f", shared("configs", "oxidizr", "nano-start.yaml"), "-d", tmp_path / "tokens.bin",
        "--max-steps", 41, "--headless", "--workdir", tmp_path / "run",
        env={"XLA_FLAGS": ""},  # Unlike the other tests, this one is mostly arithmetic.
    )  # fmt: skip
    losses = {line["step"]: line["loss"] for line in map(json.loads, done.stdout.splitlines()) if "loss" in line}
    assert list(losses) == [1, 21, 41]
    assert losses[1] == pytest.approx(math.log(100_315), abs=0.2)
    assert losses[41] < math.log(50)  # What the tokens' frequencies alone would give.

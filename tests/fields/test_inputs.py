"""Fields of the data, the tokenizer, the devices and the benchmark that no other test would miss."""

import contextlib
import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from oxjax.config.schema import DataConfig
from oxjax.data import loader
from oxjax.data.corpus import prepare_corpus
from oxjax.model.sharding import chosen_devices, make_mesh
from oxjax.tools import bench
from oxjax.training.plan import Plan, lay_out
from tests.config.conftest import in_empty_folder  # noqa: F401
from tests.data.samples import corpus_of, json_lines, read, write
from tests.diloco.test_protocol import eventually
from tests.helpers import tiny
from tests.runs.helpers import SMALLEST


def tokenizer_of(**settings):
    text = write("a.txt", " ".join(map("".join, itertools.permutations("abcdefghi", 4))))
    return prepare_corpus(tiny({"data.paths": [text]} | {f"tokenizer.{k}": x for k, x in settings.items()})).tokenizer


@pytest.mark.parametrize(("kind", "size", "nfkc"), [("sentencepiece", 512, True), ("byte_bpe", 530, False)])
def test_a_new_tokenizer_has_its_kind_size_and_normalisation(kind, size, nfkc):
    tokenizer = tokenizer_of(kind=kind, vocab_size=size, nfkc=nfkc)
    assert ("tokenizer.model" in tokenizer.codec.files()) == (kind == "sentencepiece")
    assert tokenizer.vocab_size == size
    other = tokenizer_of(kind=kind, vocab_size=size, nfkc=not nfkc)
    texts = [one.decode(one.encode("ﬁve")) for one in (tokenizer, other)]
    assert texts == (["five", "ﬁve"] if nfkc else ["ﬁve", "five"])


def test_each_path_may_name_its_column():
    paths = [write(f"{i}.jsonl", f'{{"text": "t{i}", "title": "h{i}"}}\n') for i in range(2)]
    assert read(*paths, column=["title", "text"]) == ["h0", "t1"]


@pytest.mark.parametrize("fraction", [0, 0.1, 0.25])
def test_a_share_of_the_tokens_is_held_out(fraction):
    assert (
        corpus_of(write("a.txt", "a" * 999), val_tokens=None, val_fraction=fraction).held_out.num_tokens
        == 1000 * fraction
    )


@pytest.mark.parametrize("streaming", [False, True])
def test_a_streamed_data_set_leaves_no_copy(streaming, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write("set/train.jsonl", json_lines("ab"))
    assert read("set", split="train", streaming=streaming) == ["a", "b"]
    assert bool(list(tmp_path.rglob("*.arrow"))) != streaming


@pytest.mark.parametrize("ahead", [0, 5])
def test_batches_are_prepared_ahead(ahead, monkeypatch):
    rows, made = corpus_of(write("a.txt", "a" * 999)).train, []
    monkeypatch.setattr(loader, "make_batch", lambda *_: made.append(1) or np.zeros(1))
    with contextlib.closing(loader.training_batches(rows, DataConfig(prefetch=ahead), (2, 16))) as batches:
        next(batches)
        eventually(lambda: len(made) > ahead)
    assert len(made) == 1 + ahead


def test_the_mesh_is_made_of_the_chosen_devices():
    mesh = make_mesh(tiny({"mesh.data": None, "mesh.devices": [3, 1]}).mesh)
    assert [device.id for device in mesh.devices.flat] == [3, 1]


def test_the_cpu_can_be_chosen_beside_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda backend=None: [SimpleNamespace(platform=backend or "gpu")])
    found = [chosen_devices(tiny({"mesh.platform": name}).mesh)[0].platform for name in ("auto", "cpu")]
    assert found == ["gpu", "cpu"]


@pytest.mark.parametrize(("warmup", "iters"), [(0, 3), (4, 1)])
def test_a_benchmark_takes_its_warm_up_steps_and_times_the_others(warmup, iters, monkeypatch):
    steps, metrics = [], {"loss": 1.0, "grad_norm": 1.0}
    monkeypatch.setattr(Plan, "compile_step", lambda _: lambda state, *_: (steps.append(1) or state, metrics))
    monkeypatch.setattr(bench, "matmul_ceiling", lambda *_: 1e9)
    facts = bench.bench(lay_out(tiny(SMALLEST | {"bench.warmup": warmup, "bench.iters": iters}), 512))
    assert (len(steps), facts["iters"]) == (warmup + iters, iters)

"""Faults in what outlives a process: the order of the data, tokenizers, checkpoints and exports."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import oxjax
from oxjax.data.corpus import prepare_corpus
from oxjax.data.dataset import make_batch
from oxjax.data.loader import training_batches
from oxjax.evaluation.perplexity import score
from oxjax.files import saved_steps
from oxjax.formats.verify import exact_logits
from oxjax.inference.engine import run_request
from oxjax.inference.request import Request
from oxjax.inference.sampling import Sampler
from oxjax.tokenizer import Tokenizer
from tests.data.samples import corpus_of, write
from tests.exports.twins import OWN, config_of, private_modules
from tests.generation.models import hybrid, of_mixer
from tests.helpers import ROOT, assert_close, tiny
from tests.runs.helpers import FLAGS, free_port, running, train

STEPS = 40
READER = (
    "import json, sys; from tests.pitfalls.test_state import from_each_step as f; print(json.dumps(f(*sys.argv[1:])))"
)
DYING = """
import os, signal, sys, orbax.checkpoint as ocp
from oxjax.main import main
save = ocp.AsyncCheckpointer.save
def dying(self, path, **more):
    if path.name == "10" and os.environ["OXJAX_PROCESS_ID"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    save(self, path, **more)
ocp.AsyncCheckpointer.save = dying
sys.exit(main())
"""


def mixture(paths, first, count, prefetch):
    config = tiny({"data.paths": paths, "data.weights": [2, 1], "data.prefetch": prefetch, "data.val_tokens": 0})
    rows = prepare_corpus(config).train
    with contextlib.closing(training_batches(rows, config.data, (2, 32), 1, 2 * first)) as batches:
        return [next(batches).tokens[:, 0, 0].tolist() for _ in range(count)]


def from_each_step(*paths):
    return [mixture(paths, first, 3, prefetch=4) for first in range(STEPS)]


@pytest.mark.slow
def test_a_new_process_gives_the_same_batches_from_any_step(tmp_path):
    """Each row starts with a token of its own, and the steps read each source over three times."""
    paths = [tmp_path / "a.bin", tmp_path / "b.bin"]
    for path, first, count in zip(paths, (1, 100), (13, 7), strict=True):
        np.arange(first, first + count + 1, dtype="<u4").repeat(32)[:-31].tofile(path)
    want, env = mixture(paths, 0, STEPS + 2, prefetch=0), os.environ | {"PYTHONHASHSEED": "7"}
    done = subprocess.run([sys.executable, "-c", READER, *paths], cwd=ROOT, env=env, capture_output=True, check=True)
    assert json.loads(done.stdout) == [want[first : first + 3] for first in range(STEPS)]
    epochs = np.reshape([row for row in np.ravel(want) if row < 100][:39], (3, 13)).tolist()
    assert len(set(map(tuple, epochs))) == 3 and all(sorted(rows) == list(range(1, 14)) for rows in epochs)


def test_a_checkpoint_refuses_another_tokenizer(tmp_path, text_file):
    settings = {"data.paths": [text_file], "train.max_steps": 1, "sample.max_tokens": 0, "model.vocab_size": 512}
    run = train(tmp_path, settings).workdir
    shutil.rmtree(run / "export")
    with pytest.raises(oxjax.UserError, match="with another tokenizer"):
        train(run, settings | {"train.max_steps": 2, "tokenizer.path": "bytes"})
    (run / "tokenizer.model").unlink()
    Tokenizer.load("bytes").save(run)
    for use in (lambda: oxjax.load_model(run), lambda: train(run, settings | {"train.max_steps": 2})):
        with pytest.raises(oxjax.UserError, match="not the one that the model was trained with"):
            use()


@pytest.mark.xdist_group("generation")
def test_padding_ids_are_never_drawn():
    """A fifth of this model's rows stand for no token, and at this temperature all are about equally likely."""
    model = hybrid()
    request = Request(model, [1], Sampler(temperature=1e3, top_k=0, top_p=1, max_tokens=100, seed=0), bias={256: -1e9})
    list(run_request(model, request))
    assert len(request.answer) == 100 and 240 < max(request.answer) < 256


def test_thirteen_rows_give_one_loss_and_one_count_at_any_batch_size(tmp_path):
    model, lengths = of_mixer("gqa"), np.random.default_rng(0).integers(1, 30, 15)
    text = "|".join("abcdefghij"[n % 10] * n for n in lengths)[:200]
    rows = corpus_of(write(tmp_path / "a.txt", text), separator="|").sources[0].dataset(16)
    batch = make_batch(list(rows), (13, 16))
    hidden = jax.jit(model.model)(model.params, batch.tokens, batch.segment_ids).hidden
    logprobs = np.asarray(jax.nn.log_softmax(model.model.logits(model.params, hidden)))
    nats = -np.take_along_axis(logprobs, batch.targets, -1)[batch.loss_mask > 0]
    for size in (1, 5, 13, 16):
        result = score(model, rows, range(len(rows)), size)
        assert (len(rows), result.tokens, result.loss) == (13, len(nats), pytest.approx(nats.mean(), rel=1e-5))


@pytest.mark.slow
def test_a_peer_that_dies_in_a_save_ends_the_run_and_costs_no_checkpoint(tmp_path):
    place = {"OXJAX_COORDINATOR": f"127.0.0.1:{free_port()}", "OXJAX_NUM_PROCESSES": "2"}
    command = [sys.executable, "-c", DYING, "train", *FLAGS, "--config.mesh.fsdp=2", "--config.data.val_tokens=0"]
    command += ["--config.checkpoint.keep=1", "--workdir", tmp_path]
    with contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(running(*command, env=place | {"OXJAX_PROCESS_ID": i})) for i in "01")
        _, log = first.communicate(timeout=200)  # Orbax by itself would wait for an hour.
        assert second.wait(200) == -signal.SIGKILL
    assert first.returncode and re.search("by peer|task:1", log), log  # Gloo notices first, or else the coordinator.
    assert saved_steps(tmp_path / "checkpoints") == [5] and oxjax.load_model(tmp_path).step == 5


@pytest.mark.torch
@pytest.mark.parametrize("case", ["LlamaForCausalLM", "attention"])
def test_unusual_rotary_settings_survive_training_and_export(case, tmp_path):
    torch = pytest.importorskip("torch")
    settings = {"workdir": tmp_path / "run", "data.paths": "random", "data.val_tokens": 0, "optim.name": "adamw"}
    config = tiny(settings | {"train.max_steps": 10, "checkpoint.every": 0})
    run = oxjax.train(dataclasses.replace(config, model=config_of(case))).workdir
    ids = np.random.default_rng(0).integers(300, size=(2, 150))
    want = exact_logits(oxjax.load_model(run, checkpoint="final", dtype="float32"), ids)
    with private_modules(tmp_path / "modules"):
        auto = sys.modules["transformers"].AutoModelForCausalLM
        theirs = auto.from_pretrained(run / "export", trust_remote_code=case in OWN).requires_grad_(False)
        assert_close(theirs(torch.tensor(ids)).logits, want, 1e-4)

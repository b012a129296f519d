"""The weights that a run starts from stay on the host until its kernels are chosen."""

import shutil

import jax
import numpy as np
import pytest

import oxjax
from oxjax.formats.load import read_model
from oxjax.storage.checkpoint import Damaged
from oxjax.training import plan
from tests.helpers import ROOT, TINY
from tests.importing.folders import llama

STORED = ROOT / "tests/stored/v1"


class Autotuning(Exception):
    pass


@pytest.mark.parametrize("kind", ["export", "checkpoint", "bare"])
def test_no_array_is_on_a_device_when_autotuning_starts(kind, tmp_path, text_file, monkeypatch):
    if kind == "bare":
        (llama(tmp_path / "model") / "config.json").unlink()
    else:
        shutil.copytree(STORED / ("run" if kind == "checkpoint" else kind), tmp_path / "model")
    settings = {"init.path": str(tmp_path / "model"), "init.architecture": True, "data.paths": str(text_file)}
    before = jax.live_arrays()

    def choose(*_, **__):
        raise Autotuning([x.shape for x in jax.live_arrays() if not any(x is old for old in before)])

    monkeypatch.setattr(plan, "choose", choose)
    with pytest.raises(Autotuning) as raised:
        oxjax.train(oxjax.load_config(TINY, settings | {"workdir": tmp_path / "run"}))
    assert raised.value.args == ([],)


def test_a_checkpoint_read_to_the_host_has_the_same_weights_and_is_checked(monkeypatch):
    on_host = read_model(str(STORED / "run"), on_host=True).params
    jax.tree.map(np.testing.assert_array_equal, on_host, oxjax.load_model(STORED / "run").params)

    from orbax.checkpoint import PyTreeCheckpointHandler

    restore = PyTreeCheckpointHandler.restore
    monkeypatch.setattr(PyTreeCheckpointHandler, "restore", lambda *a, **k: jax.tree.map(np.square, restore(*a, **k)))
    with pytest.raises(Damaged, match="fails its checksum"):
        read_model(str(STORED / "run"), on_host=True)

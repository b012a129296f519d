"""A user's mistake gets one line and status 2, before anything compiles and before a run folder exists."""

import numpy as np
import pytest

from oxjax.main import main
from oxjax.training.plan import Plan
from tests.helpers import TINY, oxjax_cli

CASES = {
    "--config.model.hiden_size=3": "unknown field model.hiden_size: did you mean model.hidden_size?",
    "--config.model.gqa.kv_heads=3": "model.gqa.kv_heads=3 must divide heads=4",
    "--config.model.mamba2.groups=3": "model.mamba2.groups=3 must divide heads=4",
    "--batch-size=many": "train.batch_size='many' must be a whole number",
    "--data=absent.txt": "absent.txt does not exist",
    "--data=empty.txt": "empty.txt is empty",
    "--data=empty.bin": "empty.bin is empty",
    "--data=short.txt": "too little text: ",
    "--data=good.bin --config.mesh.data=4 --config.train.batch_per_device --batch-size=8": "takes 32 sequences of 32",
    "--data=repetitive.txt": "too little text: ",
    "--data=beyond.bin": "beyond.bin has the token id 512 at position 999, beyond the vocabulary of 512",
    "--data=good.bin --data=short.txt": "give --tokenizer",
    "--data=good.bin --tokenizer=absent.model": "absent.model is missing",
    "--data=good.bin --config.kernels=pallas": "kernels=pallas cannot run: the Pallas kernels need an NVIDIA GPU",
    "--data=good.bin --config.mesh.tensor=5": "must equal the number of devices",
    "--data=good.bin --config.mesh.data=4 --batch-size=6": "train.batch_size=6 must be a multiple of the 4 devices",
    "--data=good.bin --config.mesh.devices=7": "mesh.devices=[7] must be distinct devices",
    "--data=good.bin --config.init.state=true": "need init.path",
    "--data=good.bin --workdir=.": "would overwrite config.json",
    "--data=good.bin --colour": "unrecognized arguments: --colour",
}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = {
        "empty.txt": "",
        "empty.bin": "",
        "short.txt": "Hello, world.",
        "repetitive.txt": "word " * 40,
        "config.json": "{}",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "checkpoints").mkdir()  # With config.json and metrics.jsonl, as other trainers have them.
    (tmp_path / "metrics.jsonl").touch()
    np.zeros(1000, "<u4").tofile("good.bin")
    np.array([0] * 999 + [512], "<u4").tofile("beyond.bin")
    return tmp_path


@pytest.mark.parametrize("flags", CASES)
def test_mistake(flags, files, capsys, monkeypatch):
    monkeypatch.setattr(Plan, "compile_step", lambda *_: pytest.fail("it compiled"))
    assert main(["train", str(TINY), *flags.split()]) == 2
    out, err = capsys.readouterr()
    (line,) = [line for line in err.splitlines() if line.startswith("oxjax: ")]
    assert CASES[flags] in line
    assert err.endswith(line + "\n")
    assert not out
    assert not (files / "runs").exists()


def test_a_new_process_prints_that_line_and_nothing_else(files):
    done = oxjax_cli("train", "nano", "--data", files / "beyond.bin", "--config.model.vocab_size=300", status=2)
    assert done.stderr.startswith("oxjax: ")
    assert done.stderr.count("\n") == 1

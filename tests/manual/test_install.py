"""What the extras and the Makefile install."""

import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from sentencepiece import sentencepiece_model_pb2

from tests.helpers import ROOT


def test_every_extra_that_names_jax_repeats_its_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    groups = {"required": project["dependencies"], **project["optional-dependencies"]}
    bounds = {name: r.specifier for name, group in groups.items() for r in map(Requirement, group) if r.name == "jax"}
    assert {bound.operator for bound in bounds["required"]} == {">=", "<"}
    assert bounds == dict.fromkeys({"cuda12", "cuda13", "tpu", "aot", *bounds}, bounds["required"])


def test_the_oldest_protobuf_allowed_can_load_sentencepieces_messages():
    """pip keeps an older protobuf that is already installed, as Colab's is."""
    needed = re.search(r"Protobuf Python Version: (\S+)", Path(sentencepiece_model_pb2.__file__).read_text("utf-8"))
    allowed = re.search(r'"protobuf>=([\d.]+)', (ROOT / "pyproject.toml").read_text("utf-8"))
    assert Version(allowed[1]) >= Version(needed[1])


@pytest.mark.parametrize(
    ("gpu", "targets", "installed"),
    [
        ("", ["train", "test", "train", "test"], [".", ".[test]"]),
        ("580.1, 9.0", ["test", "train"], [".[cuda13,test]"]),
        ("550.1, 9.0", ["train"], [".[cuda12]"]),
    ],
)
def test_make_installs_only_what_a_target_needs_and_only_once(gpu, targets, installed, tmp_path):
    (tools := tmp_path / "bin").mkdir()
    for name, script in {"nvidia-smi": f"echo {gpu}", "python": 'echo "$@"'}.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    env = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", "PYTHON": "python"}
    lines = []
    for target in targets:
        command = ["make", "--silent", target, f"VENV={tmp_path}"]
        lines += subprocess.check_output(command, cwd=ROOT, env=env, text=True).splitlines()
    assert [line.split()[-1] for line in lines if line.startswith("-m pip install")] == installed

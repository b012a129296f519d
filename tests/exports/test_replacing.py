"""A folder is replaced whole or not at all, whatever becomes of the process that writes it."""

import subprocess
import sys

import pytest

import oxjax
from oxjax.files import new_folder
from tests.exports.twins import perturbed
from tests.helpers import ROOT

# Dies without unwinding, after so many renamings.
KILLED = """
import os, pathlib, sys
from oxjax.files import new_folder

def rename(source, target, left=[int(sys.argv[2])]):
    if left[0]:
        os.rename(source, target)
    left[0] -= 1
    if left[0] <= 0:
        os._exit(9)

pathlib.Path.rename = rename
with new_folder(pathlib.Path(sys.argv[1])) as draft:
    (draft / "file").write_text("new")
"""


@pytest.mark.parametrize(("renamings", "survivor"), [(0, "old"), (1, "old"), (2, "new")])
def test_the_next_attempt_clears_up_after_a_kill(renamings, survivor, tmp_path):
    (path := tmp_path / "ex[p]ort").mkdir()
    (path / "file").write_text("old")
    (mine := tmp_path / ".ex[p]ort.mine.tmp").touch()
    assert subprocess.run([sys.executable, "-c", KILLED, path, str(renamings)], cwd=ROOT).returncode == 9
    assert len(set(tmp_path.iterdir()) - {path, mine}) == 1
    with new_folder(path) as draft:
        assert (path / "file").read_text() == survivor
        (draft / "file").write_text("newest")
    assert set(tmp_path.iterdir()) == {path, mine} and (path / "file").read_text() == "newest"


def test_of_two_attempts_at_once_the_earlier_fails(tmp_path):
    path = tmp_path / "export"
    with pytest.raises(FileNotFoundError), new_folder(path) as earlier:
        with new_folder(path) as later:
            (later / "whole").touch()
        (earlier / "half").mkdir(parents=True)
    assert list(tmp_path.rglob("*")) == [path, path / "whole"]


def test_an_export_gives_the_folder_that_it_wrote(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert oxjax.export(perturbed("MambaForCausalLM"), "~/model") == tmp_path / "model"

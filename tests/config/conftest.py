import logging
from types import SimpleNamespace

import pytest

import oxjax
from oxjax.main import main


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command line in this process. `train` stops short of training, and gives what it was asked for."""

    def run(*args, status=0):
        result = SimpleNamespace(config=None, resume=None)

        def train(config, *, resume, headless):
            result.config, result.resume = config, resume
            raise KeyboardInterrupt

        monkeypatch.setitem(vars(oxjax), "train", train)
        monkeypatch.setattr(logging.getLogger("oxjax"), "handlers", [])
        found = main([str(arg) for arg in args])
        result.out, result.err = capsys.readouterr()
        assert (0 if result.config else found) == status, result.err
        assert not status or result.err.splitlines()[-1].startswith("oxjax: ")
        return result

    return run

import logging

import pytest

from oxjax.main import main


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys, monkeypatch):
    """The command line in this process."""

    def run(*args, status=0):
        monkeypatch.setattr(logging.getLogger("oxjax"), "handlers", [])
        assert main(list(map(str, args))) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run

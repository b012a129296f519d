import logging

import pytest

from oxjax.main import main
from tests.config.conftest import in_empty_folder  # noqa: F401


@pytest.fixture
def cli(capsys, monkeypatch):
    """The command line in this process."""

    def run(*args, status=0):
        monkeypatch.setattr(logging.getLogger("oxjax"), "handlers", [])
        assert main(list(map(str, args))) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run

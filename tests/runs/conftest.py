import pytest

from tests.runs.helpers import train


@pytest.fixture(scope="session")
def calm(tmp_path_factory):
    """A run that nothing disturbed, with the checkpoints 10, 15 and 20."""
    return train(tmp_path_factory.mktemp("calm")).workdir

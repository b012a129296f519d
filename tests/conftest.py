import gc
import io
import logging
import os
import sys

# Before JAX loads. The tests are all compilation and little arithmetic, so the compiler is told not to try hard.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # Or `datasets` reports each folder that a test loads.

import jax
import pytest

from oxjax.config import plugins
from oxjax.config.model import BUILT_IN
from oxjax.main import main
from tests.helpers import prose
from tests.hub_server import hub  # noqa: F401 (a fixture)

jax.config.update("jax_num_cpu_devices", 4)  # In this process only: commands that tests start see one device.
gc.set_threshold(200_000)  # Tracing makes many objects that last.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest tests go first, and those that share their file's compiled programs go to one worker."""
    items.sort(key=lambda item: not item.get_closest_marker("aot"))
    for item in items:
        shares = item.path.parent.name in ("kernels", "layers") and not item.get_closest_marker("aot")
        if shares and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Empty at the start, and shared by the workers, so that each program is compiled once."""
    base = tmp_path_factory.getbasetemp()
    os.environ["XDG_CACHE_HOME"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


@pytest.fixture
def cli(capsys, monkeypatch):
    """The command line in this process, which saves importing JAX again. With `typed`, it runs on a terminal."""

    def call(*args, status=0, typed=None):
        with monkeypatch.context() as patch:
            patch.setattr(logging.getLogger("oxjax"), "handlers", [])
            if typed is not None:
                patch.setattr(sys, "stdin", io.StringIO(typed))
                for stream in (sys.stdin, sys.stderr):
                    patch.setattr(stream, "isatty", lambda: True)
            assert main(list(map(str, args))) == status, capsys.readouterr().err
        return capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text(prose(6000), encoding="utf-8")
    return path


@pytest.fixture(autouse=True)
def forget_plugins():
    """A layer that one test registers would otherwise be a config section in every later one."""
    yield
    for kind in plugins.REGISTERED.keys() - {*BUILT_IN, *plugins.PACKAGED}:
        del plugins.REGISTERED[kind]

"""The registry of mixers and feed-forward parts, and the loading of a user's code that adds to it.

Nothing here imports JAX until a layer's own module is needed. A name in a config or an export is only ever looked up
among the registered layers and oxjax's own files, so a downloaded folder cannot make oxjax run its code.
"""

import importlib
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from oxjax.errors import UserError

PACKAGED = sorted(path.stem for path in (Path(__file__).parents[1] / "model" / "mixers").glob("[a-z]*.py"))


class Registration(NamedTuple):
    module: type  # The Flax module.
    section: type  # The dataclass of its config section.
    title: str
    is_mixer: bool
    source: str  # The importable module or the file that defines it, or "__main__".


REGISTERED: dict[str, Registration] = {}


def find(kind: str) -> Registration | None:
    """Returns the layer of that name, after importing its file if it is one of oxjax's own mixers."""
    if kind in PACKAGED:
        importlib.import_module(f"oxjax.model.mixers.{kind}")
    return REGISTERED.get(kind)


def known() -> list[str]:
    return list(dict.fromkeys([*PACKAGED, *REGISTERED]))


def load_plugin(name: str) -> None:
    """Runs the Python file or imports the module that `--plugin` names."""
    if name.endswith(".py"):
        if not Path(name).expanduser().is_file():
            raise UserError(f"--plugin {name}: there is no such file")
        run_file(Path(name).expanduser())
        return
    try:
        importlib.import_module(name)
    except Exception as error:
        raise UserError(f"--plugin {name} is no .py file, and cannot be imported: {_describe(error)}") from None


def run_file(path: Path, function: str | None = None) -> Any:
    """Runs a user's Python file, which may import its neighbours. Returns the result of its `function`, if any."""
    folder = str(path.resolve().parent)
    added = folder not in sys.path
    if added:
        sys.path.append(folder)
    try:
        names = runpy.run_path(str(path))
        return names[function]() if function and function in names else None
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{where}: {_describe(error)}") from None
    finally:
        if added:
            sys.path.remove(folder)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"

"""oxjax: from raw text to a trained hybrid language model.

The names here and the command line are the public interface. Everything inside the submodules may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from oxjax.errors import UserError
from oxjax.version import __version__

if TYPE_CHECKING:
    from oxjax.config import Config, default_config, load_config
    from oxjax.evaluation import evaluate
    from oxjax.exports.folder import export
    from oxjax.exports.loading import load_model
    from oxjax.generation import generate
    from oxjax.harness import evaluate_tasks
    from oxjax.training.run import train

__all__ = [
    "Config",
    "UserError",
    "__version__",
    "default_config",
    "evaluate",
    "evaluate_tasks",
    "export",
    "generate",
    "load_config",
    "load_model",
    "train",
]

# Imported at first use, so that `--help` and config mistakes do not wait for JAX.
_HOMES = {
    "Config": "config",
    "default_config": "config",
    "load_config": "config",
    "train": "training.run",
    "load_model": "exports.loading",
    "export": "exports.folder",
    "generate": "generation",
    "evaluate": "evaluation",
    "evaluate_tasks": "harness",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'oxjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"oxjax.{_HOMES[name]}"), name)

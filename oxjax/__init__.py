"""oxjax: from raw text to a trained hybrid language model.

The names in `__all__` and the command line are the public interface. Everything inside the submodules may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from oxjax.errors import UserError
from oxjax.version import __version__

if TYPE_CHECKING:
    from oxjax.config import Config, default_config, load_config
    from oxjax.evaluation import Evaluation, evaluate
    from oxjax.exports.folder import export
    from oxjax.exports.loading import load_model
    from oxjax.generation import generate, stream
    from oxjax.harness import evaluate_tasks
    from oxjax.trained import TrainedModel
    from oxjax.training.run import TrainResult, train
    from oxjax.watching.records import load_metrics

__all__ = [
    "Config",
    "Evaluation",
    "TrainResult",
    "TrainedModel",
    "UserError",
    "__version__",
    "default_config",
    "evaluate",
    "evaluate_tasks",
    "export",
    "generate",
    "load_config",
    "load_metrics",
    "load_model",
    "stream",
    "train",
]

# Imported at first use, so that `--help` and config mistakes do not wait for JAX.
_HOMES = {
    "config": ("Config", "default_config", "load_config"),
    "evaluation": ("Evaluation", "evaluate"),
    "exports.folder": ("export",),
    "exports.loading": ("load_model",),
    "generation": ("generate", "stream"),
    "harness": ("evaluate_tasks",),
    "trained": ("TrainedModel",),
    "training.run": ("TrainResult", "train"),
    "watching.records": ("load_metrics",),
}

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"oxjax.{home}"), name)
        raise AttributeError(f"module 'oxjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

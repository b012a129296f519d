"""oxjax: from raw text to a trained hybrid language model.

The names in `__all__` and the command line are the public interface. Everything inside the submodules may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from oxjax.errors import UserError
from oxjax.version import __version__

if TYPE_CHECKING:
    from oxjax.config.schema import Config
    from oxjax.config_loader import default_config, load_config
    from oxjax.evaluation.perplexity import Evaluation, evaluate
    from oxjax.evaluation.tasks import evaluate_tasks
    from oxjax.formats.export import export
    from oxjax.formats.load import load_model
    from oxjax.inference.generate import generate, stream
    from oxjax.model.trained import TrainedModel
    from oxjax.storage.metrics import load_metrics
    from oxjax.trainer import TrainResult, train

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
    "config_loader": ("default_config", "load_config"),
    "config.schema": ("Config",),
    "evaluation.perplexity": ("Evaluation", "evaluate"),
    "formats.export": ("export",),
    "formats.load": ("load_model",),
    "inference.generate": ("generate", "stream"),
    "evaluation.tasks": ("evaluate_tasks",),
    "model.trained": ("TrainedModel",),
    "trainer": ("TrainResult", "train"),
    "storage.metrics": ("load_metrics",),
}

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"oxjax.{home}"), name)
        raise AttributeError(f"module 'oxjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

"""The schema and its readers. Nothing here imports JAX, so a mistake is reported at once."""

from oxjax.config.loading import default_config, load_config
from oxjax.config.schema import Config

__all__ = ["Config", "default_config", "load_config"]

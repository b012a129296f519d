"""nano with Mamba-3 in place of Mamba-2."""

from ml_collections import ConfigDict

from oxjax import default_config


def get_config() -> ConfigDict:
    config = default_config("nano_mamba3")
    config.model.pattern = ("mamba3", "mamba3", "mamba3", "mla+moe")
    return config

"""nano with Mamba-1 in every layer."""

from ml_collections import ConfigDict

from oxjax import default_config


def get_config() -> ConfigDict:
    config = default_config("nano")
    config.model.pattern = ("mamba1",)
    config.model.mamba1.update(expand=2, state_size=16)
    return config

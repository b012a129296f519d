"""nano with Mamba-2 in every layer."""

from ml_collections import ConfigDict

from oxjax import default_config


def get_config() -> ConfigDict:
    config = default_config("nano")
    config.model.pattern = ("mamba2",)
    config.model.norm_eps = config.model.mamba2.norm_eps  # transformers' Mamba2 has one for all its norms.
    return config

"""nano_mamba3 with four writes and four reads of the state for each token. The state is no larger."""

from ml_collections import ConfigDict

from oxjax import default_config


def get_config() -> ConfigDict:
    config = default_config("nano_mamba3")
    config.model.mamba3.mimo_rank = 4
    return config

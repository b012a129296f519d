"""nano_mamba3 in the MIMO form, of rank 4.

It writes and reads the state four times for each token. The state is no larger.
"""

from ml_collections import ConfigDict

from oxjax import default_config


def get_config() -> ConfigDict:
    config = default_config("nano_mamba3")
    config.model.mamba3.mimo_rank = 4
    return config

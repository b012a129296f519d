"""nano with Mamba-3 in every layer.

It is the SISO form, with rotation and no convolution.
"""

from ml_collections import ConfigDict

from oxjax import default_config


def get_config() -> ConfigDict:
    config = default_config("nano")
    config.model.pattern = ("mamba3",)
    config.model.mamba3.update(heads=12, head_dim=64, state_size=64, mimo_rank=1, rope_fraction=0.5)
    return config

"""small as a Qwen3: heads of size 128, with QK-norm."""

from ml_collections import ConfigDict

from oxjax import default_config


def get_config() -> ConfigDict:
    config = default_config("small")
    config.model.gqa.update(head_dim=128, qk_norm=True)
    config.model.init_std = 0.02
    return config

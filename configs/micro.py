"""A Llama of 20 million parameters, as in the krill trainer."""

from ml_collections import ConfigDict

from oxjax import default_config


def get_config() -> ConfigDict:
    config = default_config("pico")
    config.model.update(hidden_size=256, num_layers=12, init_std=256**-0.5)
    config.model.gqa.update(heads=4, kv_heads=2, head_dim=64)
    config.model.mlp.width = 1024
    config.optim.adamw_lr = 0.001
    return config

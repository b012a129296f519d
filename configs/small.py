"""A Llama of 187 million parameters, for a GPU, as in krill."""

from ml_collections import ConfigDict

from oxjax import default_config


def get_config() -> ConfigDict:
    config = default_config("pico")
    config.model.update(hidden_size=768, num_layers=27, init_std=768**-0.5)
    config.model.gqa.update(heads=12, kv_heads=4, head_dim=64)
    config.model.mlp.width = 1920
    config.train.grad_accum = 8
    config.optim.adamw_lr = 0.001
    return config

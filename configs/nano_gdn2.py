"""nano's size, with Gated DeltaNet-2 and an MLP in each layer."""

from ml_collections import ConfigDict

from oxjax import default_config


def get_config() -> ConfigDict:
    config = default_config("nano")
    config.model.update(num_layers=4, pattern=("gdn2+mlp",))
    config.model.gdn2.update(heads=6, head_dim=64)
    config.model.mlp.width = 1024
    return config

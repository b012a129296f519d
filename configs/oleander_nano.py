"""The Oleander recipe, at a size for two CPU cores."""

from ml_collections import ConfigDict

from oxjax import default_config


def get_config() -> ConfigDict:
    config = default_config("oleander_150m")
    config.tokenizer.vocab_size = 4096

    model = config.model
    model.update(hidden_size=128, num_layers=8)  # Two groups, so that value residual has a layer to act on.
    model.gdn2.update(heads=2, head_dim=64)
    model.gqa.update(heads=2, kv_heads=1)
    model.mlp.width = 384

    config.train.update(seq_len=256, batch_size=4, grad_accum=1, max_steps=200)
    config.tst.bag_size = 4
    config.optim.update(muon_momentum=0.8, muon_ns_steps=3, muon_lr=None, adamw_lr=None)  # For a short run.
    config.schedule.update(warmup_steps=10, stable_until=0.6, decay_shape="linear")
    config.loss.chunk_tokens = None

    config.log.every = 1
    config.eval.update(every=50, max_tokens=16_384)
    config.sample.update(every=100, prompt="The")
    config.checkpoint.every = 50
    return config

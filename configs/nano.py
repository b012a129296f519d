"""A hybrid of Mamba-2, latent attention (MLA) and MoE layers.

Sized to finish in a few minutes on two CPU cores. On a GPU, raise --batch-size and --max-steps.
"""

from ml_collections import ConfigDict

from oxjax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.tokenizer.vocab_size = 4096

    model = config.model
    model.hidden_size = 384
    model.num_layers = 8
    model.pattern = ("mamba2", "mamba2", "mamba2", "mla+moe")
    model.mamba2.update(heads=12, head_dim=64, state_size=64)
    model.mla.update(heads=6, q_latent_dim=192, kv_latent_dim=192, head_dim=64, rotary_dim=16, value_dim=64)
    model.moe.update(experts=4, top_k=2, shared_experts=1, width=384)

    config.train.update(seq_len=256, batch_size=8, max_steps=120)
    # With so few tokens in a step, more iterations would cost more time than they gain.
    config.optim.muon_ns_steps = 3
    config.schedule.warmup_steps = 5

    config.eval.update(every=40, max_tokens=16_384)
    config.sample.every = 40
    config.checkpoint.every = 40
    return config

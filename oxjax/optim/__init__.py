"""The optimiser: clipping, then Muon or AdamW for each weight according to its role."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from oxjax.config.schema import OptimConfig
from oxjax.optim.muon import muon
from oxjax.params import Role, Weight

DECAYED = (Role.MATRIX, Role.EMBEDDING, Role.ROUTER)
SKINNY = 8


def optimizer_of(cfg: OptimConfig, weight: Weight) -> str:
    if weight.role is Role.SELECTION_BIAS:
        return "none"
    if cfg.name != "muon" or weight.role is not Role.MATRIX:
        return "adamw"
    short, long = sorted(weight.shape[-2:])
    return "adamw" if cfg.skinny_to_adamw and long >= SKINNY * short else "muon"


def make_optimizer(cfg: OptimConfig, weights: dict[str, Weight], dtype: DTypeLike) -> optax.GradientTransformation:
    """Gives updates at the peak rates, for the train step to scale by the schedule. `dtype` is the compute type."""

    def clip(grads: Any, _: Any) -> Any:
        if cfg.grad_clip is None:
            return grads
        factor = jnp.minimum(1, cfg.grad_clip / (optax.tree.norm(grads) + 1e-6))
        return jax.tree.map(lambda g: factor * g, grads)

    decays = {name: cfg.decay_everything or weight.role in DECAYED for name, weight in weights.items()}
    optimizers = {
        "adamw": optax.adamw(cfg.adamw_rate, *cfg.adamw_betas, cfg.adamw_eps, weight_decay=cfg.adamw_wd, mask=decays),
        "muon": muon(cfg, dtype),
        "none": optax.set_to_zero(),
    }
    labels = {name: optimizer_of(cfg, weight) for name, weight in weights.items()}
    return optax.chain(optax.stateless(clip), optax.partition(optimizers, labels))

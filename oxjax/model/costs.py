"""A model's size, arithmetic and memory, worked out from its declarations."""

import math

import jax.numpy as jnp

from oxjax.model.decoder import Model
from oxjax.model.params import Role


def parameters(model: Model) -> int:
    return sum(w.size for w in model.weights.values())


def active_parameters(model: Model) -> int:
    """Without the experts that a token does not meet."""
    return round(sum(w.size * w.use for w in model.weights.values()))


def training_flops(model: Model, seq_len: int) -> int:
    """For each token, forward and backward. Recomputation and the optimiser do not count."""
    matrices = sum(w.size * w.use for w in model.weights.values() if w.role in (Role.MATRIX, Role.ROUTER))
    head = model.weights["embed_tokens.weight"].size
    return round(3 * (2 * (matrices + head) + sum(mixer.mixing_flops(seq_len) for mixer in model.mixers)))


def activation_bytes(model: Model) -> int:
    """A rough figure for each token: the backward pass keeps a few copies of what enters and leaves each matrix."""
    widths = sum(
        w.use * math.prod(w.shape[:-2]) * sum(w.shape[-2:]) for w in model.weights.values() if w.role is Role.MATRIX
    )
    kept = 2 * widths * jnp.dtype(model.dtype).itemsize
    return round(
        kept / model.cfg.num_layers + 4 * model.cfg.hidden_size * model.cfg.num_layers if model.remat else kept
    )

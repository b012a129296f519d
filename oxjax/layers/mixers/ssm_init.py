"""The initial weights that recurrent mixers share, from Mamba (arXiv 2312.00752) and Mamba-2 (arXiv 2405.21060)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from oxjax.config.model import ModelConfig
from oxjax.params import Initialiser, uniform


def dt_init(key: Array, shape: tuple[int, ...]) -> Array:
    """softplus⁻¹ of a step size that is log-uniform in [0.001, 0.1]."""
    dt = jnp.exp(jax.random.uniform(key, shape, minval=math.log(0.001), maxval=math.log(0.1)))
    return dt + jnp.log(-jnp.expm1(-dt))


def a_log_init(key: Array, shape: tuple[int, ...]) -> Array:
    return jnp.log(jax.random.uniform(key, shape, minval=1, maxval=16))


def out_proj_init(model: ModelConfig, fan_in: int) -> Initialiser:
    """Smaller in a deeper model, so that the variance of the residual stream does not grow with depth."""
    sublayers = sum(1 + bool(feed_forward) for _, feed_forward in model.blocks)
    return uniform((fan_in * sublayers) ** -0.5)

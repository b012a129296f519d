"""The initial weights that recurrent mixers share, from Mamba (arXiv 2312.00752) and Mamba-2 (arXiv 2405.21060).

What every mixer offers. `tests/layers/test_mixer_contract.py` holds each of them to it.
"""

import abc
import math
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from oxjax.config.model import ModelConfig
from oxjax.model.cache import Context
from oxjax.model.params import Initialiser, uniform


class Mixer(nn.Module, abc.ABC):
    model: ModelConfig
    operation: ClassVar[str]  # The folder of `kernels_pallas` that it calls.

    @abc.abstractmethod
    def __call__(
        self, x: Float[Array, "B T D"], ctx: Context, cache: Any
    ) -> tuple[Float[Array, "B T D"], Context, Any]:
        """Starts afresh if `cache` is None; otherwise continues from it, for any T ≥ 1.

        `ctx` travels through depth and `cache` through time. The type of `x` is the type to compute in.
        """

    @abc.abstractmethod
    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> Any:
        """The state before the first token, with room for `capacity` of them."""

    @abc.abstractmethod
    def mixing_flops(self, seq_len: int) -> int:
        """Forward FLOPs for each token, beyond those of the weight matrices."""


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

"""What every mixer offers. `tests/layers/test_mixer_contract.py` holds each of them to it."""

import abc
from typing import Any, ClassVar

import flax.linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from oxjax.config.model import ModelConfig
from oxjax.layers.context import Context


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

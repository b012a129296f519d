"""The layout of a fused QKV projection, and the steps between it and attention: QK-norm and RoPE."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.rotary import angles, rotate


class Packing(NamedTuple):
    queries: int  # In each group. Its key follows them, and then its value, if that is packed too.
    slots: int  # All the heads of a group.
    size: int  # Of a head.
    frequencies: tuple[float, ...]
    eps: float

    def unpack(
        self,
        packed: Float[Array, "B T G S K"],
        v: Float[Array, "B T G K"] | None,
        norms: Float[Array, "2 K"] | None,
        positions: Int[Array, "B T"],
    ) -> tuple[Float[Array, "B T H K"], Float[Array, "B T G K"], Float[Array, "B T G K"]]:
        """Returns q and k, normalised and rotated, and v."""
        parts = jnp.split(packed, [self.queries, self.queries + 1], axis=3)
        q, k, values = (x.reshape(*x.shape[:2], x.shape[2] * x.shape[3], self.size) for x in parts)
        if norms is not None:
            q, k = self._normalise(q, norms[0]), self._normalise(k, norms[1])
        angle = angles(positions, self.frequencies)
        q, k = (rotate(x, angle, "half").astype(packed.dtype) for x in (q, k))
        return q, k, values if v is None else v

    def _normalise(self, x: Array, weight: Array) -> Array:
        x = x.astype(jnp.float32)
        return weight * (x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps))

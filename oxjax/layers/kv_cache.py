"""The decoding state of attention: what earlier tokens left behind, in slots that each row fills at its own pace."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas.precision import matmul
from oxjax.layers.context import Context


class KVCache(NamedTuple):
    entries: tuple[Float[Array, "B G S _"], ...]  # GQA keeps keys and values, MLA one latent.
    length: Int[Array, " B"]  # Slots in use. The caller keeps it within S.

    @classmethod
    def empty(cls, batch: int, groups: int, capacity: int, widths: tuple[int, ...], dtype: DTypeLike) -> Self:
        entries = tuple(jnp.zeros((batch, groups, capacity, width), dtype) for width in widths)
        return cls(entries, jnp.zeros(batch, jnp.int32))

    def append(self, ctx: Context, *new: Float[Array, "B T G _"]) -> tuple["KVCache", Int[Array, "B T"]]:
        """Stores the real tokens, and gives each token's slot."""
        slots = self.length[:, None] + ctx.real.cumsum(1) - ctx.real
        rows, target = jnp.arange(len(slots))[:, None], jnp.where(ctx.real, slots, self.entries[0].shape[2])
        entries = tuple(old.at[rows, :, target].set(x, mode="drop") for old, x in zip(self.entries, new, strict=True))
        return KVCache(entries, self.length + ctx.real.sum(1)), slots


def attend_to_cache(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B G S K"],
    v: Float[Array, "B G S V"],
    slots: Int[Array, "B T"],
    reach: Int[Array, "B T"],
    scale: float,
) -> Float[Array, "B T H V"]:
    """A token sees its own slot and `reach` before it. Its position as the reach gives it its whole document."""
    distance = slots[..., None] - jnp.arange(k.shape[2])
    visible = (distance >= 0) & (distance <= reach[..., None])
    grouped = q.reshape(*q.shape[:2], k.shape[1], -1, q.shape[-1])
    scores = scale * matmul("BTGRK,BGSK->BGTRS", grouped, k, q.dtype)
    weights = jax.nn.softmax(jnp.where(visible[:, None, :, None], scores, jnp.finfo(jnp.float32).min))
    return matmul("BGTRS,BGSV->BTGRV", weights, v, q.dtype).reshape(*q.shape[:3], -1).astype(q.dtype)

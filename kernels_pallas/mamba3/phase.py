"""The angles by which Mamba-3 rotates b and c: φ_t = φ_{t−1} + step_t modulo 2π, from zero in each document."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

CHUNK = 32  # No sum exceeds this many half turns, so φ is as fine at a long sequence's end as at its start.


def phase(
    step: Float[Array, "B T H M"], segment_ids: Int[Array, "B T"], start: Float[Array, "B H M"] | None = None
) -> Float[Array, "B T H M"]:
    """Returns float32 angles in [−π, π]. `start` belongs to the document of the sequence's first token."""
    (batch, length), size = segment_ids.shape, min(CHUNK, step.shape[1])
    padding = (0, 0), (0, -length % size)
    turns = jnp.pad(_wrap(step / (2 * jnp.pi)).reshape(batch, length, -1), (*padding, (0, 0)))
    seg = jnp.pad(segment_ids, padding, "edge").reshape(batch, -1, size)
    resumes = (seg == jnp.concatenate([seg[:, :1, :1], seg[:, :-1, -1:]], axis=1))[..., None]
    visible = (jnp.tri(size, dtype=bool) & (seg[..., :, None] == seg[..., None, :])).astype(jnp.float32)
    within = jnp.einsum("BCIJ,BCJM->BCIM", visible, turns.reshape(*seg.shape, -1), precision="highest")

    def carry(before: Array, chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        kept, total = chunk
        return _wrap(kept * before + _wrap(total)), before

    first = jnp.zeros_like(turns[:, 0]) if start is None else start.reshape(batch, -1) / (2 * jnp.pi)
    _, entering = jax.lax.scan(carry, first, (resumes[:, :, -1].swapaxes(0, 1), within[:, :, -1].swapaxes(0, 1)))
    turns = _wrap(within + resumes * entering.swapaxes(0, 1)[:, :, None])
    return 2 * jnp.pi * turns.reshape(batch, -1, *step.shape[2:])[:, :length]


def _wrap(turns: Array) -> Array:
    """Counted in turns, the remainder is exact."""
    return turns - jnp.round(turns)

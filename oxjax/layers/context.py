"""What every layer knows about the tokens of a call: their documents and positions."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.dispatch import Implementation


class Cursor(NamedTuple):
    """Where each row stands between calls."""

    segment: Int[Array, " B"]  # Of the last real token; 0 before the first.
    position: Int[Array, " B"]  # That the next token of the same document would have.

    @classmethod
    def start(cls, batch: int) -> Self:
        return cls(jnp.zeros(batch, jnp.int32), jnp.zeros(batch, jnp.int32))


class Context(struct.PyTreeNode):
    """Segment ids number a row's documents in rising order. 0 is padding, which leaves every state alone.

    With a cache, padding may stand anywhere. Without one it must not interrupt a document.
    """

    segment_ids: Int[Array, "B T"]
    documents: Int[Array, "B T"]  # The same, but padding belongs to the document before it.
    positions: Int[Array, "B T"]  # Real tokens since the start of the document.
    before: Cursor
    kernels: Implementation = struct.field(pytree_node=False)  # Of the mixer's own operation.
    conv_kernels: Implementation = struct.field(pytree_node=False, default="chunked")
    gated_norm_kernels: Implementation = struct.field(pytree_node=False, default="chunked")
    first_values: Float[Array, "B T G V"] | None = None  # Of the first GQA layer, for value residual.

    @classmethod
    def of(cls, segment_ids: Int[Array, "B T"], before: Cursor | None, kernels: Implementation) -> Self:
        before = before or Cursor.start(len(segment_ids))
        real = segment_ids != 0
        documents = jnp.maximum(jax.lax.cummax(segment_ids, axis=1), before.segment[:, None])
        starts = jnp.diff(documents, axis=1, prepend=before.segment[:, None]) != 0
        count = before.position[:, None] + real.cumsum(1) - real
        positions = count - jax.lax.cummax(jnp.where(starts, count, 0), axis=1)
        return cls(segment_ids, documents, positions, before, kernels)

    @property
    def real(self) -> Bool[Array, "B T"]:
        return self.segment_ids != 0

    def resume(self, state: Array | None) -> Array | None:
        """A cached state `[B, ...]`, zeroed in the rows whose first token starts a new document."""
        if state is None:
            return None
        continues = self.documents[:, 0] == self.before.segment
        return jnp.where(continues.reshape(-1, *[1] * (state.ndim - 1)), state, 0)

    @property
    def after(self) -> Cursor:
        return Cursor(self.documents[:, -1], self.positions[:, -1] + self.real[:, -1])

"""The delta rule's inputs as its kernels read them, and the gates that erase and write: x = b ⊙ k and z = w ⊙ v.

The kernels form x and z in registers, so neither the gates nor their gradients take a pass over memory.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from kernels_pallas.mosaic.copies import tokens
from kernels_pallas.mosaic.tiles import BLOCK, Ref, per_row, sigmoid

Tile = Float[Array, "BLOCK BLOCK"]


class Inputs(NamedTuple):
    """These are packed as fused projections leave them. Their gradients are packed alike."""

    qkv: Any  # [B T H 2K+V]
    gates: Any  # [B T H K+V]: b and w, or their logits.

    @property
    def key_parts(self) -> int:
        return (self.qkv.shape[3] - self.gates.shape[3]) // BLOCK

    @property
    def value_parts(self) -> int:
        return self.gates.shape[3] // BLOCK - self.key_parts

    def keyed(self, place: tuple[Any, ...], part: Array | int) -> list[Ref]:
        """Returns the tiles of q, k and b for 64 channels, at a `place` that is a sequence, a chunk and a head."""
        q, k = (self.qkv.at[(*place, tokens(first + part))] for first in (0, self.key_parts))
        return [q, k, self.gates.at[(*place, tokens(part))]]

    def valued(self, place: tuple[Any, ...], part: int) -> list[Ref]:
        """Returns the tiles of v and w."""
        v = self.qkv.at[(*place, tokens(2 * self.key_parts + part))]
        return [v, self.gates.at[(*place, tokens(self.key_parts + part))]]


class Gate(NamedTuple):
    limit: float | None  # The gate is limit · σ(input). With None, the input is the gate itself.
    real: Any  # [BLOCK]: 1 for a token and 0 for padding. It is needed only with a limit.

    def apply(self, value: Tile, gate: Tile) -> Tile:
        return value * self._opening(gate)[0]

    def gradients(self, value: Tile, gate: Tile, d: Tile) -> tuple[Tile, Tile]:
        """Returns those of `apply`'s two arguments."""
        opening, slope = self._opening(gate)
        return d * opening, d.astype(jnp.float32) * value * slope

    def _opening(self, gate: Tile) -> tuple[Tile, Tile | float]:
        if self.limit is None:
            return gate.astype(jnp.float32), 1.0
        s = sigmoid(gate)
        opening = s * per_row(self.limit * self.real)
        return opening, opening * (1 - s)


def gates(erase_limit: float | None, real: Array | None) -> tuple[Gate, Gate]:
    """Returns the gate that erases, and the one that writes."""
    return Gate(erase_limit, real), Gate(None if erase_limit is None else 1.0, real)

"""Takes the gradient of a query or key back through RoPE and QK-norm, while the backward kernels hold it in registers.

    da = da' cos + db' sin        db = db' cos − da' sin          for each rotated pair (a', b')
    dx = r (g − n mean(g ⊙ n))        d weight = Σ d ⊙ n          with r = 1 / rms(x), n = r x and g = weight ⊙ d

The kernels then write straight into the gradient of the fused QKV projection, so no pass over memory follows them.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from kernels_pallas.attention.packing import Packing
from kernels_pallas.mosaic import tiles
from kernels_pallas.mosaic.copies import store_directly, tokens
from kernels_pallas.mosaic.tiles import Ref, load_per_column, pad, per_column, per_row, scale_rows

PAIRS = 8  # A tile in registers can be cut only at multiples of eight columns.


class Projection(NamedTuple):
    """What the backward pass needs, with T and K padded. The first two serve RoPE, and the others the norm."""

    positions: Any  # [B T], in float32
    turns: Any  # [M]: the frequencies, in turns for each position
    packed: Any  # [B T G·S K]
    norms: Any  # [2 K]

    @classmethod
    def of(cls, packing: Packing, packed: Array, norms: Array | None, positions: Array) -> "Projection":
        rope = pad(positions.astype(jnp.float32), 1), np.float32(np.array(packing.frequencies) / (2 * math.pi))
        heads = pad(packed.reshape(*packed.shape[:2], -1, packing.size), 1, 3)
        return cls(
            *(rope if packing.frequencies else (None, None)),
            *((None, None) if norms is None else (heads, pad(norms, 1))),
        )

    def pull_back(
        self, d: Float[Array, "BLOCK K"], packing: Packing, place: tuple[Any, ...], norm: int, d_norm: Ref
    ) -> Float[Array, "BLOCK K"]:
        """`place` is the sequence, the block and the packed head. The weight's gradient goes to `d_norm` there."""
        row, block, head = place
        if self.turns is not None:
            d = self._unrotate(d, tiles.load_per_row(self.positions.at[row, tokens(block)]))
        if self.norms is None:
            return d
        x = tiles.load_global(self.packed.at[row, tokens(block), head]).astype(jnp.float32)
        r = lax.rsqrt(jnp.square(x).sum(axis=1) * (1 / packing.size) + packing.eps)
        n, g = scale_rows(x, r), d * per_column(load_per_column(self.norms.at[norm]))
        store_directly((d * n).sum(axis=0), d_norm)
        return scale_rows(g - scale_rows(n, (g * n).sum(axis=1) * (1 / packing.size)), r)

    def _unrotate(self, d: Array, positions: Array) -> Array:
        (pairs,) = self.turns.shape
        turns = per_row(positions, pairs) * per_column(load_per_column(self.turns))
        angle = (turns - jnp.round(turns)) * (2 * math.pi)  # The hardware's sine is accurate only within ±π.
        cos, sin, a, b = jnp.cos(angle), jnp.sin(angle), d[:, :pairs], d[:, pairs : 2 * pairs]
        rest = [d[:, 2 * pairs :]] if d.shape[1] > 2 * pairs else []
        return jnp.concatenate([a * cos + b * sin, b * cos - a * sin, *rest], axis=1)

"""The decays within a chunk, as the delta rule's kernels form them. Tiles have a row for each token.

`chunked.py` explains the halving. Every factor is exp(Σ g over the tokens between a row and its pivot), which is one
product of a 0/1 matrix with g. A document's first token gets a g whose exponential is zero, so any pair that it parts
drops out, with its gradients, and no mask is needed.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas.mosaic.product import dot
from kernels_pallas.mosaic.tiles import (
    BLOCK,
    LOG2_E,
    Ref,
    band,
    load_global,
    load_per_column,
    load_per_row,
    per_column,
    per_row,
    rows,
)

LEVELS = 6  # Halves of 1, 2, 4 ... 32 tokens.
START, END = -1, BLOCK - 1  # The pivots of the decay from the chunk's start, and of that to its end.
WIPE = -200.0  # In base 2. Its exponential is zero in float32, and 64 of them still sum exactly.


class Decay(NamedTuple):
    """What the log-decays are formed from. A head of 128 channels counts as two heads here."""

    g: Any  # [B T H 64]: the log-decays, or with a gate the f in g = rate · softplus(f + bias).
    wipes: Any  # [B T]: WIPE at the first token of a document, otherwise 0.
    gate: Any  # [H 2 64]: rate and bias; or None.
    real: Any = None  # [B T]: 1 for a token and 0 for padding; or None. It needs a gate.

    def real_tokens(self, row: Array, time: Any) -> Float[Array, " BLOCK"] | None:
        return None if self.real is None else load_per_row(self.real.at[row, time])

    def tile(self, row: Array, time: Any, head: Array) -> Float[Array, "BLOCK BLOCK"]:
        """In base 2."""
        if self.gate is None:
            g = load_global(self.g.at[row, time, head]).astype(jnp.float32)
        else:
            rate, _, softplus = self.gated(row, time, head)
            g = rate * softplus
        return jnp.maximum(g * LOG2_E + per_row(load_per_row(self.wipes.at[row, time])), WIPE)

    def gated(self, row: Array, time: Any, head: Array) -> tuple[Array, Array, Array]:
        """The rate, x = f + bias, and softplus(x)."""
        rate, bias = (per_column(load_per_column(self.gate.at[head, i])) for i in range(2))
        x = load_global(self.g.at[row, time, head]) + bias
        if self.real is not None:  # The softplus of padding is zero, and so is its slope.
            x = jnp.where(per_row(load_per_row(self.real.at[row, time])) > 0, x, -jnp.inf)
        small = jnp.exp(-jnp.abs(x))
        log1p = jnp.where(small < 2**-7, small * (1 - small * (0.5 - small * (1 / 3))), jnp.log(1 + small))
        return rate, x, jnp.maximum(x, 0.0) + log1p


def fine_type(dtype: DTypeLike) -> DTypeLike:
    """For exponents and the inverse, which need digits and not range: float16 has three more bits than bfloat16."""
    return jnp.float32 if dtype == jnp.float32 else jnp.float16


def pivots(half: Array | int) -> Int[Array, " BLOCK"]:
    """For each row, the last token of the earlier half of its block of 2 × `half`."""
    return (rows() | (2 * half - 1)) - half


def factors(g: Ref, pivot: Array | int, dtype: DTypeLike) -> Float[Array, "BLOCK BLOCK"]:
    i = rows()
    exponents = dot(band(jnp.minimum(i, pivot) + 1, jnp.maximum(i, pivot), g.dtype), g)
    return lax.optimization_barrier(jnp.exp2(exponents).astype(dtype))  # Or they are rounded singly, far slower.


def spanning(pivot: Array | int, half: Array | int, dtype: DTypeLike) -> Float[Array, "BLOCK BLOCK"]:
    """The transpose of the matrix in `factors`: for each g, the tokens whose factor includes it."""
    i = rows()
    return band(jnp.where(i > pivot, i, pivot + 1 - half), jnp.where(i > pivot, pivot + half, i - 1), dtype)


def parted(half: Array | int, dtype: DTypeLike) -> Float[Array, "BLOCK BLOCK"]:
    """The pairs whose row lies in the later half of a block, and whose column in the earlier half."""
    pivot = pivots(half)
    return band(pivot + 1 - half, jnp.where(rows() > pivot, pivot, pivot - half), dtype)


def diagonal(dtype: DTypeLike) -> Float[Array, "BLOCK BLOCK"]:
    return band(rows(), rows(), dtype)

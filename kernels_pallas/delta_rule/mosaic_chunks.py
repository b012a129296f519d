"""The part of the delta rule that does not depend on the state, for all chunks at once. With x = b ⊙ k:

    A = [j < i] Σ_c x_ic k_jc exp(G_ic − G_jc)          Q = [j ≤ i] Σ_c q_ic k_jc exp(G_ic − G_jc)

(I + A)⁻¹ comes from diagonal blocks that double in size: X ← X − X A⁽ⁿ⁾ X, where A⁽ⁿ⁾ keeps the pairs parted at n.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from kernels_pallas.delta_rule.mosaic_decay import (
    END,
    LEVELS,
    START,
    Decay,
    diagonal,
    factors,
    fine_type,
    parted,
    pivots,
)
from kernels_pallas.delta_rule.mosaic_gates import Inputs, gates
from kernels_pallas.mosaic import copies, tiles
from kernels_pallas.mosaic.copies import stage, tokens
from kernels_pallas.mosaic.launch import launch
from kernels_pallas.mosaic.product import dot
from kernels_pallas.mosaic.tiles import BLOCK, Ref, load, transposed


class Chunks(NamedTuple):
    """All that the pass over the states needs. e is the decay from the chunk's start."""

    inverse: Any  # [B T H 64]: (I + A)⁻¹
    scores: Any  # [B T H 64]: Q
    readers: Any  # [B T H K]: q ⊙ e
    erasers: Any  # [B T H K]: −x ⊙ e
    writers: Any  # [B T H K]: k ⊙ exp(G_L − G)
    through: Any  # [B chunks H K]: e_L, in float32


@functools.partial(jax.jit, static_argnames=("erase_limit", "interpret"))
def prepare(inputs: Inputs, decay: Decay, erase_limit: float | None, interpret: bool) -> Sequence[Any]:
    """Returns the `Chunks`, and z = w ⊙ v with 64 channels to a head."""
    (batch, length, heads, _), dtype = inputs.qkv.shape, inputs.qkv.dtype
    parts, value_parts = inputs.key_parts, inputs.value_parts
    key_size = parts * BLOCK

    def kernel(point: list[Array], inputs: Inputs, decay: Decay, out: Chunks, z: Ref, *scratch: Ref) -> None:
        *operands, work, g, spare, barrier = scratch
        (row, n, head), (q, k, x) = point, operands
        erase, write = gates(erase_limit, decay.real_tokens(row, tokens(n)))
        for part in range(value_parts):
            v, w = map(tiles.load_global, inputs.valued((row, tokens(n), head), part))
            copies.store(write.apply(v, w), work, z.at[row, tokens(n), head * value_parts + part])

        def level(power: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            e, pairs = factors(g, pivots(1 << power), dtype), parted(1 << power, g.dtype)
            keys = transposed(stage(load(k) * e, work))
            a = sums[0] + pairs * dot(load(x) * e, keys).astype(g.dtype)
            return a, sums[1] + pairs * dot(load(q) * e, keys).astype(g.dtype)

        a = scores = tiles.zeros().astype(g.dtype)
        for part in range(parts):
            here: tuple = row, tokens(n), head, tokens(part)
            log_decay = decay.tile(row, tokens(n), head * parts + part)
            copies.fetch(inputs.keyed(here[:3], part), operands, barrier, used=part > 0)
            copies.stage_all([log_decay, erase.apply(load(k), load(x))], [g, x])  # Until here, x has held b.
            copies.store_directly(jnp.exp2(log_decay.sum(axis=0)), out.through.at[row, n, head, tokens(part)])
            a, scores = lax.fori_loop(0, LEVELS, level, (a, scores))
            scores += dot(q, transposed(k)).astype(g.dtype) * diagonal(g.dtype)
            from_start, to_end = factors(g, START, dtype), factors(g, END, dtype)
            decayed = load(q) * from_start, load(k) * to_end, -load(x) * from_start
            copies.store_all(decayed, operands, [ref.at[here] for ref in (out.readers, out.writers, out.erasers)])

        def double(power: Array, inverse: Array) -> Array:
            copies.stage_all([inverse, -a * parted(1 << power, a.dtype)], [g, spare])
            return dot(dot(g, spare), g, inverse)

        here = row, tokens(n), head
        copies.store(scores.astype(jnp.float32), work, out.scores.at[here])
        pairs = (diagonal(a.dtype) - a * parted(1, a.dtype)).astype(jnp.float32)
        copies.store(lax.fori_loop(1, LEVELS, double, pairs), work, out.inverse.at[here])

    square, like_q = (jax.ShapeDtypeStruct((batch, length, heads, size), dtype) for size in (BLOCK, key_size))
    through = jax.ShapeDtypeStruct((batch, length // BLOCK, heads, key_size), jnp.float32)
    z = jax.ShapeDtypeStruct((batch, length, heads * value_parts, BLOCK), dtype)
    return launch(
        "delta_rule_chunks_forward",
        kernel,
        [inputs, decay],
        outputs=[Chunks(square, square, like_q, like_q, like_q, through), z],
        scratch=[
            *(tiles.shared((BLOCK, BLOCK), kind) for kind in [dtype] * 4 + [fine_type(dtype)] * 2),
            plgpu.Barrier(num_arrivals=3),
        ],
        grid={"batch": batch, "chunk": length // BLOCK, "head": heads},
        interpret=interpret,
    )

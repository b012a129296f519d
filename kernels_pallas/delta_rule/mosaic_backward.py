"""The gradients of q, k, v and the three gates, for all chunks at once and 64 key channels to a warpgroup.

    dQ = dO Uᵀ        dA = −dz Uᵀ        d(q ⊙ e) = dO Sᵀ        d(x ⊙ e) = −dz Sᵀ        d(writers) = U dS'ᵀ

Each level passes its pairs of dQ and dA on to q, x and k through its own factors E, and to each g that E sums. The
shorter dG = q ⊙ dq + x ⊙ dx − k ⊙ dk cancels, and leaves rounding errors where a strong decay should leave nothing.
"""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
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
    spanning,
)
from kernels_pallas.delta_rule.mosaic_gates import Inputs, gates
from kernels_pallas.mosaic import copies, tiles
from kernels_pallas.mosaic.copies import stage, store_directly, tokens
from kernels_pallas.mosaic.launch import launch
from kernels_pallas.mosaic.product import dot
from kernels_pallas.mosaic.tiles import BLOCK, Ref, load, transposed


@functools.partial(jax.jit, static_argnames=("erase_limit", "interpret"))
def backward(
    inputs: Inputs,
    decay: Decay,
    valued: tuple[Array, ...],
    states: tuple[Array, ...],
    erase_limit: float | None,
    interpret: bool,
) -> tuple[Inputs, Decay]:
    """Returns the gradients of `inputs` and `decay`. `valued` is dO, dz and U, and `states` is S and dS'."""
    (batch, length, heads, _), dtype = inputs.qkv.shape, inputs.qkv.dtype
    key_parts, value_parts = inputs.key_parts, inputs.value_parts

    def kernel(point: list[Array], *refs: Ref) -> None:
        inputs, decay, valued, states, d_inputs, d_decay, q, k, x, d_scores, d_a, g, barrier, *others = refs
        row, n, part = point
        head, key_part = lax.div(part, jnp.int32(key_parts)), lax.rem(part, jnp.int32(key_parts))
        place, channels = (row, tokens(n), head), tokens(key_part)
        value_heads = [head * value_parts + i for i in range(value_parts)]
        sources = [ref.at[row, tokens(n), i] for ref in valued for i in value_heads]
        sources += [ref.at[row, tokens(n), i, channels] for ref in states for i in value_heads]
        log_decay = decay.tile(row, tokens(n), part)
        copies.fetch([*inputs.keyed(place, key_part), *sources], [q, k, x, *others], barrier)
        do, dz, u, state, d_state = (others[i * value_parts : (i + 1) * value_parts] for i in range(5))
        work = others[:5]  # Once their first contents have served.
        erase, write = gates(erase_limit, decay.real_tokens(row, tokens(n)))

        def through_write_gate(i: int) -> None:
            v, w = map(tiles.load_global, inputs.valued(place, i))
            copies.store_all(write.gradients(v, w, load(dz[i])), [d_scores, d_a], d_inputs.valued(place, i))

        for i in range(value_parts):  # The warpgroups of a head share these out, while registers are still free.
            pl.when(key_part == i % key_parts)(functools.partial(through_write_gate, i))
        stage(erase.apply(load(k), load(x)), x)  # Until here, x has held b.

        def over_values(left: Sequence[Ref], right: Sequence[Ref]) -> Array:
            total = tiles.zeros()
            for a, b in zip(left, right, strict=True):
                total = dot(a, b, total)
            return total

        def to_decays(terms: Array, pivot: Array | int, half: Array | int, dg: Array) -> Array:
            return dot(spanning(pivot, half, dtype), stage(terms, work[0]), dg)

        u_transposed = [*map(transposed, u)]
        copies.stage_all([log_decay, over_values(do, u_transposed), -over_values(dz, u_transposed)], [g, d_scores, d_a])
        kept = sum((load(a).astype(jnp.float32) * load(b) for a, b in zip(state, d_state, strict=True)), tiles.zeros())
        dg = tiles.per_column(jnp.exp2(log_decay.sum(axis=0)) * kept.sum(axis=0))
        from_start, dk = factors(g, START, dtype), factors(g, END, dtype) * over_values(u, d_state)
        dq, dx = from_start * over_values(do, state), -from_start * over_values(dz, state)
        dg = to_decays(load(k) * dk, END, BLOCK, to_decays(load(q) * dq + load(x) * dx, START, BLOCK, dg))
        own = diagonal(dtype) * load(d_scores)
        dq, dk = dot(own, k, dq), dot(own, q, dk)

        def level(power: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            (dq, dk, dx, dg), half = sums, 1 << power
            e = factors(g, pivots(half), dtype)

            def operands() -> Iterator[Array]:
                yield from (load(tile) * e for tile in (q, k, x))
                yield from (load(tile) * parted(half, dtype) for tile in (d_scores, d_a))

            def passed(product: Array, total: Array, tile: Ref) -> tuple[Array, Array]:
                return total + e * product, load(tile) * product.astype(dtype)

            copies.stage_all(operands(), work)
            qe, ke, xe, d_scores_here, d_a_here = work
            dk, by_k = passed(dot(transposed(d_scores_here), qe, dot(transposed(d_a_here), xe)), dk, ke)
            dq, by_q = passed(dot(d_scores_here, ke), dq, qe)
            terms = by_k + by_q
            dx, by_x = passed(dot(d_a_here, ke), dx, xe)
            return dq, dk, dx, to_decays(terms + by_x, pivots(half), half, dg)

        dq, dk, dx, dg = lax.fori_loop(0, LEVELS, level, (dq, dk, dx, dg))
        destinations = d_inputs.keyed(place, key_part)
        copies.store(dq, q, destinations[0])
        erase = gates(erase_limit, decay.real_tokens(row, tokens(n)))[0]
        dk_erased, db = erase.gradients(load(k), tiles.load_global(inputs.keyed(place, key_part)[2]), dx)
        copies.store_all([dk + dk_erased, db], [k, x], destinations[1:])
        if decay.gate is not None:
            rate, argument, softplus = decay.gated(row, tokens(n), part)
            store_directly((dg * softplus).sum(axis=0), d_decay.gate.at[row, n, part, 0])
            dg *= rate * jnp.exp(argument - softplus)
            store_directly(dg.sum(axis=0), d_decay.gate.at[row, n, part, 1])
        store_directly(dg, d_decay.g.at[row, tokens(n), part])

    by_chunk = (batch, length // BLOCK, heads * key_parts)
    d_gate = None if decay.gate is None else jax.ShapeDtypeStruct((*by_chunk, 2, BLOCK), jnp.float32)
    d_inputs, d_decay = launch(
        "delta_rule_chunks_backward",
        kernel,
        [inputs, decay, valued, states],
        outputs=[inputs, Decay(decay.g, None, d_gate)],
        scratch=[
            *(tiles.shared((BLOCK, BLOCK), kind) for kind in [dtype] * 5 + [fine_type(dtype)]),
            plgpu.Barrier(num_arrivals=3 + 5 * value_parts),
            *[tiles.shared((BLOCK, BLOCK), dtype)] * (5 * value_parts),
        ],
        grid=dict(zip(("batch", "chunk", "head"), by_chunk, strict=True)),
        interpret=interpret,
    )
    return d_inputs, d_decay._replace(gate=None if d_gate is None else d_decay.gate.sum((0, 1)))

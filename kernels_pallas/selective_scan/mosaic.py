"""The selective scan (arXiv 2312.00752) on GPUs. With u = Δ ⊙ x and the decay α_t = exp(Δ_t A):

    h_t = α_t ⊙ h_{t−1} + u_t b_tᵀ        y_t = h_t c_t        dh_t = α_{t+1} ⊙ dh_{t+1} + dy_t c_tᵀ

There is no matmul form, so a warpgroup takes 64 channels × 16 numbers of state through the tokens one by one, in
registers. The backward pass starts from the state that was kept before every 8 tokens, and forms the others again.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from kernels_pallas.mosaic.copies import store_directly, tokens
from kernels_pallas.mosaic.launch import check_shapes, launch
from kernels_pallas.mosaic.tiles import (
    BLOCK,
    LOG2_E,
    Ref,
    load_global,
    load_per_column,
    load_per_row,
    pad,
    per_column,
    per_row,
    zeros,
)
from kernels_pallas.sequences import starts

WIDTH, RUN = 16, 8  # A run's states and decays fit in registers.


class Tokens(NamedTuple):
    x: Ref  # [B T E]
    dt: Ref  # [B T E]
    b: Ref  # [B T N], in float32
    c: Ref  # [B T N], in float32
    wipe: Ref  # [B T]: −∞ at the first token of a document, otherwise 0

    def at(self, row: Array, t: Array, block: Array) -> "Tokens":
        """One token's values, each spread over a tile of channels × state."""
        x, dt = (per_row(load_per_row(v.at[row, t, tokens(block)]).astype(jnp.float32), WIDTH) for v in self[:2])
        b, c = (per_column(load_per_column(v.at[row, t])) for v in self[2:4])
        return Tokens(x, dt, b, c, self.wipe[row, t])

    def decay(self, a: Array) -> Array:
        return jnp.exp2(self.dt * (a * LOG2_E) + self.wipe)


def selective_scan(
    x: Float[Array, "B T E"],
    dt: Float[Array, "B T E"],
    a: Float[Array, "E N"],
    b: Float[Array, "B T N"],
    c: Float[Array, "B T N"],
    segment_ids: Int[Array, "B T"],
    state: Float[Array, "B E N"],
    *,
    interpret: bool,
) -> tuple[Float[Array, "B T E"], Float[Array, "B E N"]]:
    (_, length, channels), size = x.shape, a.shape[1]
    sizes = dict(zip("BTEN", (*x.shape, size), strict=True))
    check_shapes(
        sizes, dt=(dt, "BTE"), a=(a, "EN"), b=(b, "BTN"), c=(c, "BTN"), ids=(segment_ids, "BT"), state=(state, "BEN")
    )
    # With Δ = 0, the added tokens leave the state as it is.
    wipe = pad(jnp.where(starts(segment_ids), -jnp.inf, 0), 1, to=RUN)
    x, dt = (pad(pad(v, 2), 1, to=RUN) for v in (x, dt))
    b, c, a, state = pad(b, 1, to=RUN), pad(c, 1, to=RUN), pad(a, 0), pad(state, 1)

    def parts(v: Array) -> list[Array]:
        return jnp.split(pad(v.astype(jnp.float32), v.ndim - 1, to=WIDTH), -(-size // WIDTH), axis=-1)

    # The columns of a state never mix, so a larger state is several scans whose outputs add up.
    scans = zip(*map(parts, (a, b, c, state)), strict=True)
    ys, finals = zip(*(_scan(Tokens(x, dt, b, c, wipe), a, h, interpret) for a, b, c, h in scans), strict=True)
    return sum(ys[1:], ys[0])[:, :length, :channels], jnp.concatenate(finals, axis=-1)[:, :channels, :size]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _scan(inputs: Tokens, a: Array, state: Array, interpret: bool) -> tuple[Array, Array]:
    return _forward_rule(inputs, a, state, interpret)[0]


def _forward_rule(inputs: Tokens, a: Array, state: Array, interpret: bool) -> tuple[tuple[Array, Array], tuple]:
    y, final, kept = forward(inputs, a, state, interpret)
    return (y, final), (inputs, a, kept)


@functools.partial(jax.jit, static_argnames="interpret")
def forward(inputs: Tokens, a: Array, state: Array, interpret: bool) -> Sequence[Array]:
    batch, length, channels = inputs.x.shape

    def kernel(point: list[Array], inputs: Tokens, a: Ref, initial: Ref, y: Ref, final: Ref, kept: Ref) -> None:
        row, block = point
        a = load_global(a.at[tokens(block)])

        def run(n: Array, h: Array) -> Array:
            loaded = [inputs.at(row, n * RUN + i, block) for i in range(RUN)]  # All at once, to wait only once.
            store_directly(h, kept.at[row, n, tokens(block)])
            for i, token in enumerate(loaded):
                h = token.decay(a) * h + token.dt * token.x * token.b
                store_directly((h * token.c).sum(axis=1), y.at[row, n * RUN + i, tokens(block)])
            return h

        h = lax.fori_loop(0, length // RUN, run, load_global(initial.at[row, tokens(block)]))
        store_directly(h, final.at[row, tokens(block)])

    kept = jax.ShapeDtypeStruct((batch, length // RUN, channels, WIDTH), jnp.float32)
    return launch(
        "selective_scan_forward",
        kernel,
        [inputs, a, state],
        outputs=[inputs.x, state, kept],
        grid={"batch": batch, "block": channels // BLOCK},
        interpret=interpret,
    )


@functools.partial(jax.jit, static_argnames="interpret")
def backward(
    inputs: Tokens, a: Array, kept: Array, dy: Array, d_final: Array, interpret: bool
) -> tuple[Tokens, Array, Array]:
    batch, length, channels = inputs.x.shape
    runs, blocks = length // RUN, channels // BLOCK

    def kernel(point: list[Array], inputs: Tokens, *refs: Ref) -> None:
        a, kept, dy, d_final, dx, d_dt, d_vectors, da, d_initial = refs
        row, block = point
        a = load_global(a.at[tokens(block)])

        def run(runs_done: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (dh, da), n = carry, runs - 1 - runs_done
            places = [(row, n * RUN + i, tokens(block)) for i in range(RUN)]
            loaded = [inputs.at(row, n * RUN + i, block) for i in range(RUN)]
            dys = [per_row(load_per_row(dy.at[place]).astype(jnp.float32), WIDTH) for place in places]
            states = [load_global(kept.at[row, n, tokens(block)])]
            for token in loaded:
                states.append(token.decay(a) * states[-1] + token.dt * token.x * token.b)
            terms: list[Array] = []
            for i, token in reversed([*enumerate(loaded)]):
                dh += dys[i] * token.c
                terms[:0] = dh * (token.dt * token.x), dys[i] * states[i + 1]
                du, dh = dh * token.b, dh * token.decay(a)
                d_exponent = dh * states[i]
                da += d_exponent * token.dt
                store_directly((du * token.dt).sum(axis=1), dx.at[places[i]])
                store_directly((du * token.x + d_exponent * a).sum(axis=1), d_dt.at[places[i]])
                if i % 2 == 0:  # A sum across the warps makes them wait, so it serves b and c of two tokens.
                    sums, terms = lax.concatenate(terms, 1).sum(axis=0), []
                    store_directly(sums, d_vectors.at[row, block, (n * RUN + i) >> 1])
            return dh, da

        dh, da_sum = lax.fori_loop(0, runs, run, (load_global(d_final.at[row, tokens(block)]), zeros(WIDTH)))
        store_directly(dh, d_initial.at[row, tokens(block)])
        store_directly(da_sum, da.at[row, tokens(block)])

    vectors = jax.ShapeDtypeStruct((batch, blocks, length // 2, 4 * WIDTH), jnp.float32)
    dx, d_dt, d_vectors, da, d_initial = launch(
        "selective_scan_backward",
        kernel,
        [inputs, a, kept, dy, d_final],
        outputs=[inputs.x, inputs.dt, vectors, d_final, d_final],
        grid={"batch": batch, "block": blocks},
        interpret=interpret,
    )
    db, dc = jnp.unstack(d_vectors.sum(1).reshape(batch, length, 2, WIDTH), axis=2)
    return Tokens(dx, d_dt, db, dc, None), da.sum(0), d_initial


_scan.defvjp(_forward_rule, lambda interpret, saved, cotangents: backward(*saved, *cotangents, interpret))

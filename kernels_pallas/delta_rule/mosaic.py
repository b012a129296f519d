"""The gated delta rule (arXiv 2605.22791) on GPUs, in chunks of 64 tokens. `chunked.py` has the equations.

Nearly all the arithmetic is independent of the state, so each pass is two kernels: one over all chunks at once, which
fills the GPU at any batch size, and a light one that takes the chunks in turn.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.delta_rule import mosaic_backward, mosaic_states
from kernels_pallas.delta_rule.mosaic_chunks import prepare
from kernels_pallas.delta_rule.mosaic_decay import WIPE, Decay
from kernels_pallas.delta_rule.mosaic_gates import Inputs
from kernels_pallas.mosaic.launch import check_operands, check_shapes
from kernels_pallas.mosaic.tiles import BLOCK, pad
from kernels_pallas.sequences import starts

MAX_HEAD_SIZE = 128  # The state stays in registers, and a chunk's values in shared memory.


def delta_rule(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    g: Float[Array, "B T H K"],
    b: Float[Array, "B T H K"],
    w: Float[Array, "B T H V"],
    segment_ids: Int[Array, "B T"],
    state: Float[Array, "B H K V"],
    *gate: Array,
    interpret: bool,
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H K V"]]:
    check_operands("delta rule", interpret, q=q, k=k, v=v)
    value_size = v.shape[3]
    check_shapes(
        dict(zip("BTHKV", (*q.shape, value_size), strict=True)),
        **{name: (x, "BTHK") for name, x in {"k": k, "g": g, "b": b}.items()},
        **{name: (x, "BTHV") for name, x in {"v": v, "w": w}.items()},
        segment_ids=(segment_ids, "BT"),
        state=(state, "BHKV"),
    )
    inputs = Inputs(*(jnp.concatenate([pad(x.astype(v.dtype), 1, 3) for x in some], 3) for some in ((q, k, v), (b, w))))
    return _run(inputs, g, gate, None, segment_ids, state, None, interpret)


def gated_delta_rule(
    qkv: Float[Array, "B T H 3 K"],
    logits: Float[Array, "B T H 2 K"],
    f: Float[Array, "B T H K"],
    a_log: Float[Array, " H"],
    dt_bias: Float[Array, "H K"],
    real: Bool[Array, "B T"],
    segment_ids: Int[Array, "B T"],
    state: Float[Array, "B H K K"],
    *,
    erase_limit: float,
    interpret: bool,
) -> tuple[Float[Array, "B T H K"], Float[Array, "B H K K"]]:
    check_operands("delta rule", interpret, qkv=qkv, logits=logits)
    check_shapes(
        dict(zip("BTHK32", (*f.shape, 3, 2), strict=True)),
        qkv=(qkv, "BTH3K"),
        logits=(logits, "BTH2K"),
        real=(real, "BT"),
        segment_ids=(segment_ids, "BT"),
        state=(state, "BHKK"),
    )
    inputs = Inputs(*(jax.lax.collapse(pad(x, 1, 4), 3) for x in (qkv, logits)))
    return _run(inputs, f, (a_log, dt_bias), real, segment_ids, state, erase_limit, interpret)


def _run(
    inputs: Inputs,
    g: Array,
    gate: tuple[Array, ...],
    real: Array | None,
    segment_ids: Array,
    state: Array,
    erase_limit: float | None,
    interpret: bool,
) -> tuple[Array, Array]:
    """`inputs` are padded already. The state passes unchanged through added tokens, which neither decay nor write."""
    (batch, _, key_size, value_size), length = state.shape, g.shape[1]
    if max(key_size, value_size) > MAX_HEAD_SIZE:
        raise ValueError(
            f"The Pallas delta rule kernel takes head sizes up to {MAX_HEAD_SIZE}, not {key_size} and {value_size}"
        )
    vectors = None
    if gate:
        rate, bias = jnp.broadcast_arrays(-jnp.exp(gate[0])[:, None], gate[1])
        vectors = jnp.stack([pad(x.astype(jnp.float32), 1).reshape(-1, BLOCK) for x in (rate, bias)], axis=1)
    g = pad(g, 1, 3, constant_values=-jnp.inf if gate else 0)
    wipes = pad(WIPE * starts(segment_ids).astype(jnp.float32), 1)
    real = None if real is None else pad(real.astype(jnp.float32), 1)
    decay = Decay(g.reshape(*g.shape[:2], -1, BLOCK), wipes, vectors, real)
    state = pad(state.astype(jnp.float32), 2, 3).mT
    o, final = _scan(inputs, decay, state.reshape(batch, -1, BLOCK, state.shape[3]), erase_limit, interpret)
    o = o.reshape(*g.shape[:3], -1)[:, :length, :, :value_size]
    return o, final.reshape(state.shape).mT[..., :key_size, :value_size]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _scan(
    inputs: Inputs, decay: Decay, state: Array, erase_limit: float | None, interpret: bool
) -> tuple[Array, Array]:
    return _forward_rule(inputs, decay, state, erase_limit, interpret)[0]


def _forward_rule(
    inputs: Inputs, decay: Decay, state: Array, erase_limit: float | None, interpret: bool
) -> tuple[tuple[Array, Array], tuple]:
    chunks, z = prepare(inputs, decay, erase_limit, interpret)
    final, states, o, u = mosaic_states.forward(chunks, z, state, interpret)
    return (o, final), (inputs, decay, chunks, states, u)


def _backward_rule(erase_limit: float | None, interpret: bool, saved: tuple, cotangents: tuple[Array, Array]) -> tuple:
    (inputs, decay, chunks, states, u), (do, d_final) = saved, cotangents
    d_state, d_states, dz = mosaic_states.backward(chunks, do, d_final, interpret)
    return *mosaic_backward.backward(inputs, decay, (do, dz, u), (states, d_states), erase_limit, interpret), d_state


_scan.defvjp(_forward_rule, _backward_rule)

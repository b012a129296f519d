"""The gated delta rule (arXiv 2605.22791) on GPUs, in chunks of 64 tokens. `chunked.py` has the equations.

Nearly all the arithmetic is independent of the state, so each pass is two kernels: one over all chunks at once, which
fills the GPU at any batch size, and a light one that takes the chunks in turn.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.delta_rule import mosaic_backward, mosaic_states
from kernels_pallas.delta_rule.mosaic_chunks import prepare
from kernels_pallas.delta_rule.mosaic_decay import WIPE, Decay
from kernels_pallas.mosaic.launch import check_operands, check_shapes
from kernels_pallas.mosaic.tiles import BLOCK, pad
from kernels_pallas.rows import starts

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
    (batch, length, _, key_size), value_size = q.shape, v.shape[3]
    check_shapes(
        dict(zip("BTHKV", (*q.shape, value_size), strict=True)),
        **{name: (x, "BTHK") for name, x in {"k": k, "g": g, "b": b}.items()},
        **{name: (x, "BTHV") for name, x in {"v": v, "w": w}.items()},
        segment_ids=(segment_ids, "BT"),
        state=(state, "BHKV"),
    )
    if max(key_size, value_size) > MAX_HEAD_SIZE:
        raise ValueError(
            f"The Pallas delta rule kernel takes head sizes up to {MAX_HEAD_SIZE}, not {key_size} and {value_size}"
        )

    def in_parts(x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, BLOCK)

    # The state passes unchanged through tokens that neither decay nor write.
    q, k, x, z = (pad(x.astype(v.dtype), 1, 3) for x in (q, k, b * k, w * v))
    wipes = pad(WIPE * starts(segment_ids).astype(jnp.float32), 1)
    if gate:
        rate, bias = jnp.broadcast_arrays(-jnp.exp(gate[0])[:, None], gate[1])
        vectors = jnp.stack([pad(x.astype(jnp.float32), 1).reshape(-1, BLOCK) for x in (rate, bias)], axis=1)
        decay = Decay(in_parts(pad(g, 1, 3, constant_values=-jnp.inf)), wipes, vectors)
    else:
        decay = Decay(in_parts(pad(g, 1, 3)), wipes, None)
    state = pad(state.astype(jnp.float32), 2, 3).mT
    o, final = _scan((q, k, x), decay, in_parts(z), state.reshape(batch, -1, BLOCK, state.shape[3]), interpret)
    return o.reshape(z.shape)[:, :length, :, :value_size], final.reshape(state.shape).mT[..., :key_size, :value_size]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _scan(keyed: tuple[Array, ...], decay: Decay, z: Array, state: Array, interpret: bool) -> tuple[Array, Array]:
    return _forward_rule(keyed, decay, z, state, interpret)[0]


def _forward_rule(
    keyed: tuple[Array, ...], decay: Decay, z: Array, state: Array, interpret: bool
) -> tuple[tuple[Array, Array], tuple]:
    chunks = prepare(*keyed, decay, interpret)
    final, states, o, u = mosaic_states.forward(chunks, z, state, interpret)
    return (o, final), (keyed, decay, chunks, states, u)


def _backward_rule(interpret: bool, saved: tuple, cotangents: tuple[Array, Array]) -> tuple:
    (keyed, decay, chunks, states, u), (do, d_final) = saved, cotangents
    d_state, d_states, dz = mosaic_states.backward(chunks, do, d_final, interpret)
    return *mosaic_backward.backward(keyed, decay, (do, dz, u), (states, d_states), interpret), dz, d_state


_scan.defvjp(_forward_rule, _backward_rule)

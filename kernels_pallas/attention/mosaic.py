"""Causal attention within documents on GPUs, after FlashAttention-2 (arXiv 2307.08691).

y_i = Σ_j softmax_j(scale · q_i·k_j) v_j      over the j with i − window < j ≤ i in i's run of equal ids
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.attention.mosaic_backward import backward, packed_backward
from kernels_pallas.attention.mosaic_forward import Reach, forward
from kernels_pallas.attention.mosaic_packing import PAIRS, Projection
from kernels_pallas.attention.packing import Packing
from kernels_pallas.mosaic.launch import check_operands, check_shapes
from kernels_pallas.mosaic.tiles import pad

# The gradients of a block's keys and values must fit in registers together.
MAX_KEY_SIZE = 192
MAX_VALUE_SIZE = 128


def attention(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T G K"],
    v: Float[Array, "B T G V"],
    segment_ids: Int[Array, "B T"],
    scale: float,
    window: int | None = None,
    *,
    interpret: bool,
) -> Float[Array, "B T H V"]:
    y = _attention(*_padded(q, k, v, segment_ids, window, interpret), float(scale), interpret)
    return y[:, : q.shape[1], :, : v.shape[3]]


def _padded(
    q: Array, k: Array, v: Array, segment_ids: Array, window: int | None, interpret: bool
) -> tuple[Array, Array, Array, Reach]:
    """Checks the operands, and extends them to whole blocks."""
    check_operands("attention", interpret, q=q, k=k, v=v)
    (heads, key_size), (groups, value_size) = q.shape[2:], v.shape[2:]
    sizes = dict(zip("BTHKGV", (*q.shape, groups, value_size), strict=True))
    check_shapes(sizes, k=(k, "BTGK"), v=(v, "BTGV"), segment_ids=(segment_ids, "BT"))
    if heads % groups:
        raise ValueError(f"The {groups} key-value heads must divide the {heads} query heads")
    if key_size > MAX_KEY_SIZE or value_size > MAX_VALUE_SIZE:
        raise ValueError(
            f"The Pallas attention kernel takes head sizes up to {MAX_KEY_SIZE} for keys and {MAX_VALUE_SIZE} for "
            f"values, not {key_size} and {value_size}"
        )
    # The added tokens come last, where the causal mask hides them.
    q, k, v = (pad(x, 1, 3) for x in (q, k, v))
    return q, k, v, _reach(pad(segment_ids, 1, mode="edge"), window)


def _reach(ids: Int[Array, "B T"], window: int | None) -> Reach:
    length = ids.shape[1]
    at, span = jnp.arange(length, dtype=jnp.int32), min(window or length, length) - 1
    first = jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1, axis=1), at, 0), axis=1)
    last = jax.lax.cummin(jnp.where(ids != jnp.roll(ids, -1, axis=1), at, length - 1), axis=1, reverse=True)
    return Reach(jnp.maximum(first, at - span), jnp.broadcast_to(at, ids.shape), jnp.minimum(last, at + span))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attention(q: Array, k: Array, v: Array, reach: Reach, scale: float, interpret: bool) -> Array:
    return forward(q, k, v, reach, scale, interpret)[0]


def _forward_rule(q: Array, k: Array, v: Array, reach: Reach, scale: float, interpret: bool) -> tuple[Array, tuple]:
    y, log_sum = forward(q, k, v, reach, scale, interpret)
    return y, (q, k, v, reach, y, log_sum)


def _backward_rule(scale: float, interpret: bool, saved: tuple, dy: Array) -> tuple[Array | None, ...]:
    return *backward(*saved, dy, scale, interpret), None


_attention.defvjp(_forward_rule, _backward_rule)


def qkv_attention(
    packed: Float[Array, "B T G S K"],
    v: Float[Array, "B T G K"] | None,
    norms: Float[Array, "2 K"] | None,
    positions: Int[Array, "B T"],
    segment_ids: Int[Array, "B T"],
    packing: Packing,
    window: int | None,
    *,
    interpret: bool,
) -> Float[Array, "B T H K"]:
    """XLA unpacks and rotates in the forward pass. Rotating inside the kernel would repeat that for each block."""
    if len(packing.frequencies) % PAIRS:  # Then XLA undoes the rotation too.
        q, k, v = packing.unpack(packed, v, norms, positions)
        return attention(q, k, v, segment_ids, packing.size**-0.5, window, interpret=interpret)
    return _packed_attention(packing, window, interpret, packed, v, norms, positions, segment_ids)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _packed_attention(packing: Packing, window: int | None, interpret: bool, *inputs: Any) -> Array:
    return _packed_forward_rule(packing, window, interpret, *inputs)[0]


def _packed_forward_rule(packing: Packing, window: int | None, interpret: bool, *inputs: Any) -> tuple[Array, tuple]:
    packed, v, norms, positions, segment_ids = inputs
    operands = _padded(*packing.unpack(packed, v, norms, positions), segment_ids, window, interpret)
    y, saved = _forward_rule(*operands, packing.size**-0.5, interpret)
    return y[:, : packed.shape[1], :, : packing.size], (saved, Projection.of(packing, packed, norms, positions))


def _packed_backward_rule(packing: Packing, window: int | None, interpret: bool, saved: tuple, dy: Array) -> tuple:
    (batch, length, _, size), (operands, projection) = dy.shape, saved
    d_packed, dv, d_norms = packed_backward(operands, pad(dy, 1, 3), projection, packing, interpret)
    return (
        d_packed[:, :length, :, :size].reshape(batch, length, -1, packing.slots, size),
        None if dv is None else dv[:, :length, :, :size],
        None if d_norms is None else d_norms[:, :size],
        None,
        None,
    )


_packed_attention.defvjp(_packed_forward_rule, _packed_backward_rule)

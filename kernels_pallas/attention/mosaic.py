"""Causal attention within documents on Hopper GPUs, after FlashAttention-2 (arXiv 2307.08691).

y_i = Σ_j softmax_j(scale · q_i·k_j) v_j      over the j with i − window < j ≤ i and seg_j = seg_i
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.attention.mosaic_backward import backward
from kernels_pallas.attention.mosaic_forward import Scoring, forward
from kernels_pallas.mosaic.launch import check_operands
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
    check_operands("attention", interpret, q=q, k=k, v=v)
    (batch, length, heads, key_size), (groups, value_size) = q.shape, v.shape[2:]
    # The copy engine fills what lies out of bounds with zeros, so a wrong shape would pass unnoticed.
    if k.shape != (batch, length, groups, key_size) or not v.shape[:2] == segment_ids.shape == (batch, length):
        raise ValueError(f"Shapes disagree: q {q.shape}, k {k.shape}, v {v.shape}, segment_ids {segment_ids.shape}")
    if heads % groups:
        raise ValueError(f"The {groups} key-value heads must divide the {heads} query heads")
    if key_size > MAX_KEY_SIZE or value_size > MAX_VALUE_SIZE:
        raise ValueError(
            f"The Pallas attention kernel takes head sizes up to {MAX_KEY_SIZE} for keys and {MAX_VALUE_SIZE} for "
            f"values, not {key_size} and {value_size}"
        )
    # The added tokens come last, where the causal mask hides them.
    q, k, v = (pad(x, 1, 3) for x in (q, k, v))
    y = _attention(q, k, v, pad(segment_ids.astype(jnp.int32), 1), Scoring(float(scale), window), interpret)
    return y[:, :length, :, :value_size]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attention(q: Array, k: Array, v: Array, segment_ids: Array, scoring: Scoring, interpret: bool) -> Array:
    return forward(q, k, v, segment_ids, scoring, interpret)[0]


def _forward_rule(
    q: Array, k: Array, v: Array, segment_ids: Array, scoring: Scoring, interpret: bool
) -> tuple[Array, tuple[Array, ...]]:
    y, log_sum = forward(q, k, v, segment_ids, scoring, interpret)
    return y, (q, k, v, segment_ids, y, log_sum)


def _backward_rule(scoring: Scoring, interpret: bool, saved: tuple[Array, ...], dy: Array) -> tuple[Array | None, ...]:
    q, k, v, segment_ids, y, log_sum = saved
    return *backward(q, k, v, segment_ids, y, log_sum, dy, scoring, interpret), None


_attention.defvjp(_forward_rule, _backward_rule)

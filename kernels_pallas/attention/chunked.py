"""Causal attention in blocks of queries, each of which meets only the keys from its window's start to its own end.

The backward pass is FlashAttention's (arXiv 2205.14135): it recomputes a block's weights from their log-sum-exp, so
nothing of size T × T is kept. The R heads of a group are stacked as extra query rows and share one matrix product.
Axes: N is batch × groups, I a block's queries × R, and J its keys.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.precision import additive_mask, matmul, platform

BLOCK = 128
MAX_BLOCKS = 16  # The loop is unrolled, since each block has its own shape; this bounds the time to compile it.
KEPT = 512  # A CPU has more memory than arithmetic to spare, so it keeps the weights of the first queries.


def attention(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T G K"],
    v: Float[Array, "B T G V"],
    segment_ids: Int[Array, "B T"],
    scale: float,
    window: int | None = None,
) -> Float[Array, "B T H V"]:
    (batch, length, heads, _), groups = q.shape, k.shape[2]

    def by_group(x: Array) -> Array:
        return x.reshape(batch, length, groups, -1).swapaxes(1, 2).reshape(batch * groups, -1, x.shape[-1])

    y = _attend(by_group(q), by_group(k), by_group(v), segment_ids, scale, window or length)
    return y.reshape(batch, groups, length, -1).swapaxes(1, 2).reshape(batch, length, heads, -1)


def _blocks(q: Array, k: Array, window: int) -> Iterator[tuple[slice, slice]]:
    """Each block's rows of q, and its keys."""
    length, stacked = k.shape[1], q.shape[1] // k.shape[1]
    size = max(BLOCK, -(-length // MAX_BLOCKS))
    for start in range(0, length, size):
        stop = min(start + size, length)
        yield slice(start * stacked, stop * stacked), slice(max(0, start + 1 - window), stop)


def _scores(
    q: Array, k: Array, segment_ids: Array, scale: float, window: int, rows: slice, keys: slice
) -> Float[Array, "N I J"]:
    stacked = q.shape[1] // k.shape[1]
    queries = slice(rows.start // stacked, keys.stop)
    distance = jnp.arange(queries.start, queries.stop).repeat(stacked)[:, None] - jnp.arange(keys.start, keys.stop)
    same = segment_ids[:, queries, None].repeat(stacked, 1) == segment_ids[:, None, keys]
    mask = additive_mask(same & (distance >= 0) & (distance < window)).repeat(len(q) // len(segment_ids), 0)
    return scale * matmul("NIK,NJK->NIJ", q[:, rows], k[:, keys], q.dtype) + mask


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(q: Array, k: Array, v: Array, segment_ids: Array, scale: float, window: int) -> Array:
    return _forward(q, k, v, segment_ids, scale, window)[0]


def _forward(q: Array, k: Array, v: Array, segment_ids: Array, scale: float, window: int) -> tuple[Array, tuple]:
    ys, softmaxes = [], []
    for rows, keys in _blocks(q, k, window):
        scores = _scores(q, k, segment_ids, scale, window, rows, keys)
        top = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        keep = keys.stop <= KEPT and platform() == "cpu"
        if keep:
            weights = (weights * (1 / total)).astype(q.dtype)
        ys.append(matmul("NIJ,NJV->NIV", weights, v[:, keys], q.dtype) / (1 if keep else total))
        softmaxes.append((weights if keep else None, top + jnp.log(total)))
    y = jnp.concatenate(ys, axis=1).astype(q.dtype)
    return y, (q, k, v, segment_ids, y, softmaxes)


def _backward(scale: float, window: int, saved: tuple, dy: Array) -> tuple[Array, Array, Array, None]:
    q, k, v, segment_ids, y, softmaxes = saved
    if platform() != "cpu":  # Without this, XLA keeps every layer's T × T scores from the forward pass.
        q, k, dy = jax.lax.optimization_barrier((q, k, dy))
    mean = (dy.astype(jnp.float32) * y).sum(-1, keepdims=True)
    dq, dk, dv = [], jnp.zeros(k.shape), jnp.zeros(v.shape)
    for (rows, keys), (weights, lse) in zip(_blocks(q, k, window), softmaxes, strict=True):
        if weights is None:
            weights = jnp.exp(_scores(q, k, segment_ids, scale, window, rows, keys) - lse)
        d_weights = matmul("NIV,NJV->NIJ", dy[:, rows], v[:, keys], q.dtype)
        d_scores = weights * (scale * (d_weights - mean[:, rows]))
        dq.append(matmul("NIJ,NJK->NIK", d_scores, k[:, keys], q.dtype))
        others = ((0, 0), (keys.start, k.shape[1] - keys.stop), (0, 0))
        dk += jnp.pad(matmul("NIJ,NIK->NJK", d_scores, q[:, rows], q.dtype), others)
        dv += jnp.pad(matmul("NIJ,NIV->NJV", weights, dy[:, rows], q.dtype), others)
    return jnp.concatenate(dq, axis=1).astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None


_attend.defvjp(_forward, _backward)

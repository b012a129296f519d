"""Causal attention in blocks of queries, each of which meets only the keys up to its own end.

The backward pass is FlashAttention's (arXiv 2205.14135): it recomputes a block's weights from their log-sum-exp, so
nothing of size T × T is kept. The heads of a group are stacked as extra query rows and share one matrix product.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.precision import matmul

BLOCK = 128
MAX_BLOCKS = 16  # The loop is unrolled, since each block has its own shape; this bounds the time to compile it.


def attention(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T G K"],
    v: Float[Array, "B T G V"],
    segment_ids: Int[Array, "B T"],
    scale: float,
) -> Float[Array, "B T H V"]:
    batch, length, heads, _ = q.shape
    q = q.reshape(batch, length, k.shape[2], -1, q.shape[-1])
    y = _attend(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), segment_ids, scale)
    return y.swapaxes(1, 2).reshape(batch, length, heads, -1)


def _blocks(q: Array, k: Array, segment_ids: Array, scale: float) -> Iterator[tuple[slice, Float[Array, "B G I R J"]]]:
    """Each block's query positions and its masked scores against the keys before its end."""
    length = segment_ids.shape[1]
    size = max(BLOCK, -(-length // MAX_BLOCKS))
    for start in range(0, length, size):
        stop = min(start + size, length)
        causal = jnp.tri(stop - start, stop, start, dtype=bool)
        visible = causal & (segment_ids[:, start:stop, None] == segment_ids[:, None, :stop])
        scores = scale * matmul("BGIRK,BGJK->BGIRJ", q[:, :, start:stop], k[:, :, :stop], q.dtype)
        yield slice(start, stop), jnp.where(visible[:, None, :, None], scores, -jnp.inf)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(q: Array, k: Array, v: Array, segment_ids: Array, scale: float) -> Float[Array, "B G T R V"]:
    return _forward(q, k, v, segment_ids, scale)[0]


def _forward(q: Array, k: Array, v: Array, segment_ids: Array, scale: float) -> tuple[Array, tuple[Array, ...]]:
    ys, lses = [], []
    for rows, scores in _blocks(q, k, segment_ids, scale):
        top = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        ys.append(matmul("BGIRJ,BGJV->BGIRV", weights, v[:, :, : rows.stop], q.dtype) / total)
        lses.append(top + jnp.log(total))
    y = jnp.concatenate(ys, axis=2).astype(q.dtype)
    return y, (q, k, v, segment_ids, y, jnp.concatenate(lses, axis=2))


def _backward(scale: float, saved: tuple[Array, ...], dy: Array) -> tuple[Array, Array, Array, None]:
    q, k, v, segment_ids, y, lse = saved
    mean = (dy.astype(jnp.float32) * y).sum(-1, keepdims=True)
    dq, dk, dv = [], jnp.zeros(k.shape), jnp.zeros(v.shape)
    for rows, scores in _blocks(q, k, segment_ids, scale):
        keys = slice(rows.stop)
        weights = jnp.exp(scores - lse[:, :, rows])
        d_weights = matmul("BGIRV,BGJV->BGIRJ", dy[:, :, rows], v[:, :, keys], q.dtype)
        d_scores = scale * weights * (d_weights - mean[:, :, rows])
        dq.append(matmul("BGIRJ,BGJK->BGIRK", d_scores, k[:, :, keys], q.dtype))
        later = ((0, 0), (0, 0), (0, k.shape[2] - rows.stop), (0, 0))
        dk += jnp.pad(matmul("BGIRJ,BGIRK->BGJK", d_scores, q[:, :, rows], q.dtype), later)
        dv += jnp.pad(matmul("BGIRJ,BGIRV->BGJV", weights, dy[:, :, rows], q.dtype), later)
    return jnp.concatenate(dq, axis=2).astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None


_attend.defvjp(_forward, _backward)

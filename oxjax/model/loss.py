"""Cross-entropy with z-loss (arXiv 2204.02311), formed from a few positions' logits at a time.

    loss = (lse − z[y]) + z_loss · lse²          ∂loss/∂z = (1 + 2 z_loss · lse) softmax(z) − onehot(y)

A chunk's gradient is taken while its logits exist, so they are neither kept nor computed twice. Mixed-precision
training rounds them to 16 bits, which halves the traffic to memory. In evaluation they stay float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

import kernels_pallas
from kernels_pallas.dispatch import Implementation
from kernels_pallas.precision import matmul
from oxjax.config.schema import LossConfig
from oxjax.model.sharding import copy_for_each_device, on_each_device, spread_tokens


def chunk_tokens(cfg: LossConfig, vocab_size: int) -> int:
    return cfg.chunk_tokens or max(1, 2**25 // vocab_size)


def equalise_slots(valid: Float[Array, "... G"]) -> Float[Array, "... G"]:
    """Returns weights with the same sum, shared equally by the slots of a bag that are used (arXiv 2605.06546)."""
    counts = valid.reshape(-1, valid.shape[-1]).sum(0)
    return valid * (counts.sum() / jnp.maximum(counts * (counts > 0).sum(), 1))


def cross_entropy(
    hidden: Float[Array, "B T D"],
    head: Float[Array, "*devices V D"],
    targets: Int[Array, "B T G"],
    weights: Float[Array, "B T G"],
    cfg: LossConfig,
    kernels: Implementation = "chunked",
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Returns weighted sums of the loss, and of the cross-entropy alone, which is for reporting and has no gradient.

    Each device scores its own tokens against a whole copy of the LM head, so the loop over chunks has no collective.
    """
    heads = head if head.ndim == 3 else copy_for_each_device(head)
    hidden, targets, weights = map(spread_tokens, (hidden, targets, weights))
    loss, entropy = on_each_device(functools.partial(_chunked_loss, cfg, kernels), hidden, heads, targets, weights)
    return loss.sum(), entropy.sum()


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chunked_loss(
    cfg: LossConfig, kernels: Implementation, hidden: Array, head: Array, targets: Array, weights: Array
) -> tuple[Array, Array]:
    return _forward(cfg, "chunked", hidden, head, targets, weights, exact=True)[0]  # XLA drops the unused gradients.


def _forward(
    cfg: LossConfig,
    kernels: Implementation,
    hidden: Float[Array, "N D"],
    head: Float[Array, "V D"],
    targets: Int[Array, "N G"],
    weights: Float[Array, "N G"],
    exact: bool = False,
) -> tuple[tuple[Array, Array], tuple[Array, Array, Array]]:
    dtype, positions, vocab_size = hidden.dtype, len(hidden), len(head)
    # Rows of logits that are not aligned take a GPU nearly twice as long.
    padded = jnp.pad(head.astype(dtype), ((0, -vocab_size % 128), (0, 0)))
    count = -(-positions // chunk_tokens(cfg, vocab_size))

    def in_chunks(x: Array) -> Array:
        return jnp.pad(x, ((0, -positions % count), (0, 0))).reshape(count, -1, x.shape[-1])

    def chunk(d_head: Array, inputs: tuple[Array, ...]) -> tuple[Array, Any]:
        h, y, w = inputs
        logits = matmul("ND,VD->NV", h, padded, dtype, "float32" if exact else dtype)
        lse, dz = kernels_pallas.cross_entropy(
            logits, w, y, vocab_size=vocab_size, z_loss=cfg.z_loss, implementation=kernels
        )
        entropy = (w * (lse[:, None] - jnp.take_along_axis(logits, y, 1))).sum()
        d_head += matmul("NV,ND->VD", dz, h, dtype)
        return d_head, (matmul("NV,VD->ND", dz, padded, dtype), entropy, (w.sum(1) * lse**2).sum())

    inputs = (in_chunks(hidden), in_chunks(targets), in_chunks(weights))
    d_head, (d_hidden, entropy, z_term) = jax.lax.scan(chunk, jnp.zeros(padded.shape), inputs)
    gradients = d_hidden.reshape(-1, hidden.shape[-1])[:positions], d_head[:vocab_size]
    return (entropy.sum() + cfg.z_loss * z_term.sum(), entropy.sum()), (*gradients, jnp.zeros((), dtype))


def _backward(
    cfg: LossConfig, kernels: Implementation, saved: tuple[Array, Array, Array], g: tuple[Array, Array]
) -> tuple[Array | None, ...]:
    d_hidden, d_head, like_hidden = saved
    return (g[0] * d_hidden).astype(like_hidden.dtype), g[0] * d_head, None, None


_chunked_loss.defvjp(_forward, _backward)

"""Cross-entropy with z-loss (arXiv 2204.02311), formed from a few positions' logits at a time.

    loss = (lse − z[y]) + z_loss · lse²          ∂loss/∂z = (1 + 2 z_loss · lse) softmax(z) − onehot(y)

A piece's gradient is taken while its logits exist, so they are neither kept nor computed twice. In training they are
rounded to the compute type, which halves the traffic to memory; in evaluation they stay float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.precision import additive_mask, matmul
from oxjax.config.schema import LossConfig
from oxjax.sharding import constrain, ways


def chunk_tokens(cfg: LossConfig, vocab_size: int) -> int:
    return cfg.chunk_tokens or max(1, 2**25 // vocab_size)


def equalise_slots(valid: Float[Array, "... G"]) -> Float[Array, "... G"]:
    """Weights with the same sum, which the slots of a bag share equally (arXiv 2605.06546). Empty slots are skipped."""
    counts = valid.reshape(-1, valid.shape[-1]).sum(0)
    return valid * (counts.sum() / jnp.maximum(counts * (counts > 0).sum(), 1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def cross_entropy(
    hidden: Float[Array, "B T D"],
    head: Float[Array, "V D"],
    targets: Int[Array, "B T G"],
    weights: Float[Array, "B T G"],
    cfg: LossConfig,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Weighted sums of the loss, and of the cross-entropy alone. The second is for reporting and has no gradient."""
    return _forward(hidden, head, targets, weights, cfg, exact=True)[0]  # XLA drops the unused gradients.


def _forward(
    hidden: Array, head: Array, targets: Array, weights: Array, cfg: LossConfig, exact: bool = False
) -> tuple[tuple[Array, Array], tuple[Array, Array, Array]]:
    dtype, (batch, length, _) = hidden.dtype, hidden.shape
    # Rows of logits that are not aligned take a GPU nearly twice as long.
    table = constrain(jnp.pad(head.astype(dtype), ((0, -len(head) % 128), (0, 0))), "vocab", None)
    ids = jnp.arange(len(table))
    # Each device cuts its own positions into pieces, so no piece crosses devices.
    devices = ways("batch") if batch % ways("batch") == 0 else 1
    positions = batch * length // devices
    count = -(-positions // chunk_tokens(cfg, len(head)))

    def pieces(x: Array) -> Array:
        x = jnp.pad(x.reshape(devices, positions, -1), ((0, 0), (0, -positions % count), (0, 0)))
        return x.reshape(devices, count, -1, x.shape[-1]).swapaxes(0, 1)

    def piece(d_head: Array, inputs: tuple[Array, ...]) -> tuple[Array, Any]:
        h, y, w = inputs
        logits = constrain(
            matmul("BTD,VD->BTV", h, table, dtype, "float32" if exact else dtype), "batch", None, "vocab"
        )
        z = logits + additive_mask(ids < len(head)) if len(table) > len(head) else logits.astype(jnp.float32)
        top = z.max(-1, keepdims=True)
        exp = jnp.exp(z - top)
        total = exp.sum(-1, keepdims=True)
        lse, w_sum = top + jnp.log(total), w.sum(-1, keepdims=True)
        entropy = (w * (lse - jnp.take_along_axis(logits, y, -1))).sum()
        dz = w_sum * (1 + 2 * cfg.z_loss * lse) / total * exp
        for slot in range(y.shape[-1]):
            dz -= jnp.where(y[..., slot, None] == ids, w[..., slot, None], 0)
        d_head += matmul("BTV,BTD->VD", dz, h, dtype)
        return d_head, (matmul("BTV,VD->BTD", dz, table, dtype), entropy, (w_sum * lse**2).sum())

    inputs = (pieces(hidden), pieces(targets), pieces(weights))
    d_head, (d_hidden, entropy, z_term) = jax.lax.scan(piece, jnp.zeros(table.shape), inputs)
    d_hidden = d_hidden.swapaxes(0, 1).reshape(devices, -1, hidden.shape[-1])[:, :positions].reshape(hidden.shape)
    return (entropy.sum() + cfg.z_loss * z_term.sum(), entropy.sum()), (
        d_hidden,
        d_head[: len(head)],
        jnp.zeros((), dtype),
    )


def _backward(cfg: LossConfig, saved: tuple[Array, Array, Array], g: tuple[Array, Array]) -> tuple[Array | None, ...]:
    d_hidden, d_head, like_hidden = saved
    return (g[0] * d_hidden).astype(like_hidden.dtype), g[0] * d_head, None, None


cross_entropy.defvjp(_forward, _backward)

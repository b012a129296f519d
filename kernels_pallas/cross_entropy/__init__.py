"""Softmax cross-entropy with z-loss (arXiv 2204.02311), and its gradient with respect to the logits, in one call."""

from jaxtyping import Array, Float, Int

from kernels_pallas.dispatch import Implementation, operation, select


@operation
def cross_entropy(
    logits: Float[Array, "N V"],
    weights: Float[Array, "N G"],
    targets: Int[Array, "N G"],
    *,
    vocab_size: int,
    z_loss: float = 0.0,
    implementation: Implementation = "chunked",
) -> tuple[Float[Array, " N"], Float[Array, "N V"]]:
    """Returns each row's logsumexp in float32, and the gradient of the summed loss in the type of `logits`.

    A row has G weighted targets. Columns from `vocab_size` on are padding, and get a gradient of zero. The operation
    is not differentiable itself: it is meant for the forward rule of a `custom_vjp`.
    """
    return select("cross_entropy", implementation)(logits, weights, targets, vocab_size, z_loss)

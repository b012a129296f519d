"""The scan of Gated DeltaNet-2: a delta rule whose decay, erasing and writing are gated channel by channel."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.dispatch import UNSHARDED, Implementation, MeshAxes, per_device, select


def delta_rule(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    g: Float[Array, "B T H #K"],
    b: Float[Array, "B T H #K"],
    w: Float[Array, "B T H #V"],
    segment_ids: Int[Array, "B T"],
    state: Float[Array, "B H K V"] | None = None,
    *,
    gate: tuple[Float[Array, " H"], Float[Array, "H K"]] | None = None,
    implementation: Implementation = "chunked",
    axes: MeshAxes = UNSHARDED,
    chunk_size: int = 16,
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H K V"]]:
    """Returns the outputs and the final state, which is float32. `q` is already scaled.

    `g` is the float32 log-decay; or, given `gate` = (A_log, dt_bias), the f from which `reference.log_decay` forms it.
    With b = w = β, one number for each head and token, this is KDA (arXiv 2510.26692). With one such g as well, it is
    Gated DeltaNet (arXiv 2412.06464). `segment_ids` never decrease along a row, and `state` belongs to the document
    of the row's first token. Only the chunked form has a choice of `chunk_size`.
    """
    if state is None:
        state = jnp.zeros((len(k), *k.shape[2:], v.shape[-1]), jnp.float32)
    g, b, w = jnp.broadcast_to(g, k.shape), jnp.broadcast_to(b, k.shape), jnp.broadcast_to(w, v.shape)
    fn = select("delta_rule", implementation, chunk_size=chunk_size)
    signature = f"BTHK,BTHK,BTHV,BTHK,BTHK,BTHV,BT,BHKV{',H,HK' if gate else ''}->BTHV,BHKV"
    return per_device(fn, signature, axes, q, k, v, g, b, w, segment_ids, state, *gate or ())

"""Causal attention within documents, with grouped heads and any sizes of key and value."""

from jaxtyping import Array, Float, Int

from kernels_pallas.dispatch import UNSHARDED, Implementation, MeshAxes, per_device, select


def attention(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T G K"],
    v: Float[Array, "B T G V"],
    segment_ids: Int[Array, "B T"],
    *,
    implementation: Implementation = "chunked",
    axes: MeshAxes = UNSHARDED,
) -> Float[Array, "B T H V"]:
    """A token sees itself and the earlier tokens with its segment id. Scores are scaled by K^-½."""
    fn, scale = select("attention", implementation), q.shape[-1] ** -0.5
    return per_device(lambda *x: fn(*x, scale), "BTHK,BTGK,BTGV,BT->BTHV", axes, q, k, v, segment_ids)

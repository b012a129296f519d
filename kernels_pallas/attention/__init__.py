"""Causal attention within documents, with grouped heads and any sizes of key and value."""

from jaxtyping import Array, Float, Int

from kernels_pallas.dispatch import UNSHARDED, Implementation, MeshAxes, per_device, select
from kernels_pallas.rows import starts


def attention(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T G K"],
    v: Float[Array, "B T G V"],
    segment_ids: Int[Array, "B T"],
    *,
    window: int | None = None,
    implementation: Implementation = "chunked",
    axes: MeshAxes = UNSHARDED,
) -> Float[Array, "B T H V"]:
    """A token sees itself and the earlier tokens of its document, at most `window` in all. The scale is K^-½.

    A document is a run of equal segment ids.
    """
    segment_ids = starts(segment_ids).cumsum(1)
    fn, scale = select("attention", implementation), q.shape[-1] ** -0.5
    return per_device(lambda *x: fn(*x, scale, window), "BTHK,BTGK,BTGV,BT->BTHV", axes, q, k, v, segment_ids)

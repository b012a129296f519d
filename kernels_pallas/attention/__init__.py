"""Causal attention within documents, with grouped heads and any sizes of key and value."""

from collections.abc import Sequence

from jaxtyping import Array, Float, Int

from kernels_pallas.attention.packing import Packing
from kernels_pallas.dispatch import PALLAS, UNSHARDED, Implementation, MeshAxes, operation, per_device, select
from kernels_pallas.sequences import starts


@operation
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


@operation
def qkv_attention(
    packed: Float[Array, "B T G S K"],
    v: Float[Array, "B T G K"] | None,
    norms: Float[Array, "2 K"] | None,
    positions: Int[Array, "B T"],
    segment_ids: Int[Array, "B T"],
    *,
    frequencies: Sequence[float],
    eps: float = 1e-6,
    window: int | None = None,
    implementation: Implementation = "chunked",
    axes: MeshAxes = UNSHARDED,
) -> Float[Array, "B T G R K"]:
    """Applies QK-norm, RoPE and `attention` to the result of one fused QKV projection.

    Each of the G groups in `packed` holds R queries, then its key, and then its value unless `v` gives that. `norms`
    are the weights of the queries' and the keys' RMSNorm, if they have one. RoPE turns channels m and m + M by
    `frequencies[m]` radians for each position.
    """
    queries = packed.shape[3] - (2 if v is None else 1)
    packing = Packing(queries, packed.shape[3], packed.shape[4], tuple(frequencies), eps)

    def attend(packed: Array, v: Array | None, norms: Array | None, positions: Array, segment_ids: Array) -> Array:
        if implementation in PALLAS:
            kernel = select("attention", implementation, "qkv_attention")
            y = kernel(packed, v, norms, positions, segment_ids, packing, window)
        else:
            q, k, v = packing.unpack(packed, v, norms, positions)
            y = select("attention", implementation)(q, k, v, segment_ids, packing.size**-0.5, window)
        return y.reshape(*packed.shape[:3], queries, -1)

    inputs = packed, v, norms, positions, starts(segment_ids).cumsum(1)
    return per_device(attend, "BTHSK,BTHK,NK,BT,BT->BTHRK", axes, *inputs)

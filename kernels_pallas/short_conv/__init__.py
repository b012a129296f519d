"""The short causal convolution in front of recurrent mixers, with its SiLU."""

import functools

from jaxtyping import Array, Float, Int

from kernels_pallas.dispatch import UNSHARDED, Implementation, MeshAxes, per_device, select


def short_conv(
    x: Float[Array, "B T H K"],
    taps: Float[Array, "W H K"],
    bias: Float[Array, "H K"],
    positions: Int[Array, "B T"],
    *,
    length: float | None = None,
    implementation: Implementation = "chunked",
    axes: MeshAxes = UNSHARDED,
) -> Float[Array, "B T H K"]:
    """`positions` count from each document's start. Given a `length`, each head's output is scaled to have it."""
    fn = functools.partial(select("short_conv", implementation), length=length)
    return per_device(fn, "BTHK,WHK,HK,BT->BTHK", axes, x, taps, bias, positions)

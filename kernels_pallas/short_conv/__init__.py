"""The short causal convolution in front of recurrent mixers, with its SiLU."""

import functools
from collections.abc import Sequence

from jaxtyping import Array, Float, Int

from kernels_pallas.dispatch import UNSHARDED, Implementation, MeshAxes, operation, per_device, select


@operation
def short_conv(
    x: Float[Array, "B T H K"],
    taps: Float[Array, "W H K"],
    bias: Float[Array, "H K"] | None,
    positions: Int[Array, "B T"],
    *,
    lengths: Sequence[float | None] = (None,),
    implementation: Implementation = "chunked",
    axes: MeshAxes = UNSHARDED,
) -> Float[Array, "B T H K"]:
    """`positions` count from each document's start.

    A head's channels form one equal part for each of `lengths`, such as a query, a key and a value. Each part of the
    output is scaled to its length, or left as it is for None.
    """
    fn = functools.partial(select("short_conv", implementation), lengths=tuple(lengths))
    return per_device(fn, "BTHK,WHK,HK,BT->BTHK", axes, x, taps, bias, positions)

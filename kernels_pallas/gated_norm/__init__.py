"""The output norm of Gated DeltaNet-2: RMSNorm over each head, times a sigmoid gate."""

import functools

from jaxtyping import Array, Float

from kernels_pallas.dispatch import UNSHARDED, Implementation, MeshAxes, operation, per_device, select, uses_pallas
from kernels_pallas.gated_norm import reference


@operation
def gated_norm(
    x: Float[Array, "B T H K"],
    gate: Float[Array, "B T H K"],
    weight: Float[Array, " K"],
    bias: Float[Array, "H K"],
    *,
    eps: float,
    implementation: Implementation = "chunked",
    axes: MeshAxes = UNSHARDED,
) -> Float[Array, "B T H K"]:
    """Returns weight ⊙ rms(x) ⊙ σ(gate + bias), computed in float32 and rounded to the type of `x`."""
    if not uses_pallas("gated_norm", implementation):  # There is no recurrence, so the chunked form is the reference.
        return reference.gated_norm(x, gate, weight, bias, eps)
    fn = functools.partial(select("gated_norm", implementation), eps=eps)
    return per_device(fn, "BTHK,BTHK,K,HK->BTHK", axes, x, gate, weight, bias)

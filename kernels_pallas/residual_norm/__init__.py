"""What a sublayer reads from the residual stream: attention over its sources (arXiv 2603.15031), then RMSNorm.

Both operations return their sources as they are. Use those from then on, and the backward kernels add their own
gradients to the later ones in the same pass over memory.
"""

from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.dispatch import UNSHARDED, Implementation, MeshAxes, operation, select, uses_pallas
from kernels_pallas.residual_norm import reference
from kernels_pallas.residual_norm.reference import Mixture

Sources = tuple[Float[Array, "B T D"], ...]


@operation
def residual_norm(
    sources: Sources,
    probe: Float[Array, " D"],
    weight: Float[Array, " D"],
    earlier: Mixture | None = None,
    *,
    eps: float,
    dtype: DTypeLike,
    implementation: Implementation = "chunked",
    axes: MeshAxes = UNSHARDED,
) -> tuple[Float[Array, "B T D"], Sources]:
    """Attends over `sources`, and over those that `residual_mix` has summed into `earlier` for the same probe.

    With one source in all, `probe` has no effect and this is plain RMSNorm.
    """
    if not uses_pallas("residual_norm", implementation):  # With no recurrence, the chunked form is the reference.
        return reference.residual_norm(sources, probe, weight, earlier, eps, dtype), sources
    return select("residual_norm", implementation)(sources, probe, weight, earlier, eps, dtype, axes)


@operation
def residual_mix(
    sources: Sources,
    probes: Float[Array, "Q D"],
    *,
    eps: float,
    dtype: DTypeLike,
    implementation: Implementation = "chunked",
    axes: MeshAxes = UNSHARDED,
) -> tuple[tuple[Mixture, ...], Sources]:
    """Reads the sources once for all the probes, and returns a mixture of type `dtype` for each."""
    if not uses_pallas("residual_mix", implementation):
        return reference.residual_mix(sources, probes, eps, dtype), sources
    return select("residual_norm", implementation, "residual_mix")(sources, probes, eps, dtype, axes)

"""What a sublayer reads from the residual stream: attention over its sources (arXiv 2603.15031), then RMSNorm."""

import functools

from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.dispatch import UNSHARDED, Implementation, MeshAxes, per_device, select
from kernels_pallas.residual_norm import reference


def residual_norm(
    sources: tuple[Float[Array, "B T D"], ...],
    probe: Float[Array, " D"],
    weight: Float[Array, " D"],
    *,
    eps: float,
    dtype: DTypeLike,
    implementation: Implementation = "chunked",
    axes: MeshAxes = UNSHARDED,
) -> tuple[Float[Array, "B T D"], tuple[Float[Array, "B T D"], ...]]:
    """With one source, `probe` has no effect. The sources come back as they are: use these from here on, and the
    backward kernel adds its gradients to the later ones in the same pass over memory.
    """
    if implementation in ("reference", "chunked"):  # There is no recurrence, so the two are one.
        return reference.residual_norm(sources, probe, weight, eps, dtype), sources
    fn = functools.partial(select("residual_norm", implementation), eps=eps, dtype=dtype)
    layouts = ",BTD" * len(sources)
    y, *same = per_device(fn, f"D,D{layouts}->BTD{layouts}", axes, probe, weight, *sources)
    return y, tuple(same)

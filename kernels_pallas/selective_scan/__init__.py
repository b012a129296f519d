"""The scan of Mamba-1: a linear recurrence with a decay for each channel, state element and token."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.dispatch import UNSHARDED, Implementation, MeshAxes, operation, per_device, select


@operation
def selective_scan(
    x: Float[Array, "B T E"],
    dt: Float[Array, "B T E"],
    a: Float[Array, "E N"],
    b: Float[Array, "B T N"],
    c: Float[Array, "B T N"],
    segment_ids: Int[Array, "B T"],
    state: Float[Array, "B E N"] | None = None,
    *,
    implementation: Implementation = "chunked",
    axes: MeshAxes = UNSHARDED,
    chunk_size: int = 32,
) -> tuple[Float[Array, "B T E"], Float[Array, "B E N"]]:
    """Returns the outputs and the final state.

    `dt` is the step size Δ and `a` is negative; they and the states are float32. `segment_ids` never decrease along
    a sequence, and `state` belongs to the document of its first token. Channels are sharded as heads are. Only the
    chunked form has a choice of `chunk_size`.
    """
    if state is None:
        state = jnp.zeros((len(x), *a.shape), jnp.float32)
    fn = select("selective_scan", implementation, chunk_size=chunk_size)
    return per_device(fn, "BTH,BTH,HN,BTN,BTN,BT,BHN->BTH,BHN", axes, x, dt, a, b, c, segment_ids, state)

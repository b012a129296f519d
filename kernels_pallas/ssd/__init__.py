"""The scan of Mamba-2: a linear recurrence with one decay for each head and token."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.dispatch import UNSHARDED, Implementation, MeshAxes, operation, per_device, select


@operation
def ssd(
    x: Float[Array, "B T H P"],
    log_decay: Float[Array, "B T H"],
    b: Float[Array, "B T G N"],
    c: Float[Array, "B T G N"],
    segment_ids: Int[Array, "B T"],
    state: Float[Array, "B H P N"] | None = None,
    *,
    implementation: Implementation = "chunked",
    axes: MeshAxes = UNSHARDED,
    chunk_size: int = 64,
) -> tuple[Float[Array, "B T H P"], Float[Array, "B H P N"]]:
    """Returns the outputs and the final state.

    `x` already includes the step size Δ. `segment_ids` never decrease along a sequence, and `state` belongs to the
    document of its first token. `log_decay` and the states are float32. Only the chunked form has a choice of
    `chunk_size`.
    """
    if state is None:
        state = jnp.zeros((x.shape[0], *x.shape[2:], b.shape[-1]), jnp.float32)
    fn = select("ssd", implementation, chunk_size=chunk_size)
    return per_device(fn, "BTHP,BTH,BTGN,BTGN,BT,BHPN->BTHP,BHPN", axes, x, log_decay, b, c, segment_ids, state)

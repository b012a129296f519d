"""The scan of Mamba-3: SSD's recurrence under the trapezoidal rule, with R writes and reads for each token."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.dispatch import UNSHARDED, Implementation, MeshAxes, operation, per_device
from kernels_pallas.mamba3 import chunked, reference, via_ssd
from kernels_pallas.mamba3.reference import State
from kernels_pallas.ssd import ssd


@operation
def mamba3(
    x: Float[Array, "B T H R P"],
    log_decay: Float[Array, "B T H"],
    gamma: Float[Array, "B T H"],
    rho: Float[Array, "B T H"],
    b: Float[Array, "B T H R N"],
    c: Float[Array, "B T H R N"],
    segment_ids: Int[Array, "B T"],
    state: State | None = None,
    *,
    implementation: Implementation = "chunked",
    axes: MeshAxes = UNSHARDED,
    chunk_size: int = 64,
) -> tuple[Float[Array, "B T H R P"], State]:
    """Returns the outputs and the final state. `b` and `c` are already rotated.

    `gamma` weighs a token's own write and `rho` that of the token before it; they and `log_decay` are float32.
    `segment_ids` never decrease along a sequence, and `state` belongs to the document of its first token. `ssd`
    does the work, except in the reference and in MIMO's chunked form. `chunk_size` counts tokens × R.
    """
    if state is None:
        matrix = jnp.zeros((len(x), x.shape[2], x.shape[-1], b.shape[-1]), jnp.float32)
        state = State(matrix, jnp.zeros_like(x[:, 0]), jnp.zeros_like(b[:, 0]))
    tokens = x, log_decay, gamma, rho, b, c, segment_ids
    if implementation == "reference":
        y, matrix = reference.mamba3(*tokens, state)
    elif implementation == "chunked" and x.shape[3] > 1:  # On a CPU, SSD takes about 1.5 times as long at R = 4.
        signature = "BTHRP,BTH,BTH,BTH,BTHRN,BTHRN,BT,BHPN,BHRP,BHRN->BTHRP,BHPN"
        y, matrix = per_device(
            functools.partial(chunked.mamba3, chunk_size=chunk_size), signature, axes, *tokens, *state
        )
    else:
        scan = functools.partial(ssd, implementation=implementation, axes=axes, chunk_size=chunk_size)
        y, matrix = via_ssd.mamba3(*tokens, state, scan)
    return y, State(matrix, x[:, -1], b[:, -1])

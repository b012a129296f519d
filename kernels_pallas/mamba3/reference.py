"""The trapezoidal scan of Mamba-3 (arXiv 2603.15569), token by token in float32: the specification.

Z_t = Σ_r x_{t,r} b_{t,r}ᵀ        S_t = exp(a_t) (S_{t−1} + ρ_t Z_{t−1}) + γ_t Z_t        y_{t,r} = S_t c_{t,r}
S and Z are zero before the start of a document.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.sequences import starts


class State(NamedTuple):
    """S, and the last token's x and b, from which its Z follows."""

    matrix: Float[Array, "B H P N"]
    x: Float[Array, "B H R P"]
    b: Float[Array, "B H R N"]


def mamba3(
    x: Float[Array, "B T H R P"],
    log_decay: Float[Array, "B T H"],
    gamma: Float[Array, "B T H"],
    rho: Float[Array, "B T H"],
    b: Float[Array, "B T H R N"],
    c: Float[Array, "B T H R N"],
    segment_ids: Int[Array, "B T"],
    state: State,
) -> tuple[Float[Array, "B T H R P"], Float[Array, "B H P N"]]:
    def outer(x: Array, b: Array) -> Array:
        return jnp.einsum("BHRP,BHRN->BHPN", x, b, precision="highest", preferred_element_type=jnp.float32)

    def step(carry: tuple[Array, Array], token: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        (matrix, before), (x, b, c, decay, gamma, rho) = carry, token
        now = outer(x, b)
        matrix = decay * (matrix + rho * before) + gamma * now
        return (matrix, now), jnp.einsum("BHPN,BHRN->BHRP", matrix, c, precision="highest")

    continues = ~starts(segment_ids)
    scalars = (v[..., None, None] for v in (jnp.exp(log_decay) * continues[..., None], gamma, rho))
    tokens = tuple(v.astype(jnp.float32).swapaxes(0, 1) for v in (x, b, c, *scalars))
    (matrix, _), y = jax.lax.scan(step, (state.matrix, outer(state.x, state.b)), tokens)
    return y.swapaxes(0, 1).astype(x.dtype), matrix

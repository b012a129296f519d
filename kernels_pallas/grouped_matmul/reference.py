"""Every row against every matrix, keeping its own group's result: the specification."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def grouped_matmul(x: Float[Array, "M I"], w: Float[Array, "E O I"], sizes: Int[Array, " E"]) -> Float[Array, "M O"]:
    group = jnp.searchsorted(sizes.cumsum(), jnp.arange(len(x)), side="right")

    @jax.checkpoint
    def add(y: Array, expert: tuple[Array, Array]) -> tuple[Array, None]:
        product = jnp.einsum("MI,OI->MO", x.astype(jnp.float32), expert[1], precision="highest")
        return y + (group == expert[0])[:, None] * product, None

    return jax.lax.scan(add, jnp.zeros((len(x), w.shape[1])), (jnp.arange(len(w)), w))[0].astype(x.dtype)

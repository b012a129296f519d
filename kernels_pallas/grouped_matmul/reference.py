"""Every row against every matrix, keeping its own group's result: the specification."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def grouped_matmul(x: Float[Array, "M I"], w: Float[Array, "E O I"], sizes: Int[Array, " E"]) -> Float[Array, "M O"]:
    group = jnp.searchsorted(sizes.cumsum(), jnp.arange(len(x)), side="right")
    y = jnp.einsum("ME,MI,EOI->MO", jax.nn.one_hot(group, len(w)), x.astype(jnp.float32), w, precision="highest")
    return y.astype(x.dtype)

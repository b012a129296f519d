"""The gated norm on GPUs, in one pass over memory each way.

r = 1 / sqrt(mean(x²) + ε)        n = r x        s = σ(gate + bias)
y = weight ⊙ n ⊙ s        g = weight ⊙ s ⊙ dy        dx = r (g − n mean(g ⊙ n))        d gate = g ⊙ n ⊙ (1 − s)
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas.mosaic import strips
from kernels_pallas.mosaic.copies import store_directly, tokens
from kernels_pallas.mosaic.launch import check_shapes, launch
from kernels_pallas.mosaic.tiles import Ref, pad, sigmoid

MAX_HEAD_SIZE = 256  # A strip and its gradients stay in registers.
STRIPS = 8  # For each block of the backward kernel, which sums the weights' gradients over them.


class Settings(NamedTuple):
    size: int  # Of a head, before padding.
    eps: float
    interpret: bool

    def normalise(self, x: Array) -> tuple[Array, Array]:
        """Returns n and r."""
        x = x.astype(jnp.float32)
        r = strips.per_row(lax.rsqrt(jnp.square(x).sum(axis=1) * (1 / self.size) + self.eps), x.shape)
        return r * x, r


def gated_norm(
    x: Float[Array, "B T H K"],
    gate: Float[Array, "B T H K"],
    weight: Float[Array, " K"],
    bias: Float[Array, "H K"],
    *,
    eps: float,
    interpret: bool,
) -> Float[Array, "B T H K"]:
    (batch, length, heads, size), sizes = x.shape, dict(zip("BTHK", x.shape, strict=True))
    check_shapes(sizes, gate=(gate, "BTHK"), weight=(weight, "K"), bias=(bias, "HK"))
    if size > MAX_HEAD_SIZE:
        raise ValueError(f"The Pallas gated norm takes head sizes up to {MAX_HEAD_SIZE}, not {size}")
    vectors = pad(jnp.stack([jnp.broadcast_to(weight, bias.shape), bias], axis=1), 2)
    padded = (pad(pad(v.reshape(-1, heads, size), 0, to=STRIPS * strips.TALL), 2) for v in (x, gate))
    return _gated_norm(*padded, vectors, Settings(size, eps, interpret))[: batch * length, :, :size].reshape(x.shape)


@functools.partial(jax.jit, static_argnames="settings")
def forward(x: Array, gate: Array, vectors: Array, settings: Settings) -> Array:
    strip = 2 * strips.TALL, x.shape[2]

    def kernel(point: list[Array], x: Ref, gate: Ref, vectors: Ref, y: Ref) -> None:
        head, here = point[0], (tokens(point[1], strip[0]), point[0])
        values, logits = strips.load(x.at[here]), strips.load(gate.at[here])
        weight, bias = (strips.load_per_column(vectors.at[head, i], strip) for i in range(2))
        store_directly(weight * settings.normalise(values)[0] * sigmoid(logits + bias), y.at[here])

    inputs, grid = [x, gate, vectors], {"head": x.shape[1], "strip": len(x) // strip[0]}
    return launch("gated_norm_forward", kernel, inputs, outputs=[x], grid=grid, interpret=settings.interpret)[0]


@functools.partial(jax.jit, static_argnames="settings")
def backward(x: Array, gate: Array, vectors: Array, dy: Array, settings: Settings) -> tuple[Array, Array, Array]:
    strip, blocks = (strips.TALL, x.shape[2]), len(x) // (STRIPS * strips.TALL)

    def kernel(point: list[Array], *refs: Ref) -> None:
        x, gate, vectors, dy, dx, d_gate, d_vectors, buffer = refs
        head, block = point
        weight, bias = (strips.load_per_column(vectors.at[head, i], strip) for i in range(2))

        def visit(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            here = tokens(block * STRIPS + i, strip[0]), head
            values, logits, d_out = (strips.load(ref.at[here]) for ref in (x, gate, dy))
            (n, r), s = settings.normalise(values), sigmoid(logits + bias)
            g = weight * s * d_out
            d_logits = g * n * (1 - s)
            store_directly(r * (g - n * strips.per_row((g * n).sum(axis=1) * (1 / settings.size), strip)), dx.at[here])
            store_directly(d_logits, d_gate.at[here])
            return sums[0] + s * d_out * n, sums[1] + d_logits

        sums = lax.fori_loop(0, STRIPS, visit, (strips.zeros(strip),) * 2)
        strips.store_column_sums(sums, buffer, d_vectors.at[block, head])

    dx, d_gate, d_vectors = launch(
        "gated_norm_backward",
        kernel,
        [x, gate, vectors, dy],
        outputs=[x, gate, jax.ShapeDtypeStruct((blocks, *vectors.shape), jnp.float32)],
        grid={"head": x.shape[1], "block": blocks},
        scratch=[plgpu.SMEM((2, *strip), jnp.float32)],
        interpret=settings.interpret,
    )
    return dx, d_gate, d_vectors.sum(0)


_gated_norm = jax.custom_vjp(forward, nondiff_argnums=(3,))
_gated_norm.defvjp(lambda *args: (forward(*args), args[:3]), lambda settings, saved, dy: backward(*saved, dy, settings))

"""The residual stream's read and norm on GPUs, in one pass over memory each way. With r = 1 / sqrt(mean(·²) + ε):

z_i = r_i s_i·probe        p = softmax(z)        x = Σ_i p_i s_i        y = weight ⊙ r x

dx = r (g − r² x mean(g ⊙ x)) with g = weight ⊙ dy        dz_i = p_i (dx·s_i − dx·x)
ds_i = p_i dx + dz_i r_i (probe − z_i r_i s_i / D)
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.mosaic import strips
from kernels_pallas.mosaic.copies import store_directly, tokens
from kernels_pallas.mosaic.launch import check_shapes, launch
from kernels_pallas.mosaic.tiles import BLOCK, Ref, pad

MAX_BYTES = 40 << 10  # Of a strip's sources. They and their gradients stay in registers.
STRIPS = 8  # For each block of the backward kernel, which sums the weights' gradients over them.


class Shape(NamedTuple):
    rows: int  # Of a strip.
    width: int  # Before padding.
    eps: float
    dtype: Any
    interpret: bool

    def inverse_rms(self, x: Array) -> Array:
        return lax.rsqrt(jnp.square(x).sum(axis=1) * (1 / self.width) + self.eps)


def residual_norm(
    probe: Float[Array, " D"],
    weight: Float[Array, " D"],
    *sources: Float[Array, "B T D"],
    eps: float,
    dtype: DTypeLike,
    interpret: bool,
) -> tuple[Float[Array, "B T D"], ...]:
    """Returns y and the sources."""
    batch, length, width = sources[0].shape
    named = {f"source {i}": (source, "BTD") for i, source in enumerate(sources)}
    check_shapes({"B": batch, "T": length, "D": width}, probe=(probe, "D"), weight=(weight, "D"), **named)
    size = width * sum(source.dtype.itemsize for source in sources)
    if size > MAX_BYTES or width > 8192:
        raise ValueError(f"The Pallas norm has no room for {len(sources)} sources of width {width}")
    rows = strips.ROWS if strips.ROWS * size <= MAX_BYTES and width <= 1024 else 1

    def columns(x: Array) -> Array:
        return pad(x, 1, to=strips.WIDE if rows == 1 else BLOCK)

    padded = tuple(columns(pad(source.reshape(-1, width), 0, to=rows * STRIPS)) for source in sources)
    y, same = _read(padded, columns(jnp.stack([probe, weight])), Shape(rows, width, eps, jnp.dtype(dtype), interpret))
    return tuple(x[: batch * length, :width].reshape(batch, length, width) for x in (y, *same))


def _wide(source: Array) -> Array:
    """In float32, anew for each use: kept so, the sources would take twice the registers."""
    return lax.optimization_barrier(source).astype(jnp.float32)


def _mix(sources: Sequence[Array], probe: Array, shape: Shape) -> tuple[Array, list[Array], list[Array], list[Array]]:
    """x, and for each source p, z and r."""
    if len(sources) == 1:
        return sources[0].astype(jnp.float32), [], [], []
    r, z = [], []
    for s in map(_wide, sources):
        r.append(shape.inverse_rms(s))
        z.append((s * probe).sum(axis=1) * r[-1])
    top = functools.reduce(jnp.maximum, z)
    exps = [jnp.exp(score - top) for score in z]
    scale = jnp.square(lax.rsqrt(functools.reduce(jnp.add, exps)))
    p = [e * scale for e in exps]
    terms = (strips.per_row(share, s.shape) * _wide(s) for share, s in zip(p, sources, strict=True))
    return functools.reduce(jnp.add, terms), p, z, r


@functools.partial(jax.jit, static_argnames="shape")
def forward(sources: tuple[Array, ...], vectors: Array, shape: Shape) -> Array:
    strip = shape.rows, vectors.shape[1]

    def kernel(point: list[Array], sources: tuple[Ref, ...], vectors: Ref, y: Ref) -> None:
        here = tokens(point[0], shape.rows)
        loaded = [strips.load(source.at[here]) for source in sources]
        probe, weight = (strips.load_per_column(vectors.at[i], strip) for i in range(2))
        x = _mix(loaded, probe, shape)[0]
        store_directly(weight * x * strips.per_row(shape.inverse_rms(x), strip), y.at[here])

    return launch(
        f"residual_norm_forward_of_{len(sources)}",
        kernel,
        [sources, vectors],
        outputs=[jax.ShapeDtypeStruct(sources[0].shape, shape.dtype)],
        grid={"strip": len(sources[0]) // shape.rows},
        interpret=shape.interpret,
    )[0]


@functools.partial(jax.jit, static_argnames="shape")
def backward(
    sources: tuple[Array, ...], vectors: Array, dy: Array, later: tuple[Array, ...], shape: Shape
) -> tuple[tuple[Array, ...], Array]:
    """`later` is what the sources' gradients have gathered from later in the model."""
    strip, blocks = (shape.rows, vectors.shape[1]), len(dy) // (shape.rows * STRIPS)
    per_row = functools.partial(strips.per_row, shape=strip)

    def kernel(point: list[Array], *refs: Ref) -> None:
        sources, vectors, dy, later, d_sources, d_vectors = refs

        def visit(n: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            here, (d_probe, d_weight) = tokens(point[0] * STRIPS + n, shape.rows), sums
            loaded, d_out = [strips.load(source.at[here]) for source in sources], strips.load(dy.at[here])
            x, p, z, r = _mix(loaded, strips.load_per_column(vectors.at[0], strip), shape)
            scale, g = shape.inverse_rms(x), strips.load_per_column(vectors.at[1], strip) * d_out
            d_weight += d_out * (x * per_row(scale))
            dx = per_row(scale) * (g - x * per_row(scale * scale * (g * x).sum(axis=1) * (1 / shape.width)))
            mean = (dx * x).sum(axis=1)
            for i, ds in enumerate([strips.load(gathered.at[here]) for gathered in later]):
                if p:
                    s = _wide(loaded[i])
                    pull = p[i] * ((dx * s).sum(axis=1) - mean) * r[i]
                    d_probe += per_row(pull) * s
                    ds += per_row(pull) * strips.load_per_column(vectors.at[0], strip)
                    ds -= per_row(pull * z[i] * r[i] * (1 / shape.width)) * s
                store_directly(ds + (per_row(p[i]) * dx if p else dx), d_sources[i].at[here])
            return d_probe, d_weight

        for i, total in enumerate(lax.fori_loop(0, STRIPS, visit, (strips.zeros(strip),) * 2)):
            store_directly(total.sum(axis=0), d_vectors.at[point[0], i])

    d_sources, d_vectors = launch(
        f"residual_norm_backward_of_{len(sources)}",
        kernel,
        [sources, vectors, dy, later],
        outputs=[sources, jax.ShapeDtypeStruct((blocks, *vectors.shape), jnp.float32)],
        grid={"block": blocks},
        interpret=shape.interpret,
    )
    return d_sources, d_vectors.sum(0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _read(sources: tuple[Array, ...], vectors: Array, shape: Shape) -> tuple[Array, tuple[Array, ...]]:
    return forward(sources, vectors, shape), sources


_read.defvjp(
    lambda sources, vectors, shape: (_read(sources, vectors, shape), (sources, vectors)),
    lambda shape, saved, cotangents: backward(*saved, *cotangents, shape),
)

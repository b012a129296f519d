"""A sublayer's read and norm on GPUs, in one pass over memory each way. With r = 1 / sqrt(mean(·²) + ε):

z_i = r_i s_i·probe        p = softmax(z)        x = Σ_i p_i s_i        y = weight ⊙ r x

dx = r (g − r² x mean(g ⊙ x)) with g = weight ⊙ dy        dz_i = p_i (dx·s_i − dx·x)
ds_i = p_i dx + dz_i r_i (probe − z_i r_i s_i / D)

An earlier mixture counts as one more source, with the score `top` and `mass` times its weight in the denominator. So
its gradients are d total = p dx and d mass = −p dx·x.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from kernels_pallas.mosaic import strips
from kernels_pallas.mosaic.copies import store_directly, tokens
from kernels_pallas.mosaic.launch import launch
from kernels_pallas.mosaic.tiles import Ref, reciprocal
from kernels_pallas.residual_norm.reference import Mixture

STRIPS = 8  # For each block of the backward kernel, which sums the weights' gradients over them.


class Shape(NamedTuple):
    rows: int  # Of a strip.
    width: int  # Before padding.
    eps: float
    dtype: Any
    interpret: bool

    def inverse_rms(self, x: Array) -> Array:
        return lax.rsqrt(jnp.square(x).sum(axis=1) * (1 / self.width) + self.eps)


def wide(source: Array) -> Array:
    """Converts to float32 anew for each use: kept so, the sources would take twice the registers."""
    return lax.optimization_barrier(source).astype(jnp.float32)


def weighted_sum(shares: Sequence[Array], values: Sequence[Array]) -> Array:
    terms = (strips.per_row(share, s.shape) * wide(s) for share, s in zip(shares, values, strict=True))
    return functools.reduce(jnp.add, terms)


def _load(earlier: Mixture | None, here: Any) -> Mixture | None:
    if earlier is None:
        return None
    total = strips.load(earlier.total.at[here])
    return Mixture(total, *(strips.load_row_values(ref.at[here], total.shape) for ref in earlier[1:]))


def _attend(
    sources: list[Array], earlier: Mixture | None, probe: Array, shape: Shape
) -> tuple[Array, list[Array], list[Array], list[Array]]:
    """Returns x, and for each source p, z and r. The last p is the earlier mixture's, if there is one."""
    if len(sources) == 1 and earlier is None:
        return sources[0].astype(jnp.float32), [], [], []
    r, z = [], []
    for s in map(wide, sources):
        r.append(shape.inverse_rms(s))
        z.append((s * probe).sum(axis=1) * r[-1])
    values, scores = ([*sources, earlier.total], [*z, earlier.top]) if earlier else (sources, z)
    top = functools.reduce(jnp.maximum, scores)
    exps = [jnp.exp(score - top) for score in scores]
    # The mass is at least 1, except in rows that are padding.
    masses = [*exps[:-1], exps[-1] * jnp.maximum(earlier.mass, 2.0**-20)] if earlier else exps
    scale = reciprocal(functools.reduce(jnp.add, masses))
    p = [e * scale for e in exps]
    return weighted_sum(p, values), p, z, r


def _name(direction: str, sources: Sequence[Array], earlier: Mixture | None) -> str:
    return f"residual_norm_{direction}_of_{len(sources)}{'_and_mixture' if earlier else ''}"


@functools.partial(jax.jit, static_argnames="shape")
def forward(vectors: tuple[Array, Array], sources: tuple[Array, ...], earlier: Mixture | None, shape: Shape) -> Array:
    """`vectors` is the probe and the norm's weight."""
    count, width = (earlier.total if earlier else sources[0]).shape
    strip = shape.rows, width

    def kernel(point: list[Array], vectors: Ref, sources: tuple[Ref, ...], earlier: Mixture | None, y: Ref) -> None:
        here = tokens(point[0], shape.rows)
        loaded, mixture = [strips.load(source.at[here]) for source in sources], _load(earlier, here)
        probe, weight = (strips.load_per_column(vector, strip) for vector in vectors)
        x = _attend(loaded, mixture, probe, shape)[0]
        store_directly(weight * x * strips.per_row(shape.inverse_rms(x), strip), y.at[here])

    return launch(
        _name("forward", sources, earlier),
        kernel,
        [vectors, sources, earlier],
        outputs=[jax.ShapeDtypeStruct((count, width), shape.dtype)],
        grid={"strip": count // shape.rows},
        interpret=shape.interpret,
    )[0]


@functools.partial(jax.jit, static_argnames="shape")
def backward(
    vectors: tuple[Array, Array],
    sources: tuple[Array, ...],
    earlier: Mixture | None,
    y: Array,
    dy: Array,
    later: tuple[Array, ...],
    shape: Shape,
) -> tuple[tuple[Array, ...], tuple[Array, ...], Mixture | None]:
    """`later` is what the sources' gradients have gathered from later in the model."""
    strip, blocks = (shape.rows, dy.shape[1]), len(dy) // (shape.rows * STRIPS)
    per_row = functools.partial(strips.per_row, shape=strip)

    def kernel(point: list[Array], *refs: Ref) -> None:
        (probe, weight), sources, earlier, dy, later, d_vectors, d_sources, d_earlier = refs

        def visit(n: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            here, (d_probe, d_weight) = tokens(point[0] * STRIPS + n, shape.rows), sums
            loaded, d_out = [strips.load(source.at[here]) for source in sources], strips.load(dy.at[here])
            x, p, z, r = _attend(loaded, _load(earlier, here), strips.load_per_column(probe, strip), shape)
            scale, g = shape.inverse_rms(x), strips.load_per_column(weight, strip) * d_out
            d_weight += d_out * (x * per_row(scale))
            dx = per_row(scale) * (g - x * per_row(scale * scale * (g * x).sum(axis=1) * (1 / shape.width)))
            mean = (dx * x).sum(axis=1)
            for i, ds in enumerate([strips.load(gathered.at[here]) for gathered in later]):
                if p:
                    s = wide(loaded[i])
                    pull = p[i] * ((dx * s).sum(axis=1) - mean) * r[i]
                    d_probe += per_row(pull) * s
                    ds += per_row(pull) * strips.load_per_column(probe, strip)
                    ds -= per_row(pull * z[i] * r[i] * (1 / shape.width)) * s
                store_directly(ds + (per_row(p[i]) * dx if p else dx), d_sources[i].at[here])
            if earlier:
                store_directly(per_row(p[-1]) * dx, d_earlier[0].at[here])
                store_directly(-p[-1] * mean, d_earlier[1].at[here])
            return d_probe, d_weight

        for i, total in enumerate(lax.fori_loop(0, STRIPS, visit, (strips.zeros(strip),) * 2)):
            store_directly(total.sum(axis=0), d_vectors.at[point[0], i])

    d_vectors, d_sources, d_earlier = launch(
        _name("backward", sources, earlier),
        kernel,
        [vectors, sources, earlier, dy, later],
        outputs=[jax.ShapeDtypeStruct((blocks, 2, strip[1]), jnp.float32), sources, earlier[:2] if earlier else ()],
        grid={"block": blocks},
        interpret=shape.interpret,
    )
    d_mixture = Mixture(d_earlier[0], d_earlier[1], jnp.zeros_like(earlier.top)) if earlier else None
    return jnp.unstack(d_vectors.sum(0)), d_sources, d_mixture

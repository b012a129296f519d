"""The first phase of attention residuals on GPUs: the finished sources are read once for several probes q.

    z_qi = r_i s_i·probe_q        e_qi = exp(z_qi − top_q)        total_q = Σ_i e_qi s_i        mass_q = Σ_i e_qi

    pull_qi = r_i e_qi (d total_q · s_i + d mass_q)        d probe_q = Σ_i pull_qi s_i, summed over the tokens
    ds_i = Σ_q e_qi d total_q + pull_qi (probe_q − z_qi r_i s_i / D)

The probes' gradients would not fit in registers, so the kernel writes the pulls, and matrix products finish them.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kernels_pallas.mosaic import strips
from kernels_pallas.mosaic.copies import store_directly, tokens
from kernels_pallas.mosaic.launch import launch
from kernels_pallas.mosaic.tiles import Ref
from kernels_pallas.precision import matmul
from kernels_pallas.residual_norm.mosaic_norm import Shape, weighted_sum, wide
from kernels_pallas.residual_norm.reference import Mixture


@functools.partial(jax.jit, static_argnames="shape")
def forward(probes: Array, sources: tuple[Array, ...], _: None, shape: Shape) -> tuple[Mixture, ...]:
    count, width = sources[0].shape

    def kernel(point: list[Array], probes: Ref, sources: tuple[Ref, ...], mixtures: tuple[Mixture, ...]) -> None:
        here = tokens(point[0], shape.rows)
        loaded = [strips.load(source.at[here]) for source in sources]
        r = [shape.inverse_rms(wide(s)) for s in loaded]
        for q, mixture in enumerate(mixtures):
            probe = strips.load_per_column(probes.at[q], (shape.rows, width))
            scores = [(wide(s) * probe).sum(axis=1) * scale for s, scale in zip(loaded, r, strict=True)]
            top = functools.reduce(jnp.maximum, scores)
            exps = [jnp.exp(score - top) for score in scores]
            results = weighted_sum(exps, loaded), functools.reduce(jnp.add, exps), top
            for result, ref in zip(results, mixture, strict=True):
                store_directly(result, ref.at[here])

    per_token = jax.ShapeDtypeStruct((count,), jnp.float32)
    mixture = jax.ShapeDtypeStruct((count, width), shape.dtype), per_token, per_token
    return launch(
        f"residual_mix_forward_of_{len(sources)}",
        kernel,
        [probes, sources],
        outputs=[(Mixture._make(mixture),) * len(probes)],
        grid={"strip": count // shape.rows},
        interpret=shape.interpret,
    )[0]


@functools.partial(jax.jit, static_argnames="shape")
def backward(
    probes: Array,
    sources: tuple[Array, ...],
    _: None,
    mixtures: tuple[Mixture, ...],
    d_mixtures: tuple[Mixture, ...],
    later: tuple[Array, ...],
    shape: Shape,
) -> tuple[Array, tuple[Array, ...], None]:
    """`later` is what the sources' gradients have gathered from later in the model."""
    count, width = sources[0].shape
    strip = shape.rows, width
    per_row = functools.partial(strips.per_row, shape=strip)

    def kernel(point: list[Array], *refs: Ref) -> None:
        probes, sources, later, d_totals, d_masses, tops, d_sources, pulls = refs
        here = tokens(point[0], shape.rows)
        d_total = [strips.load(ref.at[here]) for ref in d_totals]
        d_mass, top = ([strips.load_row_values(ref.at[here], strip) for ref in some] for some in (d_masses, tops))
        for i, source in enumerate(sources):
            s, ds = (strips.load(ref.at[here]).astype(jnp.float32) for ref in (source, later[i]))
            r, shrink = shape.inverse_rms(s), []
            for q in range(len(d_total)):
                probe, d = strips.load_per_column(probes.at[q], strip), wide(d_total[q])
                z = (s * probe).sum(axis=1) * r
                e = jnp.exp(z - top[q])
                pull = r * e * ((d * s).sum(axis=1) + d_mass[q])
                store_directly(pull, pulls[i].at[q, here])
                ds += per_row(e) * d + per_row(pull) * probe
                shrink.append(pull * z)
            ds -= per_row(functools.reduce(jnp.add, shrink) * r * (1 / shape.width)) * s
            store_directly(ds, d_sources[i].at[here])

    d_totals, d_masses = [d.total for d in d_mixtures], [d.mass for d in d_mixtures]
    d_sources, pulls = launch(
        f"residual_mix_backward_of_{len(sources)}",
        kernel,
        [probes, sources, later, d_totals, d_masses, [mixture.top for mixture in mixtures]],
        outputs=[sources, [jax.ShapeDtypeStruct((len(probes), count), jnp.float32)] * len(sources)],
        grid={"strip": count // shape.rows},
        interpret=shape.interpret,
    )
    d_probes = [matmul("QN,ND->QD", pull, s, shape.dtype) for pull, s in zip(pulls, sources, strict=True)]
    return functools.reduce(jnp.add, d_probes), d_sources, None

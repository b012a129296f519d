"""The residual stream's operations on GPUs: padding, and running a pair of kernels on each device's own tokens."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.dispatch import MeshAxes
from kernels_pallas.mosaic import strips
from kernels_pallas.mosaic.launch import check_shapes
from kernels_pallas.mosaic.tiles import BLOCK, pad
from kernels_pallas.residual_norm import Sources, mosaic_mix, mosaic_norm
from kernels_pallas.residual_norm.mosaic_norm import STRIPS, Shape
from kernels_pallas.residual_norm.reference import Mixture

MAX_BYTES = 40 << 10  # Of the vectors that a kernel keeps in registers for a strip.


def residual_norm(
    sources: Sources,
    probe: Float[Array, " D"],
    weight: Float[Array, " D"],
    earlier: Mixture | None,
    eps: float,
    dtype: DTypeLike,
    axes: MeshAxes,
    *,
    interpret: bool,
) -> tuple[Float[Array, "B T D"], Sources]:
    values = (*sources, earlier.total) if earlier else sources
    _check(values, probe=probe, weight=weight)
    shape = _shape(values, sum(x.dtype.itemsize for x in values), eps, dtype, interpret)
    if earlier:
        earlier = earlier._replace(total=_widened(earlier.total, shape))
    vectors, sources = jax.tree.map(functools.partial(_widened, shape=shape), ((probe, weight), sources))
    kernels = Kernels(mosaic_norm.forward, mosaic_norm.backward, shape, axes)
    return jax.tree.map(lambda x: x[..., : shape.width], _apply(kernels, vectors, sources, earlier))


def residual_mix(
    sources: Sources, probes: Float[Array, "Q D"], eps: float, dtype: DTypeLike, axes: MeshAxes, *, interpret: bool
) -> tuple[tuple[Mixture, ...], Sources]:
    _check(sources, probe=probes[0])
    held = max(sum(x.dtype.itemsize for x in sources), len(probes) * jnp.dtype(dtype).itemsize)
    shape = _shape(sources, held, eps, dtype, interpret)
    probes, sources = jax.tree.map(functools.partial(_widened, shape=shape), (probes, sources))
    mixtures, sources = _apply(Kernels(mosaic_mix.forward, mosaic_mix.backward, shape, axes), probes, sources, None)
    mixtures = tuple(mixture._replace(total=mixture.total[..., : shape.width]) for mixture in mixtures)
    return mixtures, tuple(source[..., : shape.width] for source in sources)


def _check(sources: Sources, **vectors: Array) -> None:
    named = {f"source {i}": (source, "BTD") for i, source in enumerate(sources)}
    named |= {name: (vector, "D") for name, vector in vectors.items()}
    check_shapes(dict(zip("BTD", sources[0].shape, strict=True)), **named)


def _shape(sources: Sources, bytes_per_column: int, eps: float, dtype: DTypeLike, interpret: bool) -> Shape:
    width = sources[0].shape[-1]
    if width * bytes_per_column > MAX_BYTES or width > 8192:
        raise ValueError(f"The Pallas norm has no room for {len(sources)} sources of width {width}")
    rows = strips.ROWS if strips.ROWS * width * bytes_per_column <= MAX_BYTES and width <= 1024 else 1
    return Shape(rows, width, eps, jnp.dtype(dtype), interpret)


def _widened(x: Array, shape: Shape) -> Array:
    return pad(x, x.ndim - 1, to=strips.WIDE if shape.rows == 1 else BLOCK)


class Kernels(NamedTuple):
    forward: Callable[..., Any]  # (weights, sources, other inputs) -> outputs
    backward: Callable[..., Any]  # (weights, sources, other inputs, outputs, their gradients, later) -> three gradients
    shape: Shape
    axes: MeshAxes


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(kernels: Kernels, weights: Any, sources: Sources, others: Any) -> tuple[Any, Sources]:
    """The gradient is defined outside `shard_map`, which would average it over the devices that split heads."""

    def forward(weights: Any, *inputs: Any) -> tuple[None, Any]:
        return None, kernels.forward(weights, *inputs, kernels.shape)

    return _on_own_tokens(forward, kernels, weights, sources, others)[1], sources


def _forward_rule(kernels: Kernels, *inputs: Any) -> tuple[Any, tuple[Any, ...]]:
    outputs, sources = _apply(kernels, *inputs)
    return (outputs, sources), (*inputs, outputs)


def _backward_rule(kernels: Kernels, saved: tuple[Any, ...], cotangents: tuple[Any, Sources]) -> tuple[Any, ...]:
    def backward(*inputs: Any) -> tuple[Any, Any]:
        d_weights, *gradients = kernels.backward(*inputs, kernels.shape)
        return d_weights, gradients

    d_weights, gradients = _on_own_tokens(backward, kernels, *saved, *cotangents)
    return d_weights, *gradients


_apply.defvjp(_forward_rule, _backward_rule)


def _on_own_tokens(fn: Callable[..., tuple[Any, Any]], kernels: Kernels, weights: Any, *inputs: Any) -> tuple[Any, Any]:
    """Calls `fn` with each device's `[B T ...]` inputs as padded rows. It returns sums over its rows, and new rows."""

    def local(weights: Any, inputs: Any) -> tuple[Any, Any]:
        batch, length = jax.tree.leaves(inputs)[0].shape[:2]
        rows = jax.tree.map(lambda x: pad(x.reshape(-1, *x.shape[2:]), 0, to=kernels.shape.rows * STRIPS), inputs)
        sums, rows = fn(weights, *rows)
        outputs = jax.tree.map(lambda x: x[: batch * length].reshape(batch, length, *x.shape[1:]), rows)
        return jax.tree.map(lambda x: x[None], sums), outputs

    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size > 1:
        divides = len(jax.tree.leaves(inputs)[0]) % math.prod(mesh.shape[name] for name in kernels.axes.batch) == 0
        split = PartitionSpec(kernels.axes.batch if divides and kernels.axes.batch else None)
        local = jax.shard_map(local, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False)
    sums, outputs = local(weights, inputs)
    return jax.tree.map(lambda x: x.sum(0), sums), outputs

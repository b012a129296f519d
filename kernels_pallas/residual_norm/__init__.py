"""What a sublayer reads from the residual stream: attention over its sources (arXiv 2603.15031), then RMSNorm."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.dispatch import UNSHARDED, Implementation, MeshAxes, per_device, select
from kernels_pallas.residual_norm import reference


def residual_norm(
    sources: tuple[Float[Array, "B T D"], ...],
    probe: Float[Array, " D"],
    weight: Float[Array, " D"],
    *,
    eps: float,
    dtype: DTypeLike,
    implementation: Implementation = "chunked",
    axes: MeshAxes = UNSHARDED,
) -> tuple[Float[Array, "B T D"], tuple[Float[Array, "B T D"], ...]]:
    """With one source, `probe` has no effect. The sources come back as they are: use these from here on, and the
    backward kernel adds its gradients to the later ones in the same pass over memory.
    """
    if implementation in ("reference", "chunked"):  # There is no recurrence, so the two are one.
        return reference.residual_norm(sources, probe, weight, eps, dtype), sources
    fn = functools.partial(select("residual_norm", implementation), eps=eps, dtype=dtype)
    y, *same = _on_each_device(fn, axes, probe, weight, *sources)
    return y, tuple(same)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _on_each_device(fn: Callable[..., Any], axes: MeshAxes, *args: Array) -> Any:
    sources = ",BTD" * len(args[2:])
    return per_device(fn, f"D,D{sources}->BTD{sources}", axes, *args)


def _backward(fn: Callable[..., Any], axes: MeshAxes, args: tuple[Array, ...], cotangents: tuple[Array, ...]) -> Any:
    """Devices that split heads repeat one another here. Left to `shard_map`, they would average every gradient."""

    def local(*arrays: Array) -> tuple[Array, ...]:
        gradients = jax.vjp(fn, *arrays[: len(args)])[1](arrays[len(args) :])
        as_rows = (jnp.pad(d[None], ((0, len(arrays[2]) - 1), (0, 0))) for d in gradients[:2])
        return *as_rows, *gradients[2:]

    sources = ",BTD" * len(args[2:])
    d_probe, d_weight, *rest = per_device(local, f"D,D{sources},BTD{sources}->BD,BD{sources}", axes, *args, *cotangents)
    return d_probe.sum(0), d_weight.sum(0), *rest


_on_each_device.defvjp(lambda fn, axes, *args: (_on_each_device(fn, axes, *args), args), _backward)

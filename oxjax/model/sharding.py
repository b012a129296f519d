"""The device mesh, and the one table that maps the logical axes of weights and activations onto it."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

from kernels_pallas.dispatch import MeshAxes
from oxjax.config.schema import MeshConfig
from oxjax.errors import UserError

Axes = tuple[str | None, ...]
log = logging.getLogger(__name__)

MESH_AXES = ("data", "fsdp", "expert", "tensor")
RULES: dict[str | None, tuple[str, ...]] = {
    "batch": ("data", "fsdp", "expert"),
    "routed": ("data", "fsdp"),  # The batch inside an MoE layer.
    "experts": ("expert",),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "matrices": MESH_AXES,  # A stack of Muon's matrices: each device iterates on its own share.
    "devices": MESH_AXES,
    None: (),
}
KERNEL_AXES = MeshAxes(batch=RULES["batch"], heads=RULES["heads"])


def chosen_devices(cfg: MeshConfig) -> list[Any]:
    devices = jax.devices("cpu" if cfg.platform == "cpu" else None)
    if cfg.devices and len(devices) == 1 and devices[0].platform == "cpu" and cfg.devices != (0,):
        log.warning(
            "mesh.devices=%s has no effect: there is no accelerator, so the run uses the CPU", list(cfg.devices)
        )
    elif cfg.devices:
        if max(cfg.devices) >= len(devices) or len(set(cfg.devices)) < len(cfg.devices):
            have = f"this machine has {len(devices)} ({devices[0].device_kind})"
            raise UserError(f"mesh.devices={list(cfg.devices)} must be distinct devices, counted from 0: {have}")
        devices = [devices[i] for i in cfg.devices]
    return devices


def make_mesh(cfg: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    devices = devices or chosen_devices(cfg)
    inner = (cfg.fsdp, cfg.expert, cfg.tensor)
    shape = (cfg.data or max(1, len(devices) // math.prod(inner)), *inner)
    size = math.prod(shape)
    asked = " × ".join(f"mesh.{name}={n}" for name, n in zip(MESH_AXES, shape, strict=True))
    if size > len(devices) or (size < len(devices) and not cfg.data):
        raise UserError(f"{asked} must equal the number of devices, which is {len(devices)}")
    if len({device.process_index for device in devices[:size]}) < jax.process_count():
        raise UserError(f"{asked} leaves one of the {jax.process_count()} processes without a device: unset mesh.data")
    if size < len(devices):
        log.warning("%s uses only %d of the %d devices", asked, size, len(devices))
    return Mesh(np.reshape(devices[:size], shape), MESH_AXES, axis_types=(AxisType.Auto,) * len(shape))


def ways(axis: str | None, mesh: Mesh | AbstractMesh | None = None) -> int:
    """Returns the number of shards into which the mesh, by default the current one, splits a logical axis."""
    mesh = jax.sharding.get_abstract_mesh() if mesh is None else mesh
    return math.prod(mesh.shape.get(name, 1) for name in RULES[axis])


def partition(shape: Sequence[int], axes: Axes, mesh: Mesh | AbstractMesh | None = None) -> PartitionSpec:
    """Maps logical axes onto the mesh. An axis whose length the mesh does not divide is replicated."""
    parts = [ways(axis, mesh) for axis in axes]
    return PartitionSpec(
        *(RULES[axis] if k > 1 and n % k == 0 else None for n, axis, k in zip(shape, axes, parts, strict=True))
    )


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    if jax.sharding.get_abstract_mesh().size <= 1:
        return x
    return jax.lax.with_sharding_constraint(x, partition(x.shape, axes))


def device_count() -> int:
    return max(1, jax.sharding.get_abstract_mesh().size)


def copy_for_each_device(weight: jax.Array) -> jax.Array:
    """Adds a leading axis of devices. The gradient then stays on each device, until the caller sums over that axis."""
    return constrain(jnp.broadcast_to(weight, (device_count(), *weight.shape)), "devices", None, None)


def spread_tokens(x: jax.Array) -> jax.Array:
    """Turns `[B T ...]` into `[devices N ...]`, padded with zeros. A device keeps a share of the tokens that it has."""
    x = x.reshape(-1, *x.shape[2:])
    count = device_count()
    return jnp.pad(x, [(0, -len(x) % count)] + [(0, 0)] * (x.ndim - 1)).reshape(count, -1, *x.shape[1:])


def gather_tokens(x: jax.Array, batch: int, length: int) -> jax.Array:
    """Undoes `spread_tokens`."""
    return x.reshape(-1, *x.shape[2:])[: batch * length].reshape(batch, length, *x.shape[2:])


def on_each_device(function: Callable[..., Any], *arrays: jax.Array) -> Any:
    """Maps `function` over a leading axis of devices. Nothing inside it can communicate."""

    def local(*shares: jax.Array) -> Any:
        return jax.tree.map(lambda y: y[None], function(*(x[0] for x in shares)))

    if device_count() == 1:
        return local(*arrays)
    spec = PartitionSpec(RULES["devices"])
    return jax.shard_map(local, in_specs=spec, out_specs=spec, check_vma=False)(*arrays)

"""Compiles for NVIDIA GPUs that are not attached. Needs the extra `aot`, and JAX_PLATFORMS=cpu where there is no GPU.

    mesh = Mesh(aot.devices("h100", 8), ("data",))
    with jax.set_mesh(mesh), aot.target("h100"):
        compiled = jax.jit(step).lower(*shapes_with_shardings_on_that_mesh).compile()

Compile for one kind of GPU per process: the first is cached, and a kernel that a GPU cannot run may abort the process.
"""

import contextlib
import importlib.util
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kernels_pallas import hlo
from kernels_pallas.dispatch import OLDEST_JAX
from kernels_pallas.gpus import GPU, GPUS


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What one block of a kernel uses, according to NVIDIA's assembler and Mosaic's allocator."""

    architecture: str
    registers: int  # Per thread, as are the spills.
    spill_bytes: int
    shared_bytes: int  # Less the few bytes of the barriers.
    moved_bytes: int  # By the whole kernel, at least: each operand is read once and each result written.


def available() -> bool:
    """Whether a CUDA plugin of JAX is installed."""
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def devices(gpu: str, count: int) -> list[jax.Device]:
    """`count` GPUs of one host, which can stand in a mesh and be compiled for but can run nothing."""
    if gpu not in GPUS:
        raise ValueError(f"gpu={gpu!r} must be one of {sorted(GPUS)}")
    if count < 1:
        raise ValueError(f"count={count} must be at least 1")
    if not available():
        raise ValueError("Compiling for an absent GPU needs JAX's CUDA plugin: pip install 'oxjax[aot]'")
    config = _target_config(GPUS[gpu])
    return list(topologies.get_topology_desc(gpu, "cuda", target_config=config, topology=f"1x1x{count}").devices)


@contextlib.contextmanager
def target(gpu: str) -> Iterator[None]:
    """Trace and lower inside this. Without a real device, Mosaic GPU would write for sm_90 whatever the mesh holds."""
    if jax.__version_info__ < OLDEST_JAX:  # Where no kernel is ever traced.
        yield
        return
    from jax.experimental.mosaic.gpu import utils

    with _replaced(vars(utils), "_infer_arch", lambda: GPUS[gpu].capability):  # Mosaic GPU has no option for this.
        yield


@contextlib.contextmanager
def _replaced(mapping: Any, key: str, value: Any) -> Iterator[None]:
    usual = mapping.get(key)
    mapping[key] = value
    try:
        yield
    finally:
        if usual is None:
            del mapping[key]
        else:
            mapping[key] = usual


def kernel_names(compiled: jax.stages.Compiled) -> set[str]:
    """The Mosaic GPU kernels that a compiled program calls."""
    return set(_kernel_calls(compiled))


def _kernel_calls(compiled: jax.stages.Compiled) -> dict[str, str]:
    """For each kernel, the text that gives the types of its results and operands."""
    calls = r' = (.*custom_call_target="mosaic_gpu.*?)op_name="[^"]*?(\w+)/\w+"'
    return {name: types for types, name in re.findall(calls, compiled.as_text() or "")}


def collectives(compiled: jax.stages.Compiled) -> list[hlo.Launch]:
    """The collectives of a compiled program, each with the trips of the loops around it."""
    return [launch for launch in hlo.launches(compiled.as_text() or "") if launch.kind == "collective"]


def resources(function: Callable[..., Any], *args: jax.ShapeDtypeStruct, gpu: str) -> dict[str, Resources]:
    """Compiles `function` for one GPU and reports on its kernels, by name, but for any compiled before."""
    mesh = Mesh(devices(gpu, 1), ("device",))
    sharding = NamedSharding(mesh, PartitionSpec())
    args = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in args)
    with tempfile.TemporaryDirectory() as folder, _replaced(os.environ, "MOSAIC_GPU_DUMP_TO", folder):
        with jax.set_mesh(mesh), target(gpu):
            compiled = jax.jit(function).lower(*args).compile()
        return {
            name: _read_dump(Path(folder), name, hlo.bytes_of(types))
            for name, types in _kernel_calls(compiled).items()
            if any(Path(folder).glob(f"{name}_[0-9]*.ptxas"))
        }


def _read_dump(folder: Path, kernel: str, moved_bytes: int) -> Resources:
    paths = [path for suffix in ("ptxas", "resources.txt") for path in folder.glob(f"{kernel}_[0-9]*.{suffix}")]
    text = "".join(path.read_text() for path in paths)

    def find(pattern: str) -> str:
        if len(found := set(re.findall(pattern, text))) != 1:
            raise RuntimeError(f"{kernel} has {len(found)} values for {pattern!r}: measure one shape at a time")
        return found.pop()

    return Resources(
        architecture=find(r"for '(sm_\w+)'"),
        registers=int(find(r"Used (\d+) registers")),
        spill_bytes=int(find(r"(\d+) bytes spill stores")),
        shared_bytes=int(find(r"smem_scratch_bytes=(\d+)")),
        moved_bytes=moved_bytes,
    )


def _target_config(gpu: GPU) -> str:
    """XLA's GpuTargetConfigProto, as text."""
    major, minor = gpu.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    fields = {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {features} }}",
        "core_count": gpu.multiprocessors,
        "device_memory_size": gpu.memory_bytes,
        "memory_bandwidth": gpu.bytes_per_second,
        "shared_memory_per_block_optin": gpu.shared_bytes,
        "shared_memory_per_core": gpu.shared_bytes + 1024,
        "shared_memory_per_block": 48 << 10,
        "l2_cache_size": 50 << 20,
        "clock_rate_ghz": 1.98,
        "fpus_per_core": 128,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 1 << 16,
        "registers_per_core_limit": 1 << 16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "dnn_version": '"9.10.0"',
    }
    device = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{gpu.name}" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {device} }}"
    )

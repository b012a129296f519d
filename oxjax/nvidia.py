"""This machine's NVIDIA GPUs: whether it has any, what they are, and why JAX may not see them."""

import contextlib
import functools
import importlib.metadata
import logging
import os
import platform
import re
import subprocess
from pathlib import Path

import jax

from oxjax.version import __version__

CUDA_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")
CUDA_LIBRARIES = ("nvidia-cuda-nvcc-cu12", "nvidia-cuda-nvcc", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


def gpu_present() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/nvidia-smi").exists()


@functools.cache
def hide_idle_plugin() -> None:
    """With the extra `aot` and no GPU, JAX's CUDA plugin would log a traceback at each start."""
    if not gpu_present():
        logging.getLogger("jax._src.xla_bridge").addFilter(lambda record: "xla_cuda" not in record.getMessage())


def compute_capability(device: jax.Device) -> int | None:
    """The major version of an NVIDIA GPU: 7 for a T4, 8 for an A100, 9 for an H100."""
    match = re.match(r"(\d+)\.\d", str(getattr(device, "compute_capability", "")))
    return int(match[1]) if match else None


def unseen_gpu() -> str | None:
    """Why JAX does not use this machine's NVIDIA GPU, if it has one and JAX does not."""
    if jax.default_backend() != "cpu" or not gpu_present():
        return None
    found = versions()
    plugins = [name for name in CUDA_PLUGINS if name in found]
    if jax.config.jax_platforms == "cpu":
        return "JAX is set to the CPU: unset JAX_PLATFORMS" if "JAX_PLATFORMS" in os.environ else None  # Or by --cpu.
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU: unset it"
    if "driver" not in found:
        return "nvidia-smi is missing or gets no answer: check the driver, and a container's access to the GPU"
    old_gpu = any(float(capability) < 7.5 for capability in re.findall(r"\d+\.\d", _nvidia_smi("compute_cap")))
    extra = "cuda12" if old_gpu or int(found["driver"].partition(".")[0]) < 580 else "cuda13"
    fix = f"pip install 'oxjax[{extra}]'"
    if not plugins:
        return f"JAX has no CUDA plugin: {fix}"
    if extra == "cuda12" and "jax-cuda12-plugin" not in plugins:
        old = "the GPU" if old_gpu else f"driver {found['driver']}"
        return f"{old} is too old for CUDA 13: remove jax-cuda13-plugin and {fix}"
    if all(found[name] != found["jaxlib"] for name in plugins):
        return f"{plugins[-1]} {found[plugins[-1]]} does not match jaxlib {found['jaxlib']}: {fix}"
    return f"JAX's CUDA plugin did not start, for the reason that it logs above: {fix} brings its libraries"


def versions() -> dict[str, str]:
    """Of whatever is here that decides what a kernel compiles to."""
    found = {"oxjax": __version__, "python": platform.python_version()}
    for name in ("jax", "jaxlib", *CUDA_PLUGINS, *CUDA_LIBRARIES):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    driver = re.match(r"\d[\d.]*", _nvidia_smi("driver_version"))
    return found | ({"driver": driver[0]} if driver else {})


def gpu_is_exclusive() -> bool:
    return "Exclusive" in _nvidia_smi("compute_mode")


def _nvidia_smi(field: str) -> str:
    """A line for each GPU, or nothing."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""

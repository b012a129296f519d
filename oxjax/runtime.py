"""What this machine offers, and the process-wide settings that make good use of it."""

import ctypes
import functools
import importlib.util
import logging
import os
import platform
import re
import sys
from pathlib import Path

import jax

from oxjax import files
from oxjax.config.schema import Precision

log = logging.getLogger(__name__)

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -3, -4, -8  # From glibc's malloc.h.


@functools.cache
def start() -> None:
    """Call before JAX first touches a device."""
    reuse_scratch(0)
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.default_backend() == "cpu" and nvidia_gpu_present():
        cause = (
            "JAX is set to the CPU" if jax.config.jax_platforms == "cpu" else "install oxjax's extra cuda13 or cuda12"
        )
        log.warning("This machine has an NVIDIA GPU, but the run uses the CPU: %s", cause)


def reuse_scratch(size: int) -> None:
    """Tunes glibc's allocator for steps on the CPU that need `size` bytes of scratch memory.

    XLA allocates that memory anew for each step. By default glibc hands such blocks back to the kernel, and faulting
    them in again costs up to a third of the step. Kept in the heap, a block may be stranded there two or three times
    over, so one that is a large share of the machine's memory is still handed back.
    """
    if platform.libc_ver()[0] != "glibc" or _accelerator_plugin():
        return
    libc, keep = ctypes.CDLL(None), size < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 10
    libc.mallopt(M_ARENA_MAX, 1)  # Only the main arena holds blocks above 64 MB.
    libc.mallopt(M_MMAP_MAX, 0 if keep else 1 << 16)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    libc.malloc_trim(0)  # What the compiler has left behind.


def nvidia_gpu_present() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/nvidia-smi").exists()


def _accelerator_plugin() -> bool:
    if jax.config.jax_platforms == "cpu":
        return False
    return bool(
        importlib.util.find_spec("libtpu") or (importlib.util.find_spec("jax_plugins") and nvidia_gpu_present())
    )


def compute_capability(device: jax.Device) -> int | None:
    """The major version of an NVIDIA GPU: 7 for a T4, 8 for an A100, 9 for an H100."""
    match = re.match(r"(\d+)\.\d", str(getattr(device, "compute_capability", "")))
    return int(match[1]) if match else None


def compute_dtype(requested: Precision, device: jax.Device) -> str:
    if requested != "auto":
        return requested
    if device.platform == "cpu":  # Without instructions for it, bfloat16 is the slower type.
        info = Path("/proc/cpuinfo")
        return "bfloat16" if info.exists() and re.search(r"\b(avx512_|amx_)?bf16\b", info.read_text()) else "float32"
    major = compute_capability(device)
    return "bfloat16" if major is None or major >= 8 else "float16" if major == 7 else "float32"


def peak_memory(device: jax.Device) -> int | None:
    """The most bytes in use so far: on the accelerator, or by this process."""
    if stats := device.memory_stats():
        return stats["peak_bytes_in_use"]
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

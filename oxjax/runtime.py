"""What this machine offers, and the process-wide settings that make good use of it."""

import contextlib
import ctypes
import errno
import functools
import gc
import importlib.util
import logging
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import jax

from oxjax import files, nvidia
from oxjax.config.schema import Precision
from oxjax.errors import UserError

log = logging.getLogger(__name__)

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -3, -4, -8  # From glibc's malloc.h.
LESS_MEMORY = (
    "lower --config.train.micro_batch_size, which changes no result; set --config.train.remat; or lower --seq-len. "
    "If the weights themselves do not fit, split them over several devices with --config.mesh.fsdp"
)


@functools.cache
def start() -> None:
    """Call before JAX first touches a device."""
    reuse_scratch(0)
    nvidia.hide_idle_plugin()
    try:
        jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # The second is JAX's answer to a platform that has no device.
        why = str(error).partition("\n")[0] or f"JAX_PLATFORMS={jax.config.jax_platforms} names no device that it finds"
        raise UserError(f"JAX cannot start: {why}") from None
    if not jax.config.jax_compilation_cache_dir and jax.process_count() == 1:  # See `hosts.avoid_cached_programs`.
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if cause := nvidia.unseen_gpu():
        log.warning("This machine has an NVIDIA GPU, but the run uses the CPU: %s", cause)


def reuse_scratch(size: int) -> None:
    """Tunes glibc's allocator for steps on the CPU that need `size` bytes of scratch memory.

    XLA allocates that memory anew for each step. By default glibc hands such blocks back to the kernel, and faulting
    them in again costs up to a third of the step. Kept in the heap, a block may be stranded there two or three times
    over, so one that is a large share of the machine's memory is still handed back.
    """
    if platform.libc_ver()[0] != "glibc" or _accelerator_plugin():
        return
    libc, keep = ctypes.CDLL(None), size < memory_size() / 10
    libc.mallopt(M_ARENA_MAX, 1)  # Only the main arena holds blocks above 64 MB.
    libc.mallopt(M_MMAP_MAX, 0 if keep else 1 << 16)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    libc.malloc_trim(0)  # What the compiler has left behind.


@contextlib.contextmanager
def few_collections() -> Iterator[None]:
    """Tracing makes many objects that last, and Python's garbage collector would go through them again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(500_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def memory_size() -> int:
    """Bytes that this machine has, or its container."""
    sizes = [sys.maxsize]
    with contextlib.suppress(AttributeError, ValueError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(sizes)


def _accelerator_plugin() -> bool:
    found = importlib.util.find_spec("libtpu") or (importlib.util.find_spec("jax_plugins") and nvidia.gpu_present())
    return jax.config.jax_platforms != "cpu" and bool(found)


def compute_dtype(requested: Precision, device: jax.Device) -> str:
    if requested != "auto":
        return requested
    if device.platform == "cpu":  # Without instructions for it, bfloat16 is the slower type.
        info = Path("/proc/cpuinfo")
        return "bfloat16" if info.exists() and re.search(r"\b(avx512_|amx_)?bf16\b", info.read_text()) else "float32"
    major = nvidia.compute_capability(device)
    return "bfloat16" if major is None or major >= 8 else "float16" if major == 7 else "float32"


def peak_memory(device: jax.Device) -> int | None:
    """The most bytes in use so far: on the accelerator, or by this process."""
    if stats := device.memory_stats():
        return stats["peak_bytes_in_use"]
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def lack_of_space(error: BaseException) -> str | None:
    """The system's words for it, which libraries pass on inside errors of their own."""
    causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return next((cause for cause in causes if cause in str(error)), None)

"""This machine's devices: its NVIDIA GPUs and why JAX may not see them, its memory, and process-wide settings."""

import contextlib
import ctypes
import errno
import functools
import gc
import importlib.metadata
import importlib.util
import logging
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax

from oxjax import files
from oxjax.config.schema import Precision
from oxjax.errors import UserError
from oxjax.version import __version__

CUDA_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")
CUDA_LIBRARIES = ("nvidia-cuda-nvcc-cu12", "nvidia-cuda-nvcc", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -3, -4, -8  # From glibc's malloc.h.
LESS_MEMORY = (
    "lower --config.train.micro_batch_size, which changes no result; set --config.train.remat; or lower --seq-len. "
    "If the weights themselves do not fit, split them over several devices with --config.mesh.fsdp"
)
log = logging.getLogger(__name__)


class Driver(NamedTuple):
    version: str | None = None  # None if there is no driver, or if it gives no answer.
    capabilities: tuple[tuple[int, int], ...] = ()  # The compute capability of each GPU.
    exclusive: bool = False  # Whether some GPU takes only one process.


def nvml() -> Driver:
    """Asks NVIDIA's driver about the GPUs, which works even where JAX does not see them."""
    import pynvml

    try:
        pynvml.nvmlInit()
        gpus = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        capabilities = tuple(pynvml.nvmlDeviceGetCudaComputeCapability(gpu) for gpu in gpus)
        modes = [pynvml.nvmlDeviceGetComputeMode(gpu) for gpu in gpus]
        return Driver(
            pynvml.nvmlSystemGetDriverVersion(), capabilities, pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS in modes
        )
    except pynvml.NVMLError:
        return Driver()


def gpu_present() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/nvidia-smi").exists()


@functools.cache
def hide_idle_plugin() -> None:
    """Hides the traceback that JAX's CUDA plugin logs at each start if the extra `aot` is installed with no GPU."""
    if not gpu_present():
        logging.getLogger("jax._src.xla_bridge").addFilter(lambda record: "xla_cuda" not in record.getMessage())


def compute_capability(device: jax.Device) -> int | None:
    """Returns the major version of an NVIDIA GPU: 7 for a T4, 8 for an A100, 9 for an H100."""
    match = re.match(r"(\d+)\.\d", str(getattr(device, "compute_capability", "")))
    return int(match[1]) if match else None


def unseen_gpu() -> str | None:
    """Returns the reason and the fix if this machine has an NVIDIA GPU that JAX does not use."""
    if jax.default_backend() != "cpu" or not gpu_present():
        return None
    found = versions()
    plugins = [name for name in CUDA_PLUGINS if name in found]
    if jax.config.jax_platforms == "cpu":
        return "JAX is set to the CPU: unset JAX_PLATFORMS" if "JAX_PLATFORMS" in os.environ else None  # Or by --cpu.
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU: unset it"
    if "driver" not in found:
        return "NVIDIA's driver gives no answer: check the driver, and a container's access to the GPU"
    old_gpu = any(capability < (7, 5) for capability in nvml().capabilities)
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
    """Returns the versions of everything installed that decides what a kernel compiles to."""
    found = {"oxjax": __version__, "python": platform.python_version()}
    for name in ("jax", "jaxlib", *CUDA_PLUGINS, *CUDA_LIBRARIES):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    if driver := nvml().version:
        found["driver"] = driver
    return found


@functools.cache
def start() -> None:
    """Starts JAX with its compilation cache. Call it before JAX first touches a device."""
    reuse_scratch(0)
    hide_idle_plugin()
    try:
        jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # The second is JAX's answer to a platform that has no device.
        why = str(error).partition("\n")[0] or f"JAX_PLATFORMS={jax.config.jax_platforms} names no device that it finds"
        raise UserError(f"JAX cannot start: {why}") from None
    if not jax.config.jax_compilation_cache_dir and jax.process_count() == 1:  # See `avoid_cached_programs`.
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if cause := unseen_gpu():
        log.warning("This machine has an NVIDIA GPU, but the run uses the CPU: %s", cause)


def reuse_scratch(size: int) -> None:
    """Tunes glibc's allocator for steps on the CPU that need `size` bytes of scratch memory.

    XLA allocates that memory anew for each step. By default glibc hands such blocks back to the kernel, and faulting
    them in again costs up to a third of the step. Kept in the heap, a block may be stranded there two or three times
    over, so one that is a large share of the machine's memory is still handed back.
    """
    if platform.libc_ver()[0] != "glibc" or _accelerator_plugin():
        return
    libc = ctypes.CDLL(None)
    keep = size < memory_size() / 10
    libc.mallopt(M_ARENA_MAX, 1)  # Only the main arena holds blocks above 64 MB.
    libc.mallopt(M_MMAP_MAX, 0 if keep else 1 << 16)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    libc.malloc_trim(0)  # What the compiler has left behind.


@contextlib.contextmanager
def few_collections() -> Iterator[None]:
    """Makes garbage collection rare. Tracing makes many lasting objects, which it would scan again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(500_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def memory_size() -> int:
    """Returns the bytes of RAM that this machine or its container has."""
    sizes = [sys.maxsize]
    with contextlib.suppress(AttributeError, ValueError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(sizes)


def _accelerator_plugin() -> bool:
    found = importlib.util.find_spec("libtpu") or (importlib.util.find_spec("jax_plugins") and gpu_present())
    return jax.config.jax_platforms != "cpu" and bool(found)


def compute_dtype(requested: Precision, device: jax.Device) -> str:
    if requested != "auto":
        return requested
    if device.platform == "cpu":  # Without instructions for it, bfloat16 is the slower type.
        info = Path("/proc/cpuinfo")
        return "bfloat16" if info.exists() and re.search(r"\b(avx512_|amx_)?bf16\b", info.read_text()) else "float32"
    major = compute_capability(device)
    if major is None or major >= 8:
        return "bfloat16"
    return "float16" if major == 7 else "float32"


def peak_memory(device: jax.Device) -> int | None:
    """Returns the most bytes in use so far: on the accelerator, or by this process."""
    if stats := device.memory_stats():
        return stats["peak_bytes_in_use"]
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def lack_of_space(error: BaseException) -> str | None:
    """Returns the system's message for a full disk or quota, if a library has passed it on inside `error`."""
    causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return next((cause for cause in causes if cause in str(error)), None)

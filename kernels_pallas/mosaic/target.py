"""What the GPU for which a kernel is being traced can do. All differences between architectures follow from this."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from jax.experimental.mosaic.gpu import utils as mosaic_utils

from kernels_pallas.gpus import shared_bytes


@dataclass(frozen=True)
class Target:
    product: Literal["wgmma", "mma", "plain"]
    copy_engine: bool  # TMA, from Hopper on. Before it, the threads copy with cp.async.
    shared_bytes: int  # That a block may still claim.


INTERPRETER = Target("plain", True, 1 << 30)  # It knows neither mma nor cp.async.
_traced: ContextVar[Target] = ContextVar("target")


def of_gpu() -> Target:
    major, minor = mosaic_utils.get_arch().major, mosaic_utils.get_arch().minor
    if major < 8:
        raise ValueError(f"The Pallas kernels need compute capability 8.0 or later, not {major}.{minor}")
    # Mosaic takes 2 KiB for sums across warps, and a little for barriers.
    return Target("wgmma" if major == 9 else "mma", major >= 9, shared_bytes((major, minor)) - (3 << 10))


def current() -> Target:
    return _traced.get()


@contextlib.contextmanager
def tracing(target: Target) -> Iterator[None]:
    token = _traced.set(target)
    try:
        yield
    finally:
        _traced.reset(token)

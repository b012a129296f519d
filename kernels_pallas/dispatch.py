"""The back ends of the operations, the recording of calls, and the sharding of a call over a mesh."""

import contextlib
import functools
import importlib
import inspect
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

Implementation = Literal["reference", "chunked", "pallas", "pallas_interpret", "cudnn"]


@dataclass(frozen=True)
class MeshAxes:
    """The axes of the current mesh that split the batch and the heads."""

    batch: tuple[str, ...] = ()
    heads: tuple[str, ...] = ()


class Backend(NamedTuple):
    module: str  # The file in an operation's folder that implements it.
    only: tuple[str, ...] = ()  # The families that it has, unless it has all.


BACKENDS: dict[Implementation, Backend] = {
    "reference": Backend("reference"),
    "chunked": Backend("chunked"),
    "pallas": Backend("mosaic"),
    "pallas_interpret": Backend("mosaic"),
    "cudnn": Backend("cudnn", only=("attention",)),
}
# The operations of one family run on the same kernels, so a model chooses one implementation for them all.
FAMILIES = {
    "attention": ("attention", "qkv_attention"),
    "delta_rule": ("delta_rule", "gated_delta_rule"),
    "ssd": ("ssd", "mamba3"),
    "selective_scan": ("selective_scan",),
    "grouped_matmul": ("grouped_matmul",),
    "short_conv": ("short_conv",),
    "gated_norm": ("gated_norm",),
    "residual_mix": ("residual_mix",),
    "residual_norm": ("residual_norm",),
    "cross_entropy": ("cross_entropy",),
}
UNSHARDED = MeshAxes()
OLDEST_JAX = (0, 11, 2)  # For the Pallas kernels.
PALLAS = ("pallas", "pallas_interpret")

P = ParamSpec("P")
R = TypeVar("R")
Recorder = Callable[[str, tuple[Any, ...], dict[str, Any]], None]
_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


@contextlib.contextmanager
def recording(recorder: Recorder | None) -> Iterator[None]:
    """Passes the name and the arguments of each operation that is traced inside to `recorder`.

    Autotuning learns a model's shapes this way. The operations themselves take their chunked form, which never refuses.
    """
    token = _recorder.set(recorder)
    try:
        yield
    finally:
        _recorder.reset(token)


def operation(function: Callable[P, R]) -> Callable[P, R]:
    """Marks the public function of an operation, so that `recording` sees its calls."""

    @functools.wraps(function)
    def call(*args: Any, **settings: Any) -> R:
        recorder = _recorder.get()
        if recorder is None:
            return function(*args, **settings)
        bound = inspect.signature(function).bind(*args, **settings)  # Arrays may have been passed by name.
        recorder(function.__name__, bound.args, bound.kwargs)
        with recording(None):  # An operation that is built on another counts once.
            chunked: dict[str, Any] = settings | {"implementation": "chunked"}
            return function(*args, **chunked)

    return call


def family(operation: str) -> str:
    for name, operations in FAMILIES.items():
        if operation in operations:
            return name
    raise ValueError(f"{operation!r} is not an operation: choose from {', '.join(FAMILIES)}")


def supports(implementation: Implementation, operation: str) -> bool:
    only = BACKENDS[implementation].only
    return not only or family(operation) in only


def uses_pallas(operation: str, implementation: Implementation) -> bool:
    """Returns whether `implementation` is a Pallas kernel. Raises if the operation has no such implementation."""
    if implementation not in BACKENDS:
        raise ValueError(f"implementation={implementation!r} must be one of {', '.join(BACKENDS)}")
    if not supports(implementation, operation):
        raise ValueError(f"{operation} has no implementation {implementation!r}")
    return implementation in PALLAS


def require_mosaic() -> None:
    if jax.__version_info__ < OLDEST_JAX:
        raise ValueError(f"the Pallas kernels need jax 0.11.2 or later (Python 3.12+), and this is {jax.__version__}")


def select(operation: str, implementation: Implementation, name: str = "", **tuning: int) -> Callable[..., Any]:
    """Finds the function `name`, by default the operation's own, in the module of that implementation.

    `tuning` goes to the chunked form. The import is late: Mosaic GPU is slow to load, and absent from older JAX.
    """
    pallas = uses_pallas(operation, implementation)
    if pallas:
        require_mosaic()
    module = importlib.import_module(f"{__package__}.{operation}.{BACKENDS[implementation].module}")
    function = getattr(module, name or operation)
    if pallas:
        return functools.partial(function, interpret=implementation == "pallas_interpret")
    return functools.partial(function, **tuning) if implementation == "chunked" else function


def per_device(fn: Callable[..., Any], signature: str, axes: MeshAxes, *args: Any) -> Any:
    """Calls `fn` on each device's sequences and heads. Otherwise XLA would gather a kernel's inputs on every device.

    `signature` names the axes as an einsum does. B is the batch, H the heads and G the groups of heads. An
    optional argument may be None.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.size == 1:
        return fn(*args)
    inputs, outputs = (side.split(",") for side in signature.split("->"))
    size = {
        letter: n
        for layout, x in zip(inputs, args, strict=True)
        if x is not None
        for letter, n in zip(layout, x.shape, strict=True)
    }

    def divides(letter: str, names: tuple[str, ...]) -> bool:
        return letter in size and size[letter] % math.prod(mesh.shape[name] for name in names) == 0

    split = {letter: names for letter, names in (("B", axes.batch), ("H", axes.heads)) if divides(letter, names)}
    if "H" in split and size.get("G", 1) > 1:  # A single group serves every device as it is.
        split["G"] = axes.heads
        if not divides("G", axes.heads):
            args = tuple(
                jnp.repeat(x, size["H"] // size["G"], layout.index("G")) if "G" in layout else x
                for layout, x in zip(inputs, args, strict=True)
            )
    in_specs, out_specs = (
        tuple(PartitionSpec(*(split.get(letter) or None for letter in layout)) for layout in side)
        for side in (inputs, outputs)
    )
    out = out_specs if len(out_specs) > 1 else out_specs[0]
    return jax.shard_map(fn, in_specs=in_specs, out_specs=out, check_vma=False)(*args)

"""One operation at fixed sizes, on realistic random inputs: what is compared with the reference, timed and compiled.

case = Case("ssd", "bfloat16", {"B": 8, "T": 1024, "H": 12, "G": 1, "P": 64, "N": 64})
case.errors("pallas"), case.seconds("pallas")
"""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kernels_pallas.dispatch import per_device
from kernels_pallas.operations import OPERATIONS, Operation

# On ‖result − reference‖ / ‖reference‖: a few roundings' worth. A GPU's float32 products keep only 11 bits.
TOLERANCE = {"float32": 2**-8, "float16": 2**-8, "bfloat16": 2**-5}


@dataclass(frozen=True, eq=False)
class Case:
    """An operation with its sizes and options. The fields are plain JSON."""

    operation: str
    dtype: str
    sizes: dict[str, int]
    options: dict[str, Any] = field(default_factory=dict)
    documents: int = 3  # In a sequence, on average.

    def __str__(self) -> str:
        return " ".join([self.operation, *(f"{axis}={size}" for axis, size in self.sizes.items())])

    @classmethod
    def of_call(cls, operation: str, args: tuple[Any, ...], settings: dict[str, Any]) -> "Case":
        """Describes one device's share of a call that is being traced. It suits `dispatch.recording`."""
        options = {name: value for name, value in settings.items() if name not in ("implementation", "axes", "sizes")}
        arrays, sizes, options = OPERATIONS[operation].describe(args, options)
        layouts = list(arrays)

        def measure(*shares: Array) -> Array:
            for layout, share in zip(layouts, shares, strict=True):
                sizes.update((axis, n) for axis, n in zip(layout, share.shape, strict=True) if not axis.isdigit())
            return shares[0]

        if "axes" in settings:  # The selective scan's channels are split as heads are.
            signature = f"{','.join(layouts)}->{layouts[0]}".replace("E", "H")
            per_device(measure, signature, settings["axes"], *arrays.values())
        else:  # The call is already on its own device.
            measure(*arrays.values())
        return cls(operation, jnp.dtype(options.pop("dtype", arrays[layouts[0]].dtype)).name, sizes, options)

    @property
    def _op(self) -> Operation:
        return OPERATIONS[self.operation]

    @property
    def axes(self) -> dict[str, str]:
        return {name: argument.axes for name, argument in self._op.arguments(self.sizes, self.options).items()}

    def draw(self, key: Array) -> tuple[Array, dict[str, Array]]:
        """Draws the segment ids (or the positions, or the sizes of the groups), and the differentiable arguments."""
        arguments = self._op.arguments(self.sizes, self.options)
        key, *keys = jax.random.split(key, len(arguments) + 1)
        arrays = {}
        for own, (name, (axes, of_noise, dtype)) in zip(keys, arguments.items(), strict=True):
            shape = [int(axis) if axis.isdigit() else self.sizes[axis] for axis in axes]
            arrays[name] = of_noise(jax.random.normal(own, shape)).astype(dtype or self.dtype)
        return self._op.ids(key, self.sizes, self.options, self.documents), arrays

    def forward(self, implementation: str, ids: Array, arrays: dict[str, Array]) -> list[Array]:
        return self._op.call(implementation, self.dtype, ids, arrays, self.options)

    def both_passes(self, implementation: str, ids: Array, arrays: dict[str, Array], cotangents: list[Array]) -> Any:
        """Returns the outputs and the gradients, each by name."""
        forward = functools.partial(self.forward, implementation, ids)
        if self._op.differentiable:
            outputs, backward = jax.vjp(forward, arrays)
            (gradients,) = backward(cotangents)
        else:
            outputs, gradients = forward(arrays), {}
        names = [*self._op.outputs, *(f"output_{i}" for i in range(len(self._op.outputs), len(outputs)))]
        return dict(zip(names, outputs, strict=False)), gradients

    def arguments(self, key: Array) -> tuple[Array, dict[str, Array], list[Array]]:
        """Draws those of `both_passes`. The cotangents are dense, since zeros run faster and hide races."""
        first, second = jax.random.split(key)
        ids, arrays = self.draw(first)
        if not self._op.differentiable:
            return ids, arrays, []
        outputs = jax.eval_shape(functools.partial(self.forward, "chunked"), ids, arrays)
        keys = jax.random.split(second, len(outputs))
        return ids, arrays, [jax.random.normal(own, x.shape, x.dtype) for own, x in zip(keys, outputs, strict=True)]

    def _checked_output(self, x: Array, first: bool) -> tuple[slice, ...]:
        """Only the first output has a time axis before its heads."""
        head = "H" if "H" in self.sizes else ""
        return self._checked(f"BT{head}" if first else f"B{head}")[: x.ndim]

    def _checked(self, axes: str) -> tuple[slice, ...]:
        """Selects the last sequences and heads, and those heads' groups."""
        heads = self.sizes.get("H", 1)
        in_group = heads // self.sizes.get("G", heads)
        groups = max(1, self._op.checked_heads // in_group)
        kept = {"B": self._op.checked_batch, "G": groups, "H": min(self._op.checked_heads, groups * in_group)}
        kept = kept if "B" in self.sizes else {}
        return tuple(slice(-kept.get(axis, 0), None) for axis in axes)

    @functools.cached_property
    def inputs(self) -> tuple[Array, dict[str, Array], list[Array]]:
        return jax.jit(self.arguments)(jax.random.key(0))

    @functools.cached_property
    def program(self) -> Callable[..., Any]:
        """`both_passes`, compiled."""
        return jax.jit(self.both_passes, static_argnums=0)

    @functools.cached_property
    def _expected(self) -> dict[str, np.ndarray]:
        @jax.jit
        def reference(ids: Array, arrays: dict[str, Array], cotangents: list[Array]) -> dict[str, Array]:
            arrays = {name: x[self._checked(self.axes[name])].astype(jnp.float32) for name, x in arrays.items()}
            cotangents = [x[self._checked_output(x, i == 0)].astype(jnp.float32) for i, x in enumerate(cotangents)]
            return self._checked_results(*self.both_passes("reference", ids[self._checked("B")], arrays, cotangents))

        return _in_float64(reference(*self.inputs))

    def _checked_results(self, outputs: dict[str, Array], gradients: dict[str, Array]) -> dict[str, Array]:
        named = {name: x[self._checked_output(x, name == self._op.outputs[0])] for name, x in outputs.items()}
        return named | {f"d_{name}": x[self._checked(self.axes[name])] for name, x in gradients.items()}

    def _only_checked(self, cotangents: list[Array]) -> list[Array]:
        """Zeroes the rest, so that a weight's gradient is a sum over the part that the reference sees."""
        parts = (self._checked_output(x, i == 0) for i, x in enumerate(cotangents))
        return [jnp.zeros_like(x).at[part].set(x[part]) for x, part in zip(cotangents, parts, strict=True)]

    def errors(self, implementation: str) -> dict[str, float]:
        """Returns the error of each output and gradient, relative to the float32 reference. NaN counts as ∞."""
        ids, arrays, cotangents = self.inputs
        results = self.program(implementation, ids, arrays, jax.jit(self._only_checked)(cotangents))
        found = _in_float64(jax.jit(self._checked_results)(*results))
        errors = {
            name: np.linalg.norm(found[name] - want) / (np.linalg.norm(want) or 1)
            for name, want in self._expected.items()
        }
        return {name: float(np.inf if np.isnan(error) else error) for name, error in errors.items()}

    def repeats(self, implementation: str) -> bool:
        """Whether two runs agree to the bit, in all sequences. A race shows here first."""
        first, second = (jax.tree.leaves(self.program(implementation, *self.inputs)) for _ in range(2))
        return all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in zip(first, second, strict=True))

    def seconds(self, implementation: str) -> float:
        """Times the forward and the backward pass together."""
        return median_seconds(lambda: self.program(implementation, *self.inputs))


def _in_float64(arrays: dict[str, Array]) -> dict[str, np.ndarray]:
    return {name: np.asarray(x).astype(np.float64) for name, x in arrays.items()}


def median_seconds(call: Callable[[], Any], rounds: int = 5) -> float:
    """Queues 20 ms of calls for each round, so that a short one is not charged for the wait on its result."""

    def timed(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - started) / count

    timed(1)
    count = max(1, min(100, round(0.02 / timed(1))))
    return statistics.median(timed(count) for _ in range(rounds))

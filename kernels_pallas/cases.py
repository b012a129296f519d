"""One operation at fixed sizes, on realistic random inputs: what is compared with the reference, timed and compiled.

case = Case("ssd", "bfloat16", {"B": 8, "T": 1024, "H": 12, "G": 1, "P": 64, "N": 64})
case.errors("pallas"), case.seconds("pallas")
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kernels_pallas.operations import OPERATIONS, Operation

# On ‖result − reference‖ / ‖reference‖: a few roundings' worth. A GPU's float32 products keep only 11 bits.
TOLERANCE = {"float32": 2**-8, "float16": 2**-8, "bfloat16": 2**-5}
CHECKED_HEADS = 8


@dataclass(frozen=True, eq=False)
class Case:
    """Its fields are plain JSON."""

    operation: str
    dtype: str
    sizes: dict[str, int]
    options: dict[str, Any] = field(default_factory=dict)
    documents: int = 3  # In a row, on average.

    @property
    def _op(self) -> Operation:
        return OPERATIONS[self.operation]

    @property
    def axes(self) -> dict[str, str]:
        return {name: argument.axes for name, argument in self._op.arguments(self.sizes, self.options).items()}

    def draw(self, key: Array) -> tuple[Array, dict[str, Array]]:
        """The segment ids (or the positions, or the sizes of the groups), and the differentiable arguments."""
        arguments = self._op.arguments(self.sizes, self.options)
        key, *keys = jax.random.split(key, len(arguments) + 1)
        arrays = {
            name: of_noise(jax.random.normal(own, [self.sizes[axis] for axis in axes])).astype(dtype or self.dtype)
            for own, (name, (axes, of_noise, dtype)) in zip(keys, arguments.items(), strict=True)
        }
        return self._op.ids(key, self.sizes, self.documents), arrays

    def forward(self, implementation: str, ids: Array, arrays: dict[str, Array]) -> list[Array]:
        return self._op.call(implementation, self.dtype, ids, arrays, self.options)

    def both_passes(self, implementation: str, ids: Array, arrays: dict[str, Array], cotangents: list[Array]) -> Any:
        outputs, backward = jax.vjp(functools.partial(self.forward, implementation, ids), arrays)
        return dict(zip(self._op.outputs, outputs, strict=False)), *backward(cotangents)

    def arguments(self, key: Array) -> tuple[Array, dict[str, Array], list[Array]]:
        """Those of `both_passes`. The cotangents are zero except in the part that is checked."""

        def cotangent(key: Array, like: Array, axes: str) -> Array:
            part = self._checked(axes)
            return jnp.zeros_like(like).at[part].set(jax.random.normal(key, like.shape, like.dtype)[part])

        first, second = jax.random.split(key)
        ids, arrays = self.draw(first)
        outputs = jax.eval_shape(functools.partial(self.forward, "chunked"), ids, arrays)
        return ids, arrays, list(map(cotangent, jax.random.split(second, len(outputs)), outputs, self._output_axes()))

    def _output_axes(self) -> Iterator[str]:
        """As far as they are cut: of the output, and of those after it."""
        head = "H" * ("H" in self.sizes)
        return itertools.chain([f"BT{head}"], itertools.repeat(f"B{head}"))

    def _checked(self, axes: str) -> tuple[slice, ...]:
        """The last rows and heads, and those heads' groups."""
        heads = self.sizes.get("H", 1)
        in_group = heads // self.sizes.get("G", heads)
        groups = max(1, CHECKED_HEADS // in_group)
        kept = {"B": self._op.checked_rows, "G": groups, "H": min(CHECKED_HEADS, groups * in_group)}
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
        ids, arrays, cotangents = self.inputs
        arrays = {name: x[self._checked(self.axes[name])].astype(jnp.float32) for name, x in arrays.items()}
        parts = map(self._checked, self._output_axes())
        cotangents = [x[part].astype(jnp.float32) for x, part in zip(cotangents, parts, strict=False)]
        return self._results(self.program("reference", ids[self._checked("B")], arrays, cotangents))

    def _results(self, results: tuple[dict[str, Array], dict[str, Array]]) -> dict[str, np.ndarray]:
        (outputs, gradients), axes = results, dict(zip(self._op.outputs, self._output_axes(), strict=False))
        named = {name: x[self._checked(axes[name])] for name, x in outputs.items()}
        named |= {f"d_{name}": x[self._checked(self.axes[name])] for name, x in gradients.items()}
        return {name: np.asarray(x).astype(np.float64) for name, x in named.items()}

    def errors(self, implementation: str) -> dict[str, float]:
        """Of each output and gradient in the checked part, relative to the reference in float32. NaN counts as ∞."""
        found = self._results(self.program(implementation, *self.inputs))
        errors = {
            name: np.linalg.norm(found[name] - want) / (np.linalg.norm(want) or 1)
            for name, want in self._expected.items()
        }
        return {name: float(np.inf if np.isnan(error) else error) for name, error in errors.items()}

    def repeats(self, implementation: str) -> bool:
        """Whether two runs agree to the bit, in all rows. A race shows here first."""
        first, second = (jax.tree.leaves(self.program(implementation, *self.inputs)) for _ in range(2))
        return all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in zip(first, second, strict=True))

    def seconds(self, implementation: str) -> float:
        """For the forward and the backward pass together."""
        return median_seconds(lambda: self.program(implementation, *self.inputs))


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

"""One operation at fixed sizes, on realistic random inputs: what is compared with the reference, timed and compiled.

case = Case("ssd", "bfloat16", {"B": 8, "T": 1024, "H": 12, "G": 1, "P": 64, "N": 64})
case.errors("pallas"), case.seconds("pallas")
"""

import functools
import importlib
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

# On ‖result − reference‖ / ‖reference‖: a few roundings' worth. A GPU's float32 products keep only 11 bits.
TOLERANCE = {"float32": 2**-8, "float16": 2**-8, "bfloat16": 2**-5}
CHECKED_ROWS, CHECKED_HEADS = 2, 8  # The references keep a state for every token, so they cannot take a whole batch.

# Each operation's differentiable arguments, in order, and their axes.
ARGUMENTS = {
    "attention": {"q": "BTHK", "k": "BTGK", "v": "BTGV"},
    "ssd": {"x": "BTHP", "log_decay": "BTH", "b": "BTGN", "c": "BTGN", "state": "BHPN"},
    "mamba3": {"x": "BTHRP", "log_decay": "BTH", "gamma": "BTH", "rho": "BTH", "b": "BTHRN", "c": "BTHRN"},
    "delta_rule": {"q": "BTHK", "k": "BTHK", "v": "BTHV", "g": "BTHK", "erase": "BTHK", "w": "BTHV", "state": "BHKV"},
    "selective_scan": {"x": "BTE", "dt": "BTE", "a": "EN", "b": "BTN", "c": "BTN", "state": "BEN"},
    "grouped_matmul": {"x": "MI", "weights": "EOI"},
    "short_conv": {"x": "BTHK", "taps": "WHK", "bias": "HK"},
    "residual_norm": {"probe": "D", "weight": "D"},  # After S sources.
}


@dataclass(frozen=True, eq=False)
class Case:
    """Its fields are plain JSON. `options` are the operation's own, but for two.

    The delta rule's `gate` is a flag, and the norm's `kept` is the type of its sources.
    """

    operation: str
    dtype: str
    sizes: dict[str, int]
    options: dict[str, Any] = field(default_factory=dict)
    documents: int = 3  # In a row, on average.

    @property
    def axes(self) -> dict[str, str]:
        sources = {f"source_{i}": "BTD" for i in range(self.sizes.get("S", 0))}
        gate = {"a_log": "H", "dt_bias": "HK"} if self.options.get("gate") else {}
        return sources | ARGUMENTS[self.operation] | gate

    def draw(self, key: Array) -> tuple[Array, dict[str, Array]]:
        """The segment ids (or the positions, or the sizes of the groups), and the differentiable arguments."""
        size, (key, *keys) = self.sizes, jax.random.split(key, len(self.axes) + 1)
        arrays = {
            name: self._shaped(name, jax.random.normal(key, [size[axis] for axis in axes]))
            for key, (name, axes) in zip(keys, self.axes.items(), strict=True)
        }
        if self.operation == "grouped_matmul":
            choices = jax.random.categorical(key, jnp.linspace(0, 2, size["E"]), shape=(size["M"],))
            return jnp.bincount(choices, length=size["E"]), arrays
        starts = jax.random.bernoulli(key, (self.documents - 1) / size["T"], (size["B"], size["T"]))
        starts = starts.at[-1, size["T"] // 3].set(self.documents > 1)  # So that the checked rows have a boundary.
        if self.operation == "short_conv":
            return jnp.arange(size["T"]) - jax.lax.cummax(starts * jnp.arange(size["T"]), axis=1), arrays
        return 1 + starts.cumsum(1, dtype=jnp.int32), arrays

    def _shaped(self, name: str, noise: Array) -> Array:
        """Gives standard normal `noise` the range and type that the argument has in a model."""
        if name in ("state", "a_log", "dt_bias", "taps", "bias", "weight"):
            return noise / 2
        if name.startswith("source"):
            return noise.astype(self.options["kept"])
        if name in ("weights", "probe"):
            return noise * noise.shape[-1] ** -0.5
        if name == "g" and self.options.get("gate"):
            return (2 * noise - 4).astype(self.dtype)
        if name in ("log_decay", "g", "a"):  # Mostly weak, and now and then strong enough to wipe the state.
            return -jnp.exp(2 * noise - (0 if name == "a" else 4))
        if name in ("dt", "gamma", "rho"):
            return jnp.exp(noise - 3)
        if name in ("erase", "w"):
            noise = jax.nn.sigmoid(noise)
        elif self.operation == "delta_rule" and name in ("q", "k"):
            noise /= jnp.linalg.norm(noise, axis=-1, keepdims=True)
        elif name in ("b", "c"):
            noise *= noise.shape[-1] ** -0.25
        return noise.astype(self.dtype)

    def forward(self, implementation: str, ids: Array, arrays: dict[str, Array]) -> list[Array]:
        operation = getattr(importlib.import_module(f"{__package__}.{self.operation}"), self.operation)
        tokens = [arrays[name] for name in ARGUMENTS[self.operation] if name != "state"]
        if self.operation == "residual_norm":
            sources = tuple(arrays[name] for name in self.axes if name.startswith("source"))
            dtype, eps = "float32" if implementation == "reference" else self.dtype, self.options["eps"]
            return jax.tree.leaves(operation(sources, *tokens, eps=eps, dtype=dtype, implementation=implementation))
        options = self.options | {name: arrays[name] for name in ("state",) if name in arrays}
        if "gate" in options:
            options["gate"] = (arrays["a_log"], arrays["dt_bias"]) if options["gate"] else None
        return jax.tree.leaves(operation(*tokens, ids, **options, implementation=implementation))[:2]

    def both_passes(self, implementation: str, ids: Array, arrays: dict[str, Array], cotangents: list[Array]) -> Any:
        outputs, backward = jax.vjp(functools.partial(self.forward, implementation, ids), arrays)
        names = ("output",) if "S" in self.sizes else ("output", "final_state")
        return dict(zip(names, outputs, strict=False)), *backward(cotangents)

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
        """The last rows and heads, and those heads' groups. Each warp of the convolution has rows of its own."""
        heads = self.sizes.get("H", 1)
        in_group = heads // self.sizes.get("G", heads)
        groups = max(1, CHECKED_HEADS // in_group)
        rows = 8 if self.operation == "short_conv" else CHECKED_ROWS
        kept = {"B": rows, "G": groups, "H": min(CHECKED_HEADS, groups * in_group)} if "B" in self.sizes else {}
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
        (outputs, gradients), axes = results, dict(zip(("output", "final_state"), self._output_axes(), strict=False))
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

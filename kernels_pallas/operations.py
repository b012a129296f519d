"""How to call each operation on random inputs that have the ranges and types of those in a model."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

Sizes = dict[str, int]
Options = dict[str, Any]


class Argument(NamedTuple):
    axes: str
    of_noise: Callable[[Array], Array] = lambda z: z  # Which is standard normal.
    dtype: str | None = None  # None is the compute type.


def mild(axes: str) -> Argument:
    return Argument(axes, lambda z: z / 2, "float32")


def weights(axes: str) -> Argument:
    return Argument(axes, lambda z: z * z.shape[-1] ** -0.5, "float32")


def decay(axes: str, weakness: int = 4) -> Argument:
    """Mostly weak, and now and then strong enough to wipe the state."""
    return Argument(axes, lambda z: -jnp.exp(2 * z - weakness), "float32")


def step(axes: str) -> Argument:
    return Argument(axes, lambda z: jnp.exp(z - 3), "float32")


def factor(axes: str) -> Argument:
    """The product of two has unit variance."""
    return Argument(axes, lambda z: z * z.shape[-1] ** -0.25)


def unit(axes: str) -> Argument:
    return Argument(axes, lambda z: z / jnp.linalg.norm(z, axis=-1, keepdims=True))


def share(axes: str) -> Argument:
    return Argument(axes, jax.nn.sigmoid)


@dataclass(frozen=True)
class Operation:
    """Most take their arguments, then segment ids, and may continue from a state and give the last one."""

    name: str
    usual: dict[str, Argument]  # The differentiable ones, in order.
    outputs: ClassVar[tuple[str, ...]] = ("output", "final_state")
    checked_rows: ClassVar[int] = 2  # The references keep a state for every token, so they cannot take a whole batch.

    def arguments(self, sizes: Sizes, options: Options) -> dict[str, Argument]:
        return self.usual

    def ids(self, key: Array, sizes: Sizes, documents: int) -> Array:
        return 1 + _starts(key, sizes, documents).cumsum(1, dtype=jnp.int32)

    def call(self, implementation: str, dtype: str, ids: Array, arrays: dict[str, Array], options: Options) -> Any:
        tokens = [arrays[name] for name in self.usual if name != "state"]
        state = {"state": arrays["state"]} if "state" in arrays else {}
        return jax.tree.leaves(self.function(*tokens, ids, **options, **state, implementation=implementation))[:2]

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(importlib.import_module(f"{__package__}.{self.name}"), self.name)


class DeltaRule(Operation):
    """With the option `gate`, the operation works out the decay itself, from `g` and two more arguments."""

    def arguments(self, sizes: Sizes, options: Options) -> dict[str, Argument]:
        gated = {"g": Argument("BTHK", lambda z: 2 * z - 4), "a_log": mild("H"), "dt_bias": mild("HK")}
        return self.usual | gated if options.get("gate") else self.usual

    def call(self, implementation: str, dtype: str, ids: Array, arrays: dict[str, Array], options: Options) -> Any:
        gate = (arrays["a_log"], arrays["dt_bias"]) if options.get("gate") else None
        return super().call(implementation, dtype, ids, arrays, options | {"gate": gate})


class GroupedMatmul(Operation):
    def ids(self, key: Array, sizes: Sizes, documents: int) -> Array:
        """The sizes of the groups, which are uneven."""
        choices = jax.random.categorical(key, jnp.linspace(0, 2, sizes["E"]), shape=(sizes["M"],))
        return jnp.bincount(choices, length=sizes["E"])


class ShortConv(Operation):
    checked_rows = 8  # Each warp has rows of its own.

    def ids(self, key: Array, sizes: Sizes, documents: int) -> Array:
        """The positions within the documents."""
        index = jnp.arange(sizes["T"])
        return index - jax.lax.cummax(_starts(key, sizes, documents) * index, axis=1)


class ResidualNorm(Operation):
    """Its first argument is S sources, of the type that the option `kept` names."""

    outputs = ("output",)

    def arguments(self, sizes: Sizes, options: Options) -> dict[str, Argument]:
        return {f"source_{i}": Argument("BTD", dtype=options["kept"]) for i in range(sizes["S"])} | self.usual

    def call(self, implementation: str, dtype: str, ids: Array, arrays: dict[str, Array], options: Options) -> Any:
        sources = tuple(arrays[f"source_{i}"] for i in range(len(arrays) - len(self.usual)))
        settings = {"eps": options["eps"], "dtype": "float32" if implementation == "reference" else dtype}
        probe, weight = arrays["probe"], arrays["weight"]
        return jax.tree.leaves(self.function(sources, probe, weight, **settings, implementation=implementation))


def _starts(key: Array, sizes: Sizes, documents: int) -> Array:
    starts = jax.random.bernoulli(key, (documents - 1) / sizes["T"], (sizes["B"], sizes["T"]))
    return starts.at[-1, sizes["T"] // 3].set(documents > 1)  # So that the checked rows have a boundary.


_ALL = (
    Operation("attention", {"q": Argument("BTHK"), "k": Argument("BTGK"), "v": Argument("BTGV")}),
    Operation(
        "ssd",
        {"x": Argument("BTHP"), "log_decay": decay("BTH"), "b": factor("BTGN"), "c": factor("BTGN")}
        | {"state": mild("BHPN")},
    ),
    Operation(
        "mamba3",
        {"x": Argument("BTHRP"), "log_decay": decay("BTH"), "gamma": step("BTH"), "rho": step("BTH")}
        | {"b": factor("BTHRN"), "c": factor("BTHRN")},
    ),
    DeltaRule(
        "delta_rule",
        {"q": unit("BTHK"), "k": unit("BTHK"), "v": Argument("BTHV"), "g": decay("BTHK")}
        | {"erase": share("BTHK"), "w": share("BTHV"), "state": mild("BHKV")},
    ),
    Operation(
        "selective_scan",
        {"x": Argument("BTE"), "dt": step("BTE"), "a": decay("EN", 0), "b": factor("BTN"), "c": factor("BTN")}
        | {"state": mild("BEN")},
    ),
    GroupedMatmul("grouped_matmul", {"x": Argument("MI"), "weights": weights("EOI")}),
    ShortConv("short_conv", {"x": Argument("BTHK"), "taps": mild("WHK"), "bias": mild("HK")}),
    ResidualNorm("residual_norm", {"probe": weights("D"), "weight": mild("D")}),
)
OPERATIONS = {operation.name: operation for operation in _ALL}

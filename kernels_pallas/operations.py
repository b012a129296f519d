"""How to call each operation on random inputs that have the ranges and types of those in a model."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kernels_pallas.residual_norm import Mixture
from kernels_pallas.sequences import starts

Sizes = dict[str, int]
Options = dict[str, Any]


class Argument(NamedTuple):
    axes: str  # A digit stands for an axis of that size.
    of_noise: Callable[[Array], Array] = lambda z: z  # Which is standard normal.
    dtype: str | None = None  # None is the dtype of the case.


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
    folder: str = ""  # By default, the one of its name.
    outputs: ClassVar[tuple[str, ...]] = ("output", "final_state")  # Any further ones are numbered.
    differentiable: ClassVar[bool] = True
    checked_batch: ClassVar[int] = 2  # The references keep a state for every token, so they cannot take it all.
    checked_heads: ClassVar[int] = 8

    def arguments(self, sizes: Sizes, options: Options) -> dict[str, Argument]:
        return self.usual

    def ids(self, key: Array, sizes: Sizes, options: Options, documents: int) -> Array:
        return 1 + _starts(key, sizes, documents).cumsum(1, dtype=jnp.int32)

    def call(self, implementation: str, dtype: str, ids: Array, arrays: dict[str, Array], options: Options) -> Any:
        tokens = [arrays[name] for name in self.usual if name != "state"]
        state = {"state": arrays["state"]} if "state" in arrays else {}
        return jax.tree.leaves(self.function(*tokens, ids, **options, **state, implementation=implementation))[:2]

    def describe(self, args: Sequence[Any], options: Options) -> tuple[dict[str, Array], Sizes, Options]:
        """Takes a model's call apart: its arrays by their axes, the sizes that those do not show, and its options."""
        layouts = [argument.axes for name, argument in self.usual.items() if name != "state"]
        arrays: dict[str, Array] = {}
        for axes, x in zip(layouts, args, strict=False):
            if x is not None:
                arrays.setdefault(axes, x)  # The first gives the dtype. A later one of its shape may be float32.
        return arrays, {}, options

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(importlib.import_module(f"{__package__}.{self.folder or self.name}"), self.name)


class QKVAttention(Operation):
    """H counts the groups. The options `qk_norm` and `separate_values` say which optional arguments there are."""

    checked_heads = 4

    def arguments(self, sizes: Sizes, options: Options) -> dict[str, Argument]:
        given = {"packed": True, "v": options["separate_values"], "norms": options["qk_norm"]}
        return {name: argument for name, argument in self.usual.items() if given[name]}

    def call(self, implementation: str, dtype: str, ids: Array, arrays: dict[str, Array], options: Options) -> Any:
        settings = {name: value for name, value in options.items() if name not in ("qk_norm", "separate_values")}
        inputs = *map(arrays.get, self.usual), _positions(starts(ids)), ids
        return [self.function(*inputs, **settings, implementation=implementation)]

    def describe(self, args: Sequence[Any], options: Options) -> tuple[dict[str, Array], Sizes, Options]:
        return super().describe(
            args, options | {"separate_values": args[1] is not None, "qk_norm": args[2] is not None}
        )


class DeltaRule(Operation):
    """With the option `gate`, the operation works out the decay itself, from `g` and two more arguments."""

    def arguments(self, sizes: Sizes, options: Options) -> dict[str, Argument]:
        return self.usual | {"g": _DECAY_INPUT} | _DECAY_WEIGHTS if options.get("gate") else self.usual

    def call(self, implementation: str, dtype: str, ids: Array, arrays: dict[str, Array], options: Options) -> Any:
        gate = (arrays["a_log"], arrays["dt_bias"]) if options.get("gate") else None
        return super().call(implementation, dtype, ids, arrays, options | {"gate": gate})

    def describe(self, args: Sequence[Any], options: Options) -> tuple[dict[str, Array], Sizes, Options]:
        return super().describe(args[:3], options | {"gate": options.get("gate") is not None})


class GatedDeltaRule(Operation):
    def call(self, implementation: str, dtype: str, ids: Array, arrays: dict[str, Array], options: Options) -> Any:
        *inputs, state = (arrays[name] for name in self.usual)
        real = jnp.broadcast_to(jnp.arange(ids.shape[1]) % 17 != 5, ids.shape)
        return list(self.function(*inputs, real, ids, state, **options, implementation=implementation))


class GroupedMatmul(Operation):
    def ids(self, key: Array, sizes: Sizes, options: Options, documents: int) -> Array:
        """The sizes of the groups, which are uneven."""
        choices = jax.random.categorical(key, jnp.linspace(0, 2, sizes["E"]), shape=(sizes["M"],))
        return jnp.bincount(choices, length=sizes["E"])


class ShortConv(Operation):
    """It has a bias unless the option `bias` is false."""

    checked_batch = 16  # A block spreads that many sequences over its warps.

    def arguments(self, sizes: Sizes, options: Options) -> dict[str, Argument]:
        return {name: argument for name, argument in self.usual.items() if options.get(name, True)}

    def ids(self, key: Array, sizes: Sizes, options: Options, documents: int) -> Array:
        return _positions(_starts(key, sizes, documents))

    def call(self, implementation: str, dtype: str, ids: Array, arrays: dict[str, Array], options: Options) -> Any:
        lengths = options.get("lengths", [None])
        return [self.function(*map(arrays.get, self.usual), ids, lengths=lengths, implementation=implementation)]

    def describe(self, args: Sequence[Any], options: Options) -> tuple[dict[str, Array], Sizes, Options]:
        return super().describe(args, options | {"bias": args[2] is not None})


class GatedNorm(Operation):
    def call(self, implementation: str, dtype: str, ids: Array, arrays: dict[str, Array], options: Options) -> Any:
        return [self.function(*map(arrays.get, self.usual), **options, implementation=implementation)]


class CrossEntropy(Operation):
    """B counts the positions, and S the targets of each."""

    outputs = ("logsumexp", "gradient")
    differentiable = False
    checked_batch = 64

    def ids(self, key: Array, sizes: Sizes, options: Options, documents: int) -> Array:
        return jax.random.randint(key, (sizes["B"], sizes["S"]), 0, options["vocab_size"])


class Residual(Operation):
    """Its first argument is S sources, of the type that the option `kept` names.

    The option `mixture` names the type of the mixtures that `residual_mix` returns and `residual_norm` may be given.
    """

    outputs = ("output",)

    def arguments(self, sizes: Sizes, options: Options) -> dict[str, Argument]:
        arguments = {f"source_{i}": Argument("BTD", dtype=options["kept"]) for i in range(sizes["S"])} | self.usual
        if self.name == "residual_norm" and options.get("mixture"):
            mass = Argument("BT", lambda z: 1 + jnp.abs(z), "float32")
            arguments |= {"total": Argument("BTD", dtype=options["mixture"]), "mass": mass, "top": mild("BT")}
        return arguments

    def call(self, implementation: str, dtype: str, ids: Array, arrays: dict[str, Array], options: Options) -> Any:
        sources = tuple(arrays[name] for name in sorted(arrays) if name.startswith("source_"))
        inputs: list[Any] = [arrays[name] for name in self.usual]
        if "total" in arrays:
            # The norm cancels its input's scale but for ε, so with a small ε the mass's gradient is rounding error.
            mass = arrays["mass"] if options["eps"] >= 1e-3 else jax.lax.stop_gradient(arrays["mass"])
            inputs.append(Mixture(arrays["total"], mass, arrays["top"]))
        result = options["mixture"] if self.name == "residual_mix" else dtype
        settings = {"eps": options["eps"], "dtype": "float32" if implementation == "reference" else result}
        return jax.tree.leaves(self.function(sources, *inputs, **settings, implementation=implementation))

    def describe(self, args: Sequence[Any], options: Options) -> tuple[dict[str, Array], Sizes, Options]:
        sources, earlier = args[0], args[3] if len(args) > 3 else None
        first = sources[0] if earlier is None else earlier.total
        options = options | {"kept": (sources[0] if sources else first).dtype.name}
        if self.name == "residual_mix":
            return (
                {"BTD": first, "QD": args[1]},
                {"S": len(sources)},
                options | {"mixture": jnp.dtype(options["dtype"]).name},
            )
        return {"BTD": first}, {"S": len(sources)}, options | {"mixture": None if earlier is None else first.dtype.name}


def _positions(starts: Array) -> Array:
    """Counts the tokens since the start of each document."""
    index = jnp.arange(starts.shape[1])
    return index - jax.lax.cummax(starts * index, axis=1)


def _starts(key: Array, sizes: Sizes, documents: int) -> Array:
    starts = jax.random.bernoulli(key, (documents - 1) / sizes["T"], (sizes["B"], sizes["T"]))
    return starts.at[-1, sizes["T"] // 3].set(documents > 1)  # The checked sequences need a boundary.


_DECAY_INPUT = Argument("BTHK", lambda z: 2 * z - 4)
_DECAY_WEIGHTS = {"a_log": mild("H"), "dt_bias": mild("HK")}
_ALL = (
    Operation("attention", {"q": Argument("BTHK"), "k": Argument("BTGK"), "v": Argument("BTGV")}),
    QKVAttention(
        "qkv_attention",
        {"packed": Argument("BTHSK"), "v": Argument("BTHK"), "norms": Argument("2K", lambda z: 1 + z / 4, "float32")},
        folder="attention",
    ),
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
    GatedDeltaRule(
        "gated_delta_rule",
        {"qkv": unit("BTH3K"), "logits": Argument("BTH2K"), "f": _DECAY_INPUT}
        | _DECAY_WEIGHTS
        | {"state": mild("BHKK")},
        folder="delta_rule",
    ),
    Operation(
        "selective_scan",
        {"x": Argument("BTE"), "dt": step("BTE"), "a": decay("EN", 0), "b": factor("BTN"), "c": factor("BTN")}
        | {"state": mild("BEN")},
    ),
    GroupedMatmul("grouped_matmul", {"x": Argument("MI"), "weights": weights("EOI")}),
    ShortConv("short_conv", {"x": Argument("BTHK"), "taps": mild("WHK"), "bias": mild("HK")}),
    GatedNorm("gated_norm", {"x": Argument("BTHK"), "gate": Argument("BTHK"), "weight": mild("K"), "bias": mild("HK")}),
    Residual("residual_norm", {"probe": weights("D"), "weight": mild("D")}),
    Residual("residual_mix", {"probes": weights("QD")}, folder="residual_norm"),
    CrossEntropy(
        "cross_entropy",
        {"logits": Argument("BV", lambda z: 4 * z), "weights": Argument("BS", jax.nn.sigmoid, "float32")},
    ),
)
OPERATIONS = {operation.name: operation for operation in _ALL}

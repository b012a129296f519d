"""What a model asks of each operation on one device: the sizes and options at which its kernels are tried."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from kernels_pallas import dispatch
from kernels_pallas.cases import Case
from kernels_pallas.dispatch import Implementation
from oxjax.config.schema import LossConfig
from oxjax.loss import cross_entropy
from oxjax.model import Model

# The kinds of `Model.operations` that are no mixer, by the operation that they call.
SHARED = {"short_conv": "conv", "gated_norm": "gated_norm", "residual_mix": "mix", "residual_norm": "norm"}
SHARED |= {"grouped_matmul": "moe", "cross_entropy": "loss"}


def tracer(model: Model, kind: str, choice: Implementation, mesh: Mesh, shape: tuple[int, int]) -> Callable[[], None]:
    """A call that traces the layers of that kind on `shape` rows and positions. A kernel may raise ValueError in it."""
    cfg = model.cfg
    if kind not in ("conv", "norm", "mix"):  # These differ from layer to layer.
        block = {"moe": f"{cfg.blocks[0][0]}+moe", "gated_norm": "gdn2", "loss": cfg.blocks[0][0]}.get(kind, kind)
        cfg = dataclasses.replace(cfg, num_layers=1, pattern=(block,))
    layer = Model(cfg, model.dtype, ((kind, choice),))
    params = {name: jax.ShapeDtypeStruct(w.shape, jnp.float32) for name, w in layer.weights.items()}
    tokens, ids = (jax.ShapeDtypeStruct(shape + bag, jnp.int32) for bag in ((1,), ()))

    def run(params: Any, tokens: jax.Array, ids: jax.Array) -> Any:
        if kind != "loss":
            return layer(params, tokens, ids)
        # The loss's kernel takes each position by itself, so the default chunk stands for any other.
        hidden, weights = jnp.zeros((*shape, cfg.hidden_size), model.dtype), jnp.ones(tokens.shape)
        return jax.vjp(lambda x: cross_entropy(x, layer.head(params), tokens, weights, LossConfig(), choice), hidden)[0]

    def trace() -> None:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            jax.eval_shape(lambda *args: run(*args), params, tokens, ids)  # A new function, so not from JAX's cache.

    return trace


def cases_of(model: Model, kind: str, mesh: Mesh, shape: tuple[int, int]) -> list[Case]:
    """Records the calls of the layers of that kind, so that no mixer's arithmetic is repeated here."""
    cases = {}

    def record(operation: str, args: tuple[Any, ...], settings: dict[str, Any]) -> None:
        if SHARED.get(operation, kind) == kind and settings.get("implementation") == "pallas":
            case = Case.of_call(operation, args, settings)
            cases[repr(case)] = case

    trace = tracer(model, kind, "pallas", mesh, shape)  # Declaring the weights traces too, so it comes first.
    with dispatch.recording(record):
        trace()
    return _extremes(list(cases.values())) if kind in ("norm", "mix") else list(cases.values())


def _extremes(cases: list[Case]) -> list[Case]:
    """Of the kernels that differ only in how many sources they read, keeps the two smallest and the largest."""
    alike: dict[str, list[Case]] = {}
    for case in sorted(cases, key=lambda case: case.sizes["S"]):
        alike.setdefault(repr(dataclasses.replace(case, sizes=case.sizes | {"S": 0})), []).append(case)
    return [case for some in alike.values() for case in some if case in (*some[:2], some[-1])]

"""What a model asks of each operation on one device: the sizes and options at which its kernels are tried."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from kernels_pallas.cases import Case
from kernels_pallas.dispatch import Implementation, per_device
from kernels_pallas.operations import OPERATIONS
from oxjax.layers import conv, moe, residual
from oxjax.layers.mixers import MIXERS
from oxjax.model import Model

CALLERS = {kind: sys.modules[mixer.__module__] for kind, mixer in MIXERS.items()}
CALLERS |= {"moe": moe, "conv": conv, "norm": residual}


def tracer(model: Model, kind: str, choice: Implementation, mesh: Mesh, shape: tuple[int, int]) -> Callable[[], None]:
    """A call that traces the layers of that kind on `shape` rows and positions. A kernel may raise ValueError in it."""
    cfg = model.cfg
    if kind not in ("conv", "norm"):  # Which differ from layer to layer.
        cfg = dataclasses.replace(cfg, num_layers=1, pattern=(f"{cfg.blocks[0][0]}+moe" if kind == "moe" else kind,))
    layer = Model(cfg, model.dtype, ((kind, choice),))
    params = {name: jax.ShapeDtypeStruct(w.shape, jnp.float32) for name, w in layer.weights.items()}
    tokens, ids = (jax.ShapeDtypeStruct(shape + bag, jnp.int32) for bag in ((1,), ()))

    def trace() -> None:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            jax.eval_shape(lambda *args: layer(*args), params, tokens, ids)  # A new function, so not from JAX's cache.

    return trace


def cases_of(model: Model, kind: str, mesh: Mesh, shape: tuple[int, int]) -> list[Case]:
    """Watches the layer call its operation, so that no mixer's arithmetic is repeated here."""
    module = CALLERS[kind]
    (operation,) = OPERATIONS.keys() & vars(module)
    function, cases = getattr(module, operation), {}

    def watched(*args: Any, **settings: Any) -> Any:
        case = _case(operation, args, settings)
        cases[repr(case)] = case
        return function(*args, **settings)

    trace = tracer(model, kind, "chunked", mesh, shape)  # Outside the watch: declaring the weights traces too.
    with mock.patch.object(module, operation, watched):
        trace()
    return list(cases.values())


def _case(operation: str, args: tuple[Any, ...], settings: dict[str, Any]) -> Case:
    layouts = [argument.axes for name, argument in OPERATIONS[operation].usual.items() if name != "state"]
    arrays = args[: len(layouts)]
    sizes: dict[str, int] = {}
    options = {name: value for name, value in settings.items() if name not in ("implementation", "axes", "sizes")}
    if "gate" in options:
        options["gate"] = options["gate"] is not None
    if operation == "residual_norm":
        layouts, arrays, sizes["S"], options["kept"] = ["BTD"], args[0][:1], len(args[0]), args[0][0].dtype.name

    def measure(*shares: jax.Array) -> jax.Array:
        for layout, share in zip(layouts, shares, strict=True):
            sizes.update(zip(layout, share.shape, strict=True))
        return shares[0]

    if "axes" in settings:  # The selective scan's channels are split as heads are.
        per_device(measure, f"{','.join(layouts)}->{layouts[0]}".replace("E", "H"), settings["axes"], *arrays)
    else:  # The experts are already on their own device.
        measure(*arrays)
    return Case(operation, jnp.dtype(options.pop("dtype", arrays[0].dtype)).name, sizes, options)

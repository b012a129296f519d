"""What a block asks of its mixer and its feed-forward part, and how a class becomes one under a name in the config."""

import abc
import dataclasses
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_type_hints

import flax.linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from oxjax.config import plugins
from oxjax.config.model import ModelConfig
from oxjax.errors import UserError
from oxjax.model.cache import Context

L = TypeVar("L", bound="Sublayer")


class Routing(NamedTuple):
    balance: Float[Array, " B"]  # The load-balancing loss of each sequence, so that micro-batches do not change it.
    load: Float[Array, " E"]  # The number of real tokens that chose each expert.
    z_loss: Float[Array, " B"]  # The router's z-loss of each sequence.


class Sublayer(nn.Module, abc.ABC):
    """Takes the normed residual stream, and returns what is added to it. It computes in the dtype of its input."""

    model: ModelConfig
    cfg: Any  # Its own section of `model`.

    def flops(self, seq_len: int) -> int:
        """Returns the forward FLOPs per token, beyond those of the weight matrices."""
        return 0


class Mixer(Sublayer):
    """Moves information from earlier tokens to later ones, within a document."""

    @abc.abstractmethod
    def __call__(
        self, x: Float[Array, "B T D"], ctx: Context, cache: Any
    ) -> tuple[Float[Array, "B T D"], Context, Any]:
        """Starts afresh if `cache` is None, as in training. Otherwise it continues from `cache`, for any T ≥ 1.

        The returned `ctx` goes to the next layer, and the returned `cache` to this layer's next call.
        """

    @abc.abstractmethod
    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> Any:
        """Returns a `KVCache` for `capacity` tokens, or a recurrent state of zeros whose first axis is the batch."""


class FeedForward(Sublayer):
    """Transforms each token by itself."""

    @abc.abstractmethod
    def __call__(self, x: Float[Array, "B T D"], ctx: Context) -> Float[Array, "B T D"]: ...

    def with_routing(self, x: Float[Array, "B T D"], ctx: Context) -> tuple[Float[Array, "B T D"], Routing | None]:
        """A mixture of experts overrides this to report its routing as well."""
        return self(x, ctx), None


def register(kind: str, section: type, *, title: str) -> Callable[[type[L]], type[L]]:
    """Makes the decorated class available as `kind` in `model.pattern`, with its settings in `model.<kind>`.

    `section` is a frozen dataclass with a default for every field. `title` names the layer in the model card.
    """
    caller = inspect.stack(0)[1].frame.f_globals
    source = caller.get("__name__", "__main__")
    if source != "__main__" and not caller.get("__package__") and "__file__" in caller:
        source = str(Path(caller["__file__"]).resolve())

    def decorate(module: type[L]) -> type[L]:
        _check(kind, section, module)
        hints = get_type_hints(section, localns=caller, include_extras=True)
        for field in dataclasses.fields(section):  # Under `from __future__ import annotations` they are strings.
            field.type = hints[field.name]
        plugins.REGISTERED[kind] = plugins.Registration(module, section, title, issubclass(module, Mixer), source)
        return module

    return decorate


def _check(kind: str, section: Any, module: type) -> None:
    if not re.fullmatch("[a-z][a-z0-9_]*", kind):
        raise UserError(f"the layer name {kind!r} must be lower-case letters, digits and underscores")
    if not issubclass(module, Mixer | FeedForward):
        raise UserError(f"{module.__name__} must be a subclass of Mixer or FeedForward")
    if inspect.isabstract(module):
        raise UserError(f"{module.__name__} must define {' and '.join(sorted(vars(module)['__abstractmethods__']))}")
    if not dataclasses.is_dataclass(section) or not section.__dataclass_params__.frozen:  # type: ignore[union-attr]
        raise UserError(f"the config section of {kind} must be a @dataclass(frozen=True)")
    if missing := [field.name for field in dataclasses.fields(section) if field.default is dataclasses.MISSING]:
        raise UserError(f"the config section of {kind} needs a default for {', '.join(missing)}")
    if not module.__module__.startswith("oxjax.model.") and (hasattr(ModelConfig, kind) or kind in plugins.PACKAGED):
        raise UserError(f"oxjax uses the name model.{kind} itself: give {module.__name__} another")
    earlier = plugins.REGISTERED.get(kind)
    if earlier and earlier.module.__name__ != module.__name__:  # A config file or a notebook's cell may run again.
        raise UserError(f"{kind} is already the name of {earlier.module.__name__}, from {earlier.source}")


def create(model: ModelConfig, kind: str, **options: Any) -> Any:
    """Returns the module of that kind of layer. `options` are Flax's `name` and `parent`."""
    registration = plugins.find(kind)
    assert registration, "the config has checked its pattern"
    return registration.module(model, getattr(model, kind, registration.section()), **options)

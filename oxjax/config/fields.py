"""Turns loose values (a ConfigDict, JSON, the text of a flag) into the schema's types, or says what is wrong."""

import contextlib
import dataclasses
import json
import math
import numbers
import os
import re
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from oxjax.errors import UserError, suggest

T = TypeVar("T")


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    text: str


Count = Annotated[int, Rule(lambda n: n >= 1, "at least 1")]
Natural = Annotated[int, Rule(lambda n: n >= 0, "at least 0")]
Seed = Annotated[int, Rule(lambda n: 0 <= n < 2**32, "between 0 and 2^32 - 1")]
Positive = Annotated[float, Rule(lambda x: x > 0, "above 0")]
NonNegative = Annotated[float, Rule(lambda x: x >= 0, "at least 0")]
Share = Annotated[float, Rule(lambda x: 0 <= x <= 1, "between 0 and 1")]
Momentum = Annotated[float, Rule(lambda x: 0 <= x < 1, "at least 0 and below 1")]
Text = Annotated[str, Rule(bool, "some text")]
RepoId = Annotated[str, Rule(re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII).fullmatch, "a Hub id, as owner/name")]

SPELLINGS = {"f32": "float32", "fp32": "float32", "f16": "float16", "fp16": "float16", "bf16": "bfloat16"}


def build(cls: type[T], values: object, prefix: str = "") -> T:
    """An instance of the dataclass `cls`. Its `__post_init__` starts any complaint with a field's name."""
    if not isinstance(values, Mapping):
        raise UserError(f"{prefix.rstrip('.')}={values!r} is a section: set its fields one by one")
    kinds = {field.name: field.type for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    for name in values:
        if name not in kinds:
            raise UserError(f"unknown field {prefix}{name}: {suggest(str(name), kinds)}")
    fields = {name: convert(kinds[name], value, prefix + name) for name, value in values.items()}
    try:
        return cls(**fields)
    except UserError as error:
        raise UserError(f"{prefix}{error}") from None


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def field_types(cls: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every field of the dataclass `cls` and of its sections, by dotted name."""
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(field.type):
            yield from field_types(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


def convert(kind: Any, value: Any, name: str) -> Any:
    """`value` as the type `kind`. An error calls it `name`."""
    origin, args = get_origin(kind), get_args(kind)
    word = value.strip().lower() if isinstance(value, str) else None
    if dataclasses.is_dataclass(kind):
        return build(kind, value, f"{name}.")  # type: ignore[arg-type]
    if origin in (Union, types.UnionType):  # Only ever `X | None`.
        return None if value is None or word in ("none", "null") else convert(args[0], value, name)
    if origin is Annotated:
        value = convert(args[0], value, name)
        if not args[1].holds(value):
            raise UserError(f"{name}={value!r} must be {args[1].text}")
        return value
    if origin is Literal:
        if (word := SPELLINGS.get(word or "", word)) not in args:
            raise UserError(f"{name}={value!r} is unknown: {suggest(str(value).lower(), args)}")
        return word
    if origin is tuple:
        items = _items(value, free_text=args[0] == Text)
        if args[-1] is not Ellipsis and len(items) != len(args):
            raise UserError(f"{name}={value!r} must have {len(args)} values")
        return tuple(convert(args[0 if args[-1] is Ellipsis else i], item, name) for i, item in enumerate(items))
    if kind is bool:
        if isinstance(value, bool) or word in ("true", "false"):
            return value is True or word == "true"
        raise UserError(f"{name}={value!r} must be true or false")
    if kind is str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        raise UserError(f"{name}={value!r} must be text")
    return _number(kind, value, name)


def _items(value: Any, free_text: bool) -> list[Any]:
    """Text may spell a list as JSON, as a Python tuple, or as `a,b`. Brackets may be an item's own, as in `[EOS]`."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple) else [value]
    text = value.strip()
    with contextlib.suppress(ValueError):
        if isinstance(items := json.loads(text), list):
            return items
    if text[:1] + text[-1:] in ("()", "[]"):
        inner = text[1:-1].strip()
        if not free_text or inner[:1] in "'\"" or ("," in inner and text[-1] not in inner.partition(text[0])[0]):
            text = inner
    return [item.strip().strip("'\"") for item in text.split(",") if item.strip()]


def _number(kind: type, value: Any, name: str) -> int | float:
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            number = float(value)
            if math.isfinite(number) and (kind is float or number.is_integer()):
                return kind(number)
    raise UserError(f"{name}={value!r} must be a {'whole' if kind is int else 'finite'} number")

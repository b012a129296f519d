"""Configs that are written in Python, as an ml_collections `ConfigDict`."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from oxjax.config.plugins import run_file
from oxjax.errors import UserError


class _Section(ConfigDict):
    """Remembers which keys have not been assigned, since assigning a field its default also counts as setting it."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        vars(self).get("defaulted", set()).discard(key)


def as_config_dict(values: Mapping[str, Any], given: Collection[str], preset: str, prefix: str = "") -> ConfigDict:
    """`given` names the fields that the user has already set, and `preset` the source of the others."""
    section = _Section(type_safe=False)
    for key, value in values.items():
        section[key] = as_config_dict(value, given, preset, f"{prefix}{key}.") if isinstance(value, Mapping) else value
    object.__setattr__(section, "defaulted", {key for key in values if prefix + key not in given})
    object.__setattr__(section, "preset", preset)
    return section


def run_config_file(path: Path) -> tuple[dict[str, Any], set[str], str]:
    """Returns the values of `get_config()`, the fields that it left as `default_config` gave them, and their preset."""
    values = run_file(path, "get_config")
    if not isinstance(values, ConfigDict | dict):
        raise UserError(f"{path} must define get_config(), which returns a ConfigDict")
    if isinstance(values, dict):
        return values, set(), ""
    return values.to_dict(), set(_defaulted(values)), vars(values).get("preset", "")


def _defaulted(section: ConfigDict, prefix: str = "") -> Iterator[str]:
    for key in vars(section).get("defaulted", ()):
        if isinstance(section.get(key), ConfigDict):
            yield from _defaulted(section[key], f"{prefix}{key}.")
        else:
            yield prefix + key

"""Translates another trainer's keys to native fields, and records what became of each key."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import MISSING
from typing import Any

from oxjax.config.fields import convert, fields_of
from oxjax.config.schema import Config
from oxjax.errors import UserError, closest_key


def leaves(document: Any, known: Collection[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the values by dotted key. Errors leave values out, since a misplaced one may be a token."""
    if not isinstance(document, Mapping | None):
        raise UserError(f"{prefix.rstrip('.')} is a section: give its keys, one by one")
    for name, value in (document or {}).items():
        key = f"{prefix}{name}"
        if key in known:
            yield key, value
        elif any(other.startswith(f"{key}.") for other in known):
            yield from leaves(value, known, f"{key}.")
        else:
            close = closest_key(key, known)
            advice = f"did you mean {close}?" if close else "oxjax cannot honour it (docs/migrating.md lists the keys)"
            raise UserError(f"unknown key {key.partition(':')[0]}: {advice}")


class Translation:
    """The record of one translation, which is empty for a native config. A key that is null counts as left out."""

    def __init__(self, trainer: str | None, given: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        self.trainer = trainer
        self.overrides = overrides
        self._fields = fields_of(Config)
        self.given = {key: value for key, value in given.items() if value is not None}
        self.nulls = given.keys() - self.given.keys()
        self.values: dict[str, Any] = {}  # By native field.
        self.origins: dict[str, tuple[str, ...]] = {}  # The keys behind each field: none for a fixed setting.
        self.unread = set(self.given)
        self.meaningless: list[str] = []
        self.refusals: list[str] = []  # Why a run would be wrong, where the native config cannot show it.
        self.command = "train"
        self.resume = "auto"  # Or "never", "local" (there must be a checkpoint) or "remote".
        self.token: str | None = None  # For the Hub. It never enters a config.
        self.waiting: list[str] = []  # Keys about uploads, which take effect only with --push.
        self.withheld: list[str] = []  # Notices of other settings that need the user's own flag.

    def __getitem__(self, field: str) -> Any:
        """Returns the field as the run will have it, so that a value derived from it follows the overrides."""
        if field in self.overrides:
            return convert(self._fields[field].kind, self.overrides[field], field)
        return self.values[field]

    def read(self, key: str, kind: Any, default: Any = MISSING) -> Any:
        self.unread.discard(key)
        if key in self.given:
            return convert(kind, self.given[key], key)
        if default is MISSING:
            raise UserError(f"{key} is missing, and this {self.trainer} config needs it")
        return default

    def section(self, key: str, *names: str) -> bool:
        """Replaces a key whose value is a section with the keys in it. Returns whether it is given, even if empty."""
        if key not in self.given:
            return False
        inside = leaves(self.given.pop(key), [f"{key}.{name}" for name in names], f"{key}.")
        found = {name: value for name, value in inside if value is not None}
        self.given |= found
        self.unread = self.unread - {key} | found.keys()
        return True

    def entries(self, key: str, *names: str) -> list[str]:
        """Opens each section of a list, and returns their keys, such as `datasets[0]`."""
        entries = self.given.pop(key, [])
        self.unread.discard(key)
        found = {f"{key}[{i}]": entry for i, entry in enumerate(entries if isinstance(entries, list) else [entries])}
        self.given |= found
        return [entry for entry in found if self.section(entry, *names)]

    def set(self, field: str, value: Any, *keys: str) -> None:
        self.values[field] = value
        self.origins[field] = tuple(key for key in keys if key in self.given)

    def fix(self, values: Mapping[str, Any]) -> None:
        """Sets the fields that the other trainer has no key for."""
        for field, value in values.items():
            self.set(field, value)

    def copy(self, key: str, field: str, default: Any = MISSING) -> None:
        """Copies a key to a field. With a default of None, a key that is left out leaves the field alone."""
        if (value := self.read(key, self._fields[field].kind, default)) is not None:
            self.set(field, value, key)

    def take(self, *starts: str) -> list[str]:
        """Marks the unread keys with these prefixes as read, and returns them. A whole section stands for its keys."""
        keys = [key for key in self.given if key in self.unread and key.startswith(starts)]
        whole = [start for start in starts if start.endswith(".") and sum(k.startswith(start) for k in keys) > 1]
        whole = [start for start in whole if all(key in keys for key in self.given if key.startswith(start))]
        self.unread -= {*keys}
        return list(dict.fromkeys(next((f"{s}*" for s in whole if key.startswith(s)), key) for key in keys))

    @property
    def pushes(self) -> bool:
        """A file, which may be someone else's, never starts an upload by itself."""
        return "hub.push" in self.overrides and self["hub.push"]

    def use_data(self, names: Mapping[str, str], **options: Mapping[str, str]) -> None:
        """`names` has a data set for each key, and each option, such as `split`, has its value for each of them."""
        self.set("data.paths", tuple(names.values()), *names)
        if not self["data.paths"]:
            self.refusals.append("it names no data set: give --data")
        for name, values in options.items():
            shared = len(set(values.values())) == 1
            self.set(f"data.{name}", tuple(values.values())[: 1 if shared else None], *values)

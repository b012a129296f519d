"""Finds a config, native or another trainer's, and applies overrides to it."""

import copy
import dataclasses
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ml_collections import ConfigDict

from oxjax import files
from oxjax.config import importers
from oxjax.config.importers.translation import Translation
from oxjax.config.reading import read_document
from oxjax.config.schema import FIELDS, LENGTHS, Config
from oxjax.config.unused import why_unused
from oxjax.config.values import build, convert, flatten
from oxjax.errors import UserError, suggest

FORMAT_VERSION = 1
# An override of the first field unsets the file's others, which would otherwise win or end the run first.
DISPLACES = {f"train.{name}": [f"train.{other}" for other in LENGTHS] for name in LENGTHS} | {
    "schedule.warmup_steps": ["schedule.warmup_fraction"],
    "data.val_fraction": ["data.val_tokens"],
}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    path: Path
    config: Config
    translation: Translation

    def notices(self) -> list[str]:
        """Names every key and override that has no effect."""
        config, t = self.config, self.translation
        active = {key for field, keys in t.origins.items() if not why_unused(config, field) for key in keys}
        idle = t.unread | ({key for keys in t.origins.values() for key in keys} - active)
        groups = {
            "no meaning in oxjax": t.meaningless,
            "no effect until --push is given, so nothing is uploaded": t.waiting,
            "no effect with these layers and settings": [k for k in t.given if k in idle and k not in t.waiting],
        }
        lines = [f"{self.path.name} has keys with {what}: {', '.join(keys)}" for what, keys in groups.items() if keys]
        return lines + self.idle_overrides()

    def idle_overrides(self) -> list[str]:
        reasons = {name: why_unused(self.config, name) for name in self.translation.overrides}
        return [f"{name} has no effect, since {reason}" for name, reason in reasons.items() if reason]

    def origins(self) -> dict[str, str]:
        """Where the value of each translated or overridden field comes from, in the schema's order."""
        t = self.translation
        origins = {field: ", ".join(keys) or f"as in {t.trainer}" for field, keys in t.origins.items()}
        origins |= dict.fromkeys([*_displaced(t.overrides).keys() & origins.keys(), *t.overrides], "the command line")
        return {field: origins[field] for field in FIELDS if field in origins}

    def warn(self) -> None:
        for notice in self.notices():
            log.warning("%s", notice)


class Source:
    """A config file, read once, to which overrides can be applied. None stands for the defaults."""

    def __init__(self, source: str | os.PathLike[str] | None) -> None:
        self.path = Path("default")
        self.document: dict[str, Any] = {}
        self.format: ModuleType | None = None
        if source is None:
            return
        self.path = path = presets().get(str(source), Path(source).expanduser())
        if files.is_run(path):
            self.path = path = path / "config.json"
        if path.is_dir():
            raise UserError(f"{source} is a folder, but no run: give a CONFIG such as nano, and any data with --data")
        if not path.is_file():
            raise UserError(f"{source} is neither a config file nor a preset: {suggest(path.stem, presets())}")
        self.document = read_document(path)
        self.format = None if path.suffix.lower() == ".py" else importers.recognise(self.document)
        version = self.document.pop("format_version", FORMAT_VERSION)
        files.require_version(path, int(version) if str(version).isdecimal() else version, FORMAT_VERSION)

    def load(self, overrides: Mapping[str, Any]) -> Loaded:
        translation = self._translate(overrides)
        values = {} if self.format else copy.deepcopy(self.document)
        for name, value in (translation.values | _displaced(overrides) | dict(overrides)).items():
            _require_field(name, translation)
            _assign(values, name, value)
        try:
            config = build(Config, values)
        except UserError as error:
            raise UserError(_with_origins(str(error), self.path, translation)) from None
        # A run's own config means the folder that it is in, wherever that has been moved or copied to.
        own = self.path.name == "config.json" and files.is_run(self.path.parent) and "workdir" not in overrides
        workdir = str(self.path.parent) if own else config.workdir or default_workdir(self.path)
        config = dataclasses.replace(config, workdir=workdir)
        return Loaded(self.path, config, translation)

    def _translate(self, overrides: Mapping[str, Any]) -> Translation:
        if not self.format:
            return Translation(None, {}, overrides)
        for name in overrides.keys() & FIELDS.keys():  # First, so that the file is not blamed for a flag.
            convert(FIELDS[name], overrides[name], name)
        try:
            return importers.translate(self.format, self.document, overrides)
        except UserError as error:
            raise UserError(f"{self.path}: {error}") from None


def default_config(preset: str | None = None) -> ConfigDict:
    """Every field at its default, or as in `preset`, for a config file to change. Values are checked on loading."""
    config = dataclasses.replace(load_config(preset), workdir=None) if preset else Config()
    return ConfigDict(dataclasses.asdict(config), type_safe=False)


def default_workdir(path: Path) -> str:
    return str(Path("runs", path.stem))


def presets() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "presets"  # Where the wheel puts the checkout's configs/.
    return {
        path.stem: path for path in sorted((folder if folder.is_dir() else package.parent / "configs").glob("*.py"))
    }


def load_config(source: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Config:
    """`source` is a preset's name, a run folder, or a native, oxidizr, krill or Oleander config file.

    `overrides` name native fields, as in `{"train.max_steps": 100}`.
    """
    loaded = Source(source).load(overrides or {})
    if refusals := loaded.translation.refusals:
        raise UserError(f"{loaded.path}: {refusals[0]}")
    loaded.warn()
    if loaded.translation.token:
        log.warning("%s holds a token, which only the command line takes from it: set HF_TOKEN", loaded.path.name)
    return loaded.config


def save_config(config: Config, path: Path) -> None:
    files.write_json(path, FORMAT_VERSION, dataclasses.asdict(config))


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    before, after = (dict(flatten(dataclasses.asdict(config))) for config in (old, new))
    return {name: (before[name], value) for name, value in after.items() if before[name] != value}


def _displaced(overrides: Mapping[str, Any]) -> dict[str, None]:
    return {other: None for name in overrides for other in DISPLACES.get(name, ())}


def _require_field(name: str, translation: Translation) -> None:
    if name in FIELDS:
        return
    if inside := [field for field in FIELDS if field.startswith(f"{name}.")]:
        raise UserError(f"{name} is a section: set its fields one by one, such as {inside[0]}")
    translated = [field for field, keys in translation.origins.items() if name in keys]
    elsewhere = translated[:1] or [field for field in FIELDS if field.rpartition(".")[2] == name.rpartition(".")[2]]
    hint = f"did you mean {' or '.join(elsewhere)}?" if elsewhere else suggest(name, FIELDS)
    raise UserError(f"unknown field {name}: {hint if hint.endswith('?') else '`oxjax info CONFIG --json` lists all'}")


def _assign(values: dict[str, Any], name: str, value: Any) -> None:
    *sections, field = name.split(".")
    for section in sections:
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            raise UserError(f"{section}={values!r} is a section: set its fields one by one")
    values[field] = value


def _with_origins(message: str, path: Path, translation: Translation) -> str:
    """A section's complaint gives its first field in full and the others by their last names."""
    section = message.partition("=")[0].rpartition(".")[0]
    fields = [f"{section}.{name}" for name in re.findall(r"(\w+)=", message)]
    keys = [key for field in fields if field not in translation.overrides for key in translation.origins.get(field, ())]
    return f"{message} (see {' and '.join(dict.fromkeys(keys))} in {path})" if keys else message

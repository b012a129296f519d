"""Finds a config, native or another trainer's, applies overrides to it, and records where each value came from."""

import copy
import dataclasses
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from oxjax import files
from oxjax.compat import krill, oleander, oxidizr
from oxjax.compat.translation import Translation, leaves
from oxjax.config import plugins
from oxjax.config.fields import Linked, build, convert, fields_of, flatten
from oxjax.config.load import (
    NOT_A_CONFIG,
    as_overrides,
    assign,
    migrate,
    preset_of,
    read_document,
    set_by_user,
    values_of,
)
from oxjax.config.model import BUILT_IN
from oxjax.config.schema import Config, why_unused
from oxjax.errors import UserError, suggest
from oxjax.files import CONFIG_SUFFIXES, is_export, presets, saved_steps

if TYPE_CHECKING:
    from ml_collections import ConfigDict

FORMATS = (oxidizr, krill, oleander)  # Each has a NAME, its dotted KEYS, and `translate`.
log = logging.getLogger(__name__)


def load_config(source: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Config:
    """Loads a preset by its name, a run folder, or a native, oxidizr, krill or Oleander config file.

    `overrides` name native fields, as in `{"train.max_steps": 100}`.
    """
    loaded = Source(source).load(overrides or {})
    if refusals := loaded.translation.refusals:
        raise UserError(f"{loaded.path}: {refusals[0]}")
    loaded.warn()
    if loaded.translation.token:
        log.warning("%s holds a token, which only the command line takes from it: set HF_TOKEN", loaded.path.name)
    return loaded.config


def default_config(preset: str | None = None) -> "ConfigDict":
    """Returns every field at its default, or as in `preset`, for a config file to change."""
    from oxjax.config.python import as_config_dict

    config = load_config(preset) if preset else Config()
    values: dict[str, Any] = dataclasses.asdict(config) | {"workdir": None}
    for kind in plugins.known():  # A mixer whose file is not imported yet gets an empty section.
        registration = plugins.REGISTERED.get(kind)
        values["model"].setdefault(kind, dataclasses.asdict(registration.section()) if registration else {})
    return as_config_dict(values, set_by_user(config) if preset else (), preset_of(config))


def default_workdir(path: Path) -> str:
    return str(Path("runs", path.stem))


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
        """Returns where the value of each translated or overridden field comes from, in the schema's order."""
        t = self.translation
        origins = {field: ", ".join(keys) or f"as in {t.trainer}" for field, keys in t.origins.items()}
        origins |= dict.fromkeys([*_displaced(t.overrides).keys() & origins.keys(), *t.overrides], "the command line")
        return {field: origins[field] for field in fields_of(Config) if field in origins}

    def warn(self) -> None:
        for notice in self.notices():
            log.warning("%s", notice)


class Source:
    """A config file, read once, to which overrides can be applied. None stands for the defaults."""

    def __init__(self, source: str | os.PathLike[str] | None) -> None:
        self.path = Path("default")
        self.document: dict[str, Any] = {}
        self.format: ModuleType | None = None  # None is the native format.
        self.given: set[str] = set()  # The native fields that the user's own file sets.
        self.preset = ""  # The preset that supplies the others.
        if source is None:
            return
        self.path = path = _find(source)
        defaulted: set[str] = set()
        if path.suffix.lower() == ".py":
            from oxjax.config.python import run_config_file

            self.document, defaulted, self.preset = run_config_file(path)
        else:
            self.document = read_document(path)
        try:
            keys = {key for key, _ in flatten(self.document)}
        except RecursionError:  # A YAML alias can make a section contain itself.
            raise UserError(f"{path} {NOT_A_CONFIG}") from None
        if path.suffix.lower() != ".py":
            self.format = _recognise(keys)
        self.document = migrate(self.document, path)
        if str(source) in presets():
            self.preset = str(source)
        elif not self.format:
            self.given = {key for key, _ in flatten(self.document)} - defaulted

    def load(self, overrides: Mapping[str, Any]) -> Loaded:
        for kind in {name.split(".")[1] for name in overrides if name.startswith("model.")} - {*BUILT_IN}:
            plugins.find(kind)  # Importing a mixer's file declares its fields.
        fields = fields_of(Config)
        overrides = as_overrides(overrides)
        translation = self._translate(overrides)
        values = {} if self.format else copy.deepcopy(self.document)
        changes = translation.values | _displaced(overrides) | overrides
        for name, value in changes.items():
            if name not in fields:
                raise _unknown_field(name, translation)
            assign(values, name, value)
        try:
            config = build(Config, values)
        except UserError as error:
            raise UserError(_with_origins(str(error), self.path, translation)) from None
        # A run's own config means the folder that it is in, wherever that has been moved or copied to.
        saved_in = str(self.path.parent) if self.path.name == "config.json" and files.is_run(self.path.parent) else ""
        own = saved_in and "workdir" not in overrides
        workdir = str(self.path.parent) if own else config.workdir or default_workdir(self.path)
        if not (own and files.saved_steps(self.path.parent / "checkpoints")):  # A resumed run never opens init.path.
            self.refuse_named_code(config, overrides)
        defaulted = {name: x for name, x in values_of(config).items() if name not in self.given and name not in changes}
        config = dataclasses.replace(config, workdir=workdir, defaulted=defaulted, preset=self.preset)
        config = dataclasses.replace(config, overridden=(*_displaced(overrides), *overrides), saved_in=saved_in)
        return Loaded(self.path, config, translation)

    def refuse_named_code(self, config: Config, overrides: Mapping[str, Any]) -> None:
        """`init.path` may be a config, which is run if it is Python. A file that is only data must not cause that."""
        origin = Path(config.init.path or "")
        if origin.suffix.lower() == ".py" and self.path.suffix.lower() != ".py" and "init.path" not in overrides:
            raise UserError(
                f"{self.path} has the Python file {origin} as init.path, which would be run: if you trust it, "
                "give it as --config.init.path, or else name the model's folder"
            )

    def _translate(self, overrides: Mapping[str, Any]) -> Translation:
        if not self.format:
            return Translation(None, {}, overrides)
        for name, field in fields_of(Config).items():
            if name in overrides:  # These are checked first, so that the file is not blamed for a flag.
                convert(field.kind, overrides[name], name)
        try:
            translation = Translation(self.format.NAME, dict(leaves(self.document, self.format.KEYS)), overrides)
            self.format.translate(translation)
        except UserError as error:
            raise UserError(f"{self.path}: {error}") from None
        return translation


def _find(source: str | os.PathLike[str]) -> Path:
    path = presets().get(str(source), Path(source).expanduser())
    if files.is_run(path):
        return path / "config.json"
    if path.is_dir():
        raise UserError(f"{source} is a folder, but no run: give a CONFIG such as nano, and any data with --data")
    if not path.is_file():
        raise UserError(f"{source} is neither a config file nor a preset: {suggest(path.stem, presets())}")
    return path


def _recognise(keys: set[str]) -> ModuleType | None:
    """Returns the format that knows the most keys, so that a misspelt one does not mislead."""
    best = max(FORMATS, key=lambda format: len(keys & format.KEYS))
    foreign = "format_version" not in keys and len(keys & best.KEYS) > len(keys & fields_of(Config).keys())
    return best if foreign else None


def _displaced(overrides: Mapping[str, Any]) -> dict[str, None]:
    """Returns the fields that the overrides unset, which would otherwise win or end the run first."""
    links = [link for name, field in fields_of(Config).items() if name in overrides for link in field.get(Linked)]
    return {other: None for link in links if link.unsets for other in link.others}


def _unknown_field(name: str, translation: Translation) -> UserError:
    fields = fields_of(Config)
    if inside := [field for field in fields if field.startswith(f"{name}.")]:
        return UserError(f"{name} is a section: set its fields one by one, such as {inside[0]}")
    translated = [field for field, keys in translation.origins.items() if name in keys]
    elsewhere = translated[:1] or [field for field in fields if field.rpartition(".")[2] == name.rpartition(".")[2]]
    hint = f"did you mean {' or '.join(elsewhere)}?" if elsewhere else suggest(name, fields)
    return UserError(f"unknown field {name}: {hint if hint.endswith('?') else '`oxjax info CONFIG --json` lists all'}")


def _with_origins(message: str, path: Path, translation: Translation) -> str:
    """Adds the foreign keys behind an error.

    A section's error gives its first field in full and the others by their last names.
    """
    section = message.partition("=")[0].rpartition(".")[0]
    fields = [f"{section}.{name}" for name in re.findall(r"(\w+)=", message)]
    keys = [key for field in fields if field not in translation.overrides for key in translation.origins.get(field, ())]
    return f"{message} (see {' and '.join(dict.fromkeys(keys))} in {path})" if keys else message


def resolve_model(name: str) -> str:
    """If MODEL is a config, returns the model that it trains: that in its workdir, or else its `hub.repo`."""
    path = Path(name).expanduser()
    if not name:
        raise UserError("MODEL is empty: give a folder, a Hub id or a config")
    if path.is_dir() or not (name in presets() or (path.is_file() and path.suffix.lower() in CONFIG_SUFFIXES)):
        return name
    if path.name == "config.json" and any(path.parent.glob("*.safetensors")):  # A model's own, and no trainer's.
        return str(path.parent)
    config = Source(name).load({}).config
    run = Path(config.workdir or "").expanduser()
    if saved_steps(run / "checkpoints") or is_export(run / "export") or any(run.glob("*.safetensors")):
        return str(run)
    if not config.hub.repo:
        raise UserError(f"{name} is a config whose workdir {run} holds no model yet: train it, or name another MODEL")
    return config.hub.repo

"""Finds a config, native or another trainer's, and applies overrides to it.

A run saves its config with absolute paths, so that it means the same from any directory.

Writes a config as a native file that loads back to the same settings.

From a Python, JSON or YAML file to nested dictionaries, whatever its encoding and line ends.
"""

import copy
import dataclasses
import itertools
import json
import logging
import os
import re
import runpy
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml
from ml_collections import ConfigDict

from oxjax import files
from oxjax.compat import configs
from oxjax.compat.translation import Translation
from oxjax.config.fields import build, convert, flatten
from oxjax.config.schema import FIELDS, LENGTHS, Config
from oxjax.config.validate import why_unused
from oxjax.errors import UserError, suggest
from oxjax.files import RANDOM, is_hub_id, is_hub_model, is_tokenizer_name

MAX_BYTES = 1 << 20  # Far above any config, so that a data file given by mistake is refused unread.
NOT_A_CONFIG = "is not a config: give a .py, .yaml or .json file, or a preset's name"


class _Loader(yaml.SafeLoader):
    """Leaves numbers and dates as text for the schema to read. To YAML 1.1, 1e-3 is text and 010 is eight."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":bool", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_document(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".py":
        return _run(path)
    if path.stat().st_size > MAX_BYTES or "\0" in (text := _decode(path.read_bytes())):
        raise UserError(f"{path} {NOT_A_CONFIG}")
    if text.lstrip().startswith("{"):
        return files.parse_json(path, text)
    try:
        return _parse_yaml(path, text)
    except UserError:
        if path.suffix.lower() != ".json":
            raise
    return files.parse_json(path, text)  # Its complaint is the one that fits the file's name.


def _decode(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    # Text copied from a web page may bring its code fence, and no-break spaces in indents and after keys.
    text = re.sub(r"(?m)^```\w*(?=\s*$)", "", text.rstrip("\x1a"))
    return re.sub(r'(?m)^[ \xa0]*(-[ \xa0]+)?("?\w+"?:[ \xa0]+)?', lambda start: start[0].replace("\xa0", " "), text)


def _parse_yaml(path: Path, text: str) -> dict[str, Any]:
    try:
        if repeated := list(_repeated_keys(yaml.compose(text, _Loader))):
            raise UserError(f"{path}: {', '.join(repeated)} is given more than once: keep one")
        document = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a token.
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        problem = "YAML takes spaces, not tabs" if r"'\t'" in str(error.problem) else error.problem
        raise UserError(f"{path}{line} is not valid YAML: {problem}") from None
    except (yaml.YAMLError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise UserError(f"{path} {NOT_A_CONFIG}")
    return document


def _repeated_keys(node: yaml.Node | None, prefix: str = "") -> Iterator[str]:
    if isinstance(node, yaml.SequenceNode):
        for i, item in enumerate(node.value):
            yield from _repeated_keys(item, f"{prefix.rstrip('.')}[{i}].")
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            name, line = f"{prefix}{key.value}", key.start_mark.line + 1
            if name in lines:
                yield f"{name} (lines {lines[name]} and {line})"
            lines[name] = line
            yield from _repeated_keys(value, f"{name}.")


def _run(path: Path) -> dict[str, Any]:
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        values = get_config() if get_config else None
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{where}: {type(error).__name__}: {' '.join(str(error).split())}") from None
    if not isinstance(values, ConfigDict | dict):
        raise UserError(f"{path} must define get_config(), which returns a ConfigDict")
    return values.to_dict() if isinstance(values, ConfigDict) else values


LINE_LENGTH = 120
HEAD = """from ml_collections import ConfigDict

from oxjax import default_config


def get_config() -> ConfigDict:
    config = default_config()
"""


def write_config(config: Config, path: Path, overwrite: bool) -> None:
    """A `.py` file has only the fields that are off their defaults. A `.json` file has all."""
    if path.suffix.lower() not in (".py", ".json"):
        raise UserError(f"--output {path} must end in .py or .json")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists: choose another name, or give --force to replace it")
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".json":
        save_config(config, path)
    else:
        files.write_bytes(path, _as_python(config).encode())


def _as_python(config: Config) -> str:
    changed = [(*f"config.{name}".rsplit(".", 1), new) for name, (_, new) in differences(Config(), config).items()]
    lines = []
    for section, group in itertools.groupby(changed, key=lambda change: change[0]):
        fields = {name: _literal(value) for _, name, value in group}
        line = f"    {section}.update({', '.join(f'{name}={value}' for name, value in fields.items())})"
        apart = [f"    {section}.{name} = {value}" for name, value in fields.items()]
        lines += [line] if len(fields) > 1 and len(line) <= LINE_LENGTH else apart
    return HEAD + "\n".join([*lines, "    return config\n"])


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' if len(value) == 1 else ''})"
    plain = isinstance(value, str) and '"' not in value and "'" not in value
    return f'"{repr(value)[1:-1]}"' if plain else repr(value)


def with_absolute_paths(config: Config) -> Config:
    """Names that are no paths stay: Hub ids, presets, built-in tokenizers, and a template's own text."""

    def located(paths: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(path if paths == (RANDOM,) or is_hub_id(path) else _absolute(path) for path in paths)

    data, model = config.data, config.init.path
    name, template = config.tokenizer.path, config.tokenizer.chat_template
    if model and not is_hub_model(model) and (model not in presets() or Path(model).is_dir()):
        model = _absolute(model)
    if name and not is_tokenizer_name(name) and not is_hub_id(name):
        name = _absolute(name)
    if template and "{" not in template:
        template = _absolute(template)
    prepared = data.prepared and _absolute(data.prepared)
    store = config.diloco.local_dir and _absolute(config.diloco.local_dir)
    return replace(
        config,
        diloco=replace(config.diloco, local_dir=store),
        init=replace(config.init, path=model),
        workdir=config.workdir and _absolute(config.workdir),
        data=replace(data, paths=located(data.paths), val_paths=located(data.val_paths), prepared=prepared),
        tokenizer=replace(config.tokenizer, path=name, chat_template=template),
    )


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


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
        self.format = None if path.suffix.lower() == ".py" else configs.recognise(self.document)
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
            return configs.translate(self.format, self.document, overrides)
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

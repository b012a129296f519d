"""Reads a config from a preset, a Python file or JSON, and applies overrides to it."""

import dataclasses
import logging
import os
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from oxjax import files
from oxjax.config.model import FEED_FORWARDS, MIXERS
from oxjax.config.schema import LENGTHS, Config
from oxjax.config.values import build, flatten
from oxjax.errors import UserError, suggest

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


def default_config() -> ConfigDict:
    """Every field at its default, for a config file to change. Names and values are checked when it is loaded."""
    return ConfigDict(dataclasses.asdict(Config()), type_safe=False)


def presets() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "presets"  # Where the wheel puts the checkout's configs/.
    return {
        path.stem: path for path in sorted((folder if folder.is_dir() else package.parent / "configs").glob("*.py"))
    }


def load_config(source: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Config:
    """`source` is a preset's name or a `.py` or `.json` file. `overrides` look like `{"train.max_steps": 100}`."""
    path = presets().get(str(source), Path(source).expanduser())
    if not path.is_file():
        raise UserError(f"{source} is neither a config file nor a preset: {suggest(path.stem, presets())}")
    if path.suffix not in (".py", ".json"):
        raise UserError(f"{source} is not a config: give a .py or .json file, or a preset ({', '.join(presets())})")
    values = _run(path) if path.suffix == ".py" else files.read_json(path, FORMAT_VERSION)
    overrides = dict(overrides or {})
    # A length given here replaces the file's, which might otherwise end the run first.
    if any(f"train.{name}" in overrides for name in LENGTHS):
        overrides = {f"train.{name}": None for name in LENGTHS} | overrides
    for name, value in overrides.items():
        _assign(values, name, value)
    config = build(Config, values)
    for name in overrides:
        if reason := _why_unused(config, name):
            log.warning("%s has no effect, since %s", name, reason)
    return dataclasses.replace(config, workdir=config.workdir or str(Path("runs", path.stem)))


def save_config(config: Config, path: Path) -> None:
    files.write_json(path, FORMAT_VERSION, dataclasses.asdict(config))


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    before, after = (dict(flatten(dataclasses.asdict(config))) for config in (old, new))
    return {name: (before[name], value) for name, value in after.items() if before[name] != value}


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


def _assign(values: dict[str, Any], name: str, value: Any) -> None:
    known = dict(flatten(dataclasses.asdict(Config())))
    if name not in known:
        if inside := [field for field in known if field.startswith(f"{name}.")]:
            raise UserError(f"{name} is a section: set its fields one by one, such as {inside[0]}")
        elsewhere = [field for field in known if field.rpartition(".")[2] == name.rpartition(".")[2]]
        hint = f"did you mean {' or '.join(elsewhere)}?" if elsewhere else suggest(name, known)
        raise UserError(
            f"unknown field {name}: {hint if hint.endswith('?') else '`oxjax info CONFIG --json` lists all'}"
        )
    *sections, field = name.split(".")
    for section in sections:
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            raise UserError(f"{section}={values!r} is a section: set its fields one by one")
    values[field] = value


def _why_unused(config: Config, name: str) -> str | None:
    for kind in {*MIXERS, *FEED_FORWARDS} - config.model.kinds:
        if name.startswith(f"model.{kind}.") or (kind, name) == ("moe", "loss.balance"):
            return f"no layer is {kind} (see model.pattern)"
    if name.startswith("optim.muon_") and config.optim.name != "muon":
        return f"optim.name is {config.optim.name}"
    decay = ("schedule.stable_until", "schedule.decay_shape", "schedule.min_lr_ratio")
    if name in decay and config.schedule.name == "constant":
        return "schedule.name is constant"
    if name == "tokenizer.vocab_size" and config.tokenizer.path:
        return "tokenizer.path is set"
    return None

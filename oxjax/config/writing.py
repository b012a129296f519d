"""Writes a config as a native file that loads back to the same settings."""

import itertools
from pathlib import Path
from typing import Any

from oxjax import files
from oxjax.config.loading import differences, save_config
from oxjax.config.schema import Config
from oxjax.errors import UserError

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

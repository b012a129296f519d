"""From a Python, JSON or YAML file to nested dictionaries, whatever its encoding and line ends."""

import json
import re
import runpy
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from ml_collections import ConfigDict

from oxjax import files
from oxjax.errors import UserError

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

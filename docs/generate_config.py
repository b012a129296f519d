"""Rewrites the reference at the end of config.md from the schema and its comments: python docs/generate_config.py"""

import dataclasses
import inspect
import json
import re
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from oxjax.config.schema import Config

PAGE = Path(__file__).with_name("config.md")
MARK = "<!-- What follows is written by generate_config.py from the schema. -->\n"
WORDS = {int: "integer", float: "number", bool: "true or false", str: "text"}


def describe(kind: Any) -> str:
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return f"{describe(args[0])}; or None"
    if origin is Annotated:
        return describe(args[0]) + ("" if args[0] is str else ", " + " and ".join(rule.text for rule in args[1:]))
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in args)
    if origin is tuple:
        return f"{'list' if args[-1] is Ellipsis else 'pair'} of {describe(args[0])}"
    return WORDS[kind]


def section(cls: Any, name: str = "") -> Iterator[str]:
    source = inspect.getsource(cls)
    comments = dict(re.findall(r"(?m)^    (\w+): .*?  # (.*)$", source))
    comments |= {name: text for text, name in re.findall(r"(?m)^    # (.*)\n    (\w+): ", source)}
    yield f"\n### `{name}`\n" if name else "\n### Top level\n"
    if '"""' in source.splitlines()[2]:  # Otherwise the docstring is the one that dataclasses make up.
        yield f"{inspect.getdoc(cls)}\n"
    yield "| Field | Type | Default | Meaning |\n|---|---|---|---|"
    sections = [field for field in dataclasses.fields(cls) if dataclasses.is_dataclass(field.type)]
    for field in dataclasses.fields(cls):
        if field not in sections:
            default = "None" if field.default is None else json.dumps(field.default)
            meaning = re.sub(r"(?<!\w)(\S*<[^>]*>)", r"`\1`", comments.get(field.name, ""))  # Or it reads as HTML.
            yield f"| `{field.name}` | {describe(field.type)} | `{default}` | {meaning} |"
    for field in sections:
        yield from section(field.type, f"{name}.{field.name}".lstrip("."))


def render() -> str:
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n".join(section(Config)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")

"""Users script against the flags, the fields and their choices, so none that surface.json lists may ever go."""

import argparse
import contextlib
import json
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

from oxjax.config.fields import fields_of
from oxjax.config.schema import Config
from oxjax.main import main, make_parser

LIST = Path(__file__).with_name("surface.json")


def choices(kind):
    parts = get_args(kind)
    return parts if get_origin(kind) is Literal else [word for part in parts for word in choices(part)]


def surface():
    (commands,) = (
        action.choices for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction)
    )
    flags = {f"{name} {flag}" for name, parser in commands.items() for flag in parser._option_string_actions}
    words = {f"choices {field}={word}" for field, (kind, _) in fields_of(Config).items() for word in choices(kind)}
    return flags | {f"config {field}" for field in fields_of(Config)} | words


def test_nothing_public_disappears():
    listed = {
        f"{group} {name}" for group, names in json.loads(LIST.read_text()).items() for name in " ".join(names).split()
    }
    assert not listed - surface(), "these are public, and must stay"


def test_help_leaves_out_the_flags_that_would_have_no_effect(capsys):
    shown = {}
    for command in ("train", "bench", "preprocess"):
        with contextlib.suppress(SystemExit):
            main([command, "--help"])
        shown[command] = {"--data", "--batch-size", "--max-steps"} & set(
            re.findall(r"--[\w-]+", capsys.readouterr().out)
        )
    assert shown == {
        "train": {"--data", "--batch-size", "--max-steps"},
        "bench": {"--batch-size"},
        "preprocess": {"--data"},
    }

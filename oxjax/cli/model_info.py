"""`info` on a model, of which no weights are read."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from oxjax.config.loading import presets
from oxjax.errors import UserError


def is_model(name: str) -> bool:
    """Rather than a config."""
    return name not in presets() and Path(name).expanduser().is_dir()


def model_info(name: str, args: argparse.Namespace, overrides: dict[str, Any]) -> None:
    if overrides:
        raise UserError(f"{name} is a model, whose settings cannot change: give a config, or no overrides")
    if args.output:
        raise UserError(f"{name} is a model, and --output writes a config: give the config.json of a run")
    if args.gpu is not None:
        raise UserError(f"{name} is a model, and --gpu plans a training run: give the config.json of a run")
    from oxjax.exports.loading import read_architecture
    from oxjax.training import summary

    model, seq_len = read_architecture(Path(name).expanduser())
    facts = summary.model_facts(model, seq_len) | {"config": {"model": dataclasses.asdict(model.cfg)}}
    print(json.dumps(facts) if args.json else summary.table(summary.in_words(facts)))

"""`info` on a model, of which no weights are read."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from oxjax.config.loading import presets
from oxjax.console import printable
from oxjax.errors import UserError
from oxjax.names import is_hub_model

LAYER_TYPES = {  # blazr's names, by block or else by mixer. It has no Mamba-1 or GDN-2.
    "gqa": "StandardTransformer",
    "mla+moe": "MlaWithMoe",
    "mla": "MlaWithMlp",
    "mamba1": "Mamba1",
    "mamba2": "Mamba2",
    "mamba3": "Mamba3",
    "gdn2": "Gdn2",
}


def is_model(name: str) -> bool:
    """Rather than a config."""
    path = Path(name).expanduser()
    return name not in presets() and (path.is_dir() or path.suffix == ".safetensors" or is_hub_model(name))


def model_info(name: str, args: argparse.Namespace, overrides: dict[str, Any]) -> None:
    if overrides:
        raise UserError(f"{name} is a model, whose settings cannot change: give a config, or no overrides")
    if args.output:
        raise UserError(f"{name} is a model, and --output writes a config: give the config.json of a run")
    if args.gpu is not None:
        raise UserError(f"{name} is a model, and --gpu plans a training run: give the config.json of a run")
    from oxjax.exports.loading import describe_model
    from oxjax.model import Model
    from oxjax.training import summary

    record = describe_model(name)
    cfg = record.model
    facts = summary.model_facts(Model(cfg), record.seq_len)
    if record.parameters:
        more = record.parameters - facts["parameters"]  # In the file than in oxjax's layers.
        sizes = {"parameters": more, "active_parameters": more, "weight_bytes": 4 * more}
        facts |= {key: facts[key] + size for key, size in sizes.items()}
    facts |= {key: getattr(record, key) for key in ("context", "vocabulary", "refusal")} | {
        "num_layers": cfg.num_layers,
        "layer_types": [LAYER_TYPES.get(layer) or LAYER_TYPES[layer.partition("+")[0]] for layer in facts["layers"]],
        "assumptions": record.assumptions,
        "config": {"model": dataclasses.asdict(cfg)},
    }
    notes = {
        "Context": facts["context"] and f"{facts['context']:,} tokens",
        "Assuming": "\n".join(facts["assumptions"]),
        "Refused": facts["refusal"],
    }
    lines = summary.in_words(facts) | {label: text for label, text in notes.items() if text}
    print(json.dumps(facts) if args.json else printable(summary.table(lines)))

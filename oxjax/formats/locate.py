"""Finds the model that a config names. It does not import JAX, so that a mistake is reported at once."""

from pathlib import Path

from oxjax.config_loader import Source
from oxjax.errors import UserError
from oxjax.files import CONFIG_SUFFIXES, is_export, presets, saved_steps


def resolve_model(name: str) -> str:
    """A config stands for the model that it trains: that in its workdir, or else that in its `hub.repo`."""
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

"""Writes a model to a folder, in the format that is asked for and all at once."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from oxjax import files
from oxjax.config.schema import DTYPES
from oxjax.errors import UserError
from oxjax.formats import hf, model_card
from oxjax.formats.model_card import History, history_of
from oxjax.model.trained import TrainedModel, require_model


class Exporter(Protocol):
    """One format. It is built from the model's history and the path of the export that it will replace."""

    def write(self, model: TrainedModel, folder: Path) -> None:
        """Writes the format's files into a draft folder."""

    def replaces(self, name: str) -> bool:
        """Returns whether this file of the earlier export is the exporter's own. All others are the user's."""


EXPORTERS: dict[str, Callable[[History, Path], Exporter]] = {"hf": hf.HFExporter}


def export(
    model: TrainedModel,
    folder: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    format: str = "hf",
    force: bool = False,
) -> Path:
    """Writes a new folder, or updates an earlier export of this model or run and keeps the files added to it.

    Another model's export is replaced only with `force`.
    The settings, `dtype` included, default to those of the run or the export that the model came from.
    The format "hf" is the layout of transformers.
    """
    require_model(model)
    if dtype not in (None, *DTYPES):
        raise UserError(f"dtype={dtype!r} must be one of {', '.join(DTYPES)}")
    history = history_of(model).with_settings({"dtype": dtype} if dtype else {})
    write_export(model, Path(folder), history, format, force)
    return Path(folder).expanduser()


def require_format(format: str) -> None:
    if not isinstance(format, str) or format not in EXPORTERS:
        raise UserError(f"format={format!r} is not an export format: choose from {', '.join(EXPORTERS)}")


def write_export(model: TrainedModel, folder: Path, history: History, format: str = "hf", force: bool = False) -> None:
    """Fills a draft beside `folder` and then renames it, so a failure leaves the earlier export whole."""
    require_format(format)
    folder = folder.expanduser()
    if folder.exists() and not files.is_export(folder) and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an export: choose a new or empty folder")
    target, earlier = folder.resolve(), folder
    # A link in the run folder may lead to any model, so only what is really in that folder counts as the run's.
    own = [model.run.resolve() / name for name in ("export", ".upload")] if model.run else []
    is_own = target in own or (model.source is not None and target == model.source.resolve())
    if files.is_export(folder) and not is_own and not model_card.is_export_of(folder, model, history):
        if not force:
            raise UserError(f"{folder} holds another model: choose another folder, or give --force to replace it")
        earlier = folder / ".nothing"  # That model's card, chat template and sampling settings go with it.
    exporter = EXPORTERS[format](history, earlier)

    def replaced(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent) == target and exporter.replaces(name)]

    with files.new_folder(target) as draft:
        if target.exists():
            shutil.copytree(target, draft, symlinks=True, ignore=replaced, dirs_exist_ok=True)
        exporter.write(model, draft)

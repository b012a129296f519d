"""Writes a model to a folder, in the format that is asked for and all at once, and uploads such an export."""

import logging
import os
import re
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
from oxjax.storage.store import Store, View, files_in

EMPTY_CARD = re.compile(rb"\s*(---((?!\n---).)*\n---)?\s*", re.DOTALL)  # The Hub gives one to a new repository.
ANOTHER_REPOSITORY = "give another --repo, or replace it with `oxjax push --force`"
log = logging.getLogger(__name__)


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
    own = [model.source, model.run / "export", model.run / ".upload"] if model.run else [model.source]
    is_own = target in [path.resolve() for path in own if path]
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


def published_files(folder: Path) -> dict[str, Path]:
    """Leaves out hidden files, such as .env and .git, and Python's caches."""
    return {
        name: path
        for name, path in files_in(folder).items()
        if not any(part.startswith((".", "__pycache__")) for part in name.split("/"))
    }


def holds_another_model(view: View, model_id: str | None) -> bool:
    """An export of the first release has no id, and may be an earlier upload of this very run."""
    if not any(hf.WEIGHT_FILE.fullmatch(name) or name.startswith("pytorch_model") for name in view.files):
        return False
    config = files.parse_json(Path(view.store.name, hf.CONFIG), view.read(hf.CONFIG)) if hf.CONFIG in view.files else {}
    if "oxjax" not in config or "transformers_version" in config:
        return True
    return model_card.model_id(config) not in (None, "", model_id)


def upload_export(store: Store, folder: Path, message: str, force: bool = False) -> None:
    """Makes one commit. It deletes an earlier export's weights and tokenizer files, which a loader might prefer."""
    new, view, card = published_files(folder), store.view(), model_card.FILE
    another = holds_another_model(view, model_card.model_id(files.json_in(folder)))
    if another and not force:
        raise UserError(f"{store.name} holds another model: {ANOTHER_REPOSITORY}")
    if not another and card in new and card in view.files and not model_card.is_edited(new[card].read_bytes()):
        published = view.read(card)
        if model_card.is_edited(published) and not EMPTY_CARD.fullmatch(published):
            log.warning("The %s in %s has been edited, and is kept: delete it to get a new card", card, store.name)
            del new[card]
    displaced = hf.TOKENIZER_FILES if new.keys() & hf.TOKENIZER_FILES else ()
    stale = [name for name in view.files.keys() - new.keys() if hf.WEIGHT_FILE.fullmatch(name) or name in displaced]
    store.commit(new, sorted(stale), message=message)

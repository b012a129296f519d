"""Puts an export in a Hub repository, beside whatever else that holds."""

import logging
import re
from pathlib import Path

from oxjax.formats import export, model_card
from oxjax.formats.export import WEIGHT_FILE
from oxjax.storage.store import Store, files_in

STUB = re.compile(rb"\s*(---((?!\n---).)*\n---)?\s*", re.DOTALL)  # The card that the Hub gives a new repository.
log = logging.getLogger(__name__)


def published_files(folder: Path) -> dict[str, Path]:
    """Hidden files, such as .env and .git, and Python's caches stay on this machine."""
    return {
        name: path
        for name, path in files_in(folder).items()
        if not any(part.startswith((".", "__pycache__")) for part in name.split("/"))
    }


def upload_export(store: Store, folder: Path, message: str) -> None:
    """One commit. Weights and tokenizer files of an earlier model go, since a loader might prefer them to the new."""
    new, view = published_files(folder), store.view()
    if model_card.FILE in new.keys() & view.files.keys() and not model_card.is_edited(
        new[model_card.FILE].read_bytes()
    ):
        theirs = view.read(model_card.FILE)
        if model_card.is_edited(theirs) and not STUB.fullmatch(theirs):
            log.warning(
                "The %s in %s has been edited, and is kept: delete it to get a new card", model_card.FILE, store.name
            )
            del new[model_card.FILE]
    displaced = export.TOKENIZER_FILES if new.keys() & export.TOKENIZER_FILES else ()
    stale = [name for name in view.files.keys() - new.keys() if WEIGHT_FILE.fullmatch(name) or name in displaced]
    store.commit(new, sorted(stale), message=message)

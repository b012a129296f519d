"""What one data path holds: a file, a folder, a pattern or a Hub id."""

import glob
import logging
import mimetypes
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from oxjax.config.schema import DataConfig
from oxjax.data.inputs import Input, StrayError
from oxjax.data.readers.hub_datasets import has_card, is_saved
from oxjax.data.readers.record import NoColumnError
from oxjax.data.shards import VALIDATION, Shards, is_prepared
from oxjax.data.tokens import TokenFile
from oxjax.errors import UserError
from oxjax.files import is_export, is_run
from oxjax.names import is_hub_id
from oxjax.tokenizer import SETTINGS_FILE

Item = Input | TokenFile | Shards
PAPERWORK = re.compile(r"(readme|licen[cs]e|copying|notice|citation)\b", re.IGNORECASE)
log = logging.getLogger(__name__)


def find(name: str, split: str | None, column: str | None) -> list[Item]:
    path, items = Path(name).expanduser(), []
    if path.is_dir() and (is_saved(path) or has_card(path)):
        return [_dataset(path, split, column)]
    if path.is_dir():
        items = _gather(f"the folder {path}", list(walk(path)), column)
        if split and any(isinstance(item, Input) and item.kind != "text" for item in items):
            return [_dataset(path, split, column)]
    elif path.is_file():
        items = [_open(path, column)]
    elif path.exists():
        raise UserError(f"the data path {path} is a pipe or a device: save its contents to a file")
    elif is_hub_id(name):
        return [Input(name, "dataset", column, split or "train")]
    elif matches := sorted(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207
        folders = {match for match in matches if match.is_dir()}  # `**` also matches what `walk` leaves out of them.
        outer = (match for match in matches if folders.isdisjoint(match.parents))
        inside = (file for match in outer for file in (walk(match) if match in folders else [match]))
        items = _gather(f"the pattern {name}", list(inside), column)
    else:
        raise UserError(f"the data path {path} " + ("matches nothing" if glob.has_magic(name) else "does not exist"))
    if split not in (None, "train"):
        raise UserError(f"{name} is no Hugging Face data set, so it has no split {split!r}: see data.max_documents")
    if split and len(items) > 1:
        log.warning("data.split has no effect on %s, which is no Hugging Face data set: all of it is read", name)
    return items


def _dataset(folder: Path, split: str | None, column: str | None) -> Input:
    members = [path for path in walk(folder, whole=False) if path.is_file() and not path.name.startswith(".")]
    return Input(folder, "dataset", column, split or "train", tuple(members))


def _open(path: Path, column: str | None) -> Item:
    if path.is_dir():
        return Shards.open(path) if is_prepared(path) else _dataset(path, None, column)
    return TokenFile.open(path) if path.suffix.lower() == ".bin" else Input.of_file(path, column)


def walk(root: Path, leave_out: frozenset[str] = frozenset({"lost+found"}), whole: bool = True) -> Iterator[Path]:
    """Files in name order, outside hidden folders, runs, exports and tokenizers. Links are followed, each once.

    With `whole`, a folder of shards or a saved data set stands for its files.
    """

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for folder, folders, names in os.walk(root, onerror=fail, followlinks=True):
        real, below = Path(folder).resolve(), sorted(folders)
        folders.clear()
        if real in seen or is_run(real) or is_export(real):
            continue
        seen.add(real)
        if is_prepared(real) or (whole and is_saved(real)):
            yield Path(folder)
        elif SETTINGS_FILE not in names or Path(folder) == root:
            folders += [name for name in below if not name.startswith(".") and name not in leave_out]
            yield from (Path(folder, name) for name in sorted(names))


def _gather(what: str, paths: Sequence[Path], column: str | None) -> list[Item]:
    """All that is data among `paths`, with a note about the rest."""
    prepared = {path for path in paths if is_prepared(path)}
    found: dict[Path, Item] = {}
    for path in paths:
        picture = (mimetypes.guess_type(path.name)[0] or "").startswith("image/")
        if path not in prepared and not path.name.startswith(".") and not picture and (path.is_file() or path.is_dir()):
            try:
                found[path] = _open(path, column)
            except StrayError:
                continue
    texts = {path for path, item in found.items() if isinstance(item, Input) and item.kind == "text"}
    if len(found) < 2 * len(texts - (paperwork := {path for path in texts if PAPERWORK.match(path.name)})):
        found = {path: item for path, item in found.items() if _has_column(item)}  # Such as a package.json.
    elif len(found) > len(texts):
        found = {path: item for path, item in found.items() if path not in paperwork}
    if not found:  # Shards beside other data were most likely made from it.
        found = {path: _open(path, None) for path in paths if path in prepared}
        found = {path: item for path, item in found.items() if path.name != VALIDATION or len(found) == 1}
    if not found:
        raise UserError(f"{what} holds no text, records or tokens, or only empty files")
    if skipped := [path for path in paths if path not in found]:
        log.warning("Skipped as hidden, empty or not part of the data: %s", listed(skipped))
    return list(found.values())


def _has_column(item: Item) -> bool:
    try:
        if isinstance(item, Input) and item.kind != "text":
            any(record.value is not None for record in item.records(DataConfig()))
    except NoColumnError:
        return False
    return True


def listed(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

"""Finds what lies behind `data.paths` and `data.val_paths`, or the default corpus."""

import glob
import hashlib
import logging
import mimetypes
import os
import re
import sysconfig
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from oxjax.config.schema import DataConfig
from oxjax.data.inputs import Input, StrayError
from oxjax.data.readers.hub_datasets import has_card, is_saved
from oxjax.data.readers.record import NoColumnError
from oxjax.data.shards import VALIDATION, Shards, is_prepared
from oxjax.data.tokens import TokenFile
from oxjax.errors import UserError
from oxjax.files import is_export, is_run
from oxjax.names import RANDOM, is_hub_id
from oxjax.tokenizer import SETTINGS_FILE

Item = Input | TokenFile | Shards
DEFAULT_BYTES = 10_000_000
NOT_THE_LIBRARY = frozenset({"site-packages", "dist-packages", "test", "tests", "idle_test"})
PAPERWORK = re.compile(r"(readme|licen[cs]e|copying|notice|citation)\b", re.IGNORECASE)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """Items whose tokens are joined into one stream. One with no items stands for random tokens."""

    name: str
    items: tuple[Item, ...]
    weight: float = 1

    @property
    def inputs(self) -> list[Input]:
        return [item for item in self.items if isinstance(item, Input)]


def training_sources(cfg: DataConfig) -> list[Source]:
    if cfg.paths in ((), (RANDOM,)):
        return [Source("random tokens", ()) if cfg.paths else Source("Python's standard library", _standard_library())]
    found = _find_each(cfg.paths, cfg.split, cfg.column)
    if cfg.weights:
        return [Source(name, tuple(items), w) for name, items, w in zip(cfg.paths, found, cfg.weights, strict=True)]
    return [Source(_some(cfg.paths), tuple(item for items in found for item in items))]


def validation_source(cfg: DataConfig, training: Sequence[Source]) -> Source | None:
    items = tuple(item for source in training for item in source.items)
    if cfg.holds_out:
        given = Counter((*place, getattr(item, "column", None)) for item in items for place in _places(item))
        if twice := [place[0] for place, count in given.items() if count > 1]:
            raise UserError(
                f"{twice[0]} is in the data twice, so its held-out end could be trained on: give it once, "
                "and repeat it with data.weights"
            )
        for item in items:
            if isinstance(item, Shards) and item.manifest["recipe"].get("validation_sha256"):
                log.warning("%s was made with validation data, which is read only if given as --val-data", item.path)
        return None
    trained_on = {place for item in items for place in _places(item)}
    paths = cfg.val_paths or cfg.paths
    column = cfg.column if len(set(cfg.column)) == 1 or not cfg.val_paths else ()
    items = tuple(item for some in _find_each(paths, [cfg.val_split] if cfg.val_split else [], column) for item in some)
    if not items or (cfg.val_split and not any(getattr(item, "split", None) for item in items)):
        raise UserError(f"data.val_split={cfg.val_split!r} needs a Hugging Face data set: give files as --val-data")
    if both := [place[0] for item in items for place in _places(item) if place in trained_on]:
        raise UserError(f"{both[0]} is in both the training and the validation data: leave it out of one")
    return Source(_some(paths) + (f" ({cfg.val_split})" if cfg.val_split else ""), items)


def _places(item: Item) -> list[tuple[Path | str, str | None]]:
    if isinstance(item, Shards):
        return [(file.path.resolve(), None) for file in item.token_files()]
    where, split = (item.location, item.split) if isinstance(item, Input) else (item.path, None)
    return [(where.resolve() if isinstance(where, Path) else where, split)]


def _find_each(paths: Sequence[str], splits: Sequence[str], columns: Sequence[str]) -> list[list[Item]]:
    def choice(values: Sequence[str], i: int) -> str | None:
        return values[i % len(values)] if values else None

    return [_find(name, choice(splits, i), choice(columns, i)) for i, name in enumerate(paths)]


def _find(name: str, split: str | None, column: str | None) -> list[Item]:
    path, items = Path(name).expanduser(), []
    if path.is_dir() and (is_saved(path) or has_card(path)):
        return [_dataset(path, split, column)]
    if path.is_dir():
        items = _gather(f"the folder {path}", list(_walk(path)), column)
        if split and any(isinstance(item, Input) and item.kind != "text" for item in items):
            return [_dataset(path, split, column)]
    elif path.is_file():
        items = [_open(path, column)]
    elif path.exists():
        raise UserError(f"the data path {path} is a pipe or a device: save its contents to a file")
    elif is_hub_id(name):
        return [Input(name, "dataset", column, split or "train")]
    elif matches := sorted(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207
        folders = {match for match in matches if match.is_dir()}  # `**` also matches what `_walk` leaves out of them.
        outer = (match for match in matches if folders.isdisjoint(match.parents))
        inside = (file for match in outer for file in (_walk(match) if match in folders else [match]))
        items = _gather(f"the pattern {name}", list(inside), column)
    else:
        raise UserError(f"the data path {path} " + ("matches nothing" if glob.has_magic(name) else "does not exist"))
    if split not in (None, "train"):
        raise UserError(f"{name} is no Hugging Face data set, so it has no split {split!r}: see data.max_documents")
    if split and len(items) > 1:
        log.warning("data.split has no effect on %s, which is no Hugging Face data set: all of it is read", name)
    return items


def _dataset(folder: Path, split: str | None, column: str | None) -> Input:
    members = [path for path in _walk(folder, whole=False) if path.is_file() and not path.name.startswith(".")]
    return Input(folder, "dataset", column, split or "train", tuple(members))


def _standard_library() -> tuple[Input, ...]:
    """10 MB of this Python's own source, in a fixed but mixed order, so that the held-out end is like the rest."""
    root, inputs, total = Path(sysconfig.get_path("stdlib")), [], 0
    paths = [p for p in _walk(root, NOT_THE_LIBRARY) if p.suffix == ".py" and not p.name.startswith("_sysconfigdata")]
    for path in sorted(paths, key=lambda p: hashlib.sha256(p.relative_to(root).as_posix().encode()).digest()):
        if total < DEFAULT_BYTES and (size := path.stat().st_size):
            inputs.append(Input(path, "text", members=(path,)))
            total += size
    if not inputs:
        raise UserError(f"the default corpus is Python's own source, and {root} has none: give --data")
    return tuple(inputs)


def _open(path: Path, column: str | None) -> Item:
    if path.is_dir():
        return Shards.open(path) if is_prepared(path) else _dataset(path, None, column)
    return TokenFile.open(path) if path.suffix.lower() == ".bin" else Input.of_file(path, column)


def _walk(root: Path, leave_out: frozenset[str] = frozenset({"lost+found"}), whole: bool = True) -> Iterator[Path]:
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
        log.warning("Skipped as hidden, empty or not part of the data: %s", _some(skipped))
    return list(found.values())


def _has_column(item: Item) -> bool:
    try:
        if isinstance(item, Input) and item.kind != "text":
            any(record.value is not None for record in item.records(DataConfig()))
    except NoColumnError:
        return False
    return True


def _some(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

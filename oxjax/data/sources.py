"""The sources of a config: those to train on, or else the default corpus, and that to validate on.

What one data path holds: a file, a folder, a pattern or a Hub id.

The things that have to be preprocessed: files of text or records, and Hugging Face data sets.
"""

import glob
import hashlib
import json
import logging
import mimetypes
import os
import re
import sysconfig
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from oxjax import files
from oxjax.config.schema import DataConfig
from oxjax.data import readers
from oxjax.data.readers import NoColumnError, Record, has_card, is_saved
from oxjax.data.shards import VALIDATION, Shards, TokenFile, is_prepared
from oxjax.errors import UserError
from oxjax.files import RANDOM, is_export, is_hub_id, is_run
from oxjax.tokenizer import SETTINGS_FILE

FORMAT_VERSION = 1  # Of the remembered hashes.
KINDS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "tsv"}
KINDS |= dict.fromkeys((".parquet", ".arrow", ".feather"), "table")
SETTLED_SECONDS = 2  # A file that changed so lately could change again and keep its time stamp.


class StrayError(UserError):
    """A binary or blank file, which a folder may hold but a user would not name."""


@dataclass(frozen=True)
class Input:
    location: Path | str  # Text is a Hub id.
    kind: str  # "text", "dataset", or one of KINDS.
    column: str | None = None
    split: str | None = None
    members: tuple[Path, ...] = ()  # The files that it is made of.

    @classmethod
    def of_file(cls, path: Path, column: str | None = None) -> Self:
        """By the file's name and first bytes."""
        with readers.open_bytes(path) as file:
            head = file.read(4096)
        name = Path(path.name.lower())
        suffix = Path(name.stem).suffix if name.suffix in readers.COMPRESSED_SUFFIXES else name.suffix
        kind, encoding = KINDS.get(suffix, "text"), readers.encoding_of(head)
        if suffix == ".bin":
            raise UserError(f"{path} is compressed, and token files are read in place: decompress it")
        if len(head) < 4096 and encoding and not head.decode(encoding, "replace").strip("\ufeff \t\r\n"):
            raise StrayError(f"{path} is empty")
        if head.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
        if not encoding and head.startswith((readers.PARQUET, readers.ARROW_FILE)):
            kind = "table"
        if not encoding and kind != "table":
            error = StrayError if kind == "text" else UserError
            raise error(f"{path} is not text, records, or tokens named .bin (uint32) or .u16.bin (uint16)")
        return cls(path, kind, column, members=(path,))

    def records(self, cfg: DataConfig) -> Iterator[Record]:
        if self.kind == "dataset":
            return readers.read_dataset(self.location, self.split or "train", self.column, cfg.streaming)
        path = Path(self.location)
        if self.kind == "text":
            return readers.read_text(path, cfg.separator)
        if self.kind in ("csv", "tsv"):
            return readers.read_csv(path, self.column, "," if self.kind == "csv" else "\t")
        return (readers.read_table if self.kind == "table" else readers.read_json)(path, self.column)

    def at(self, position: int) -> str:
        return f"{self.location}, {'row' if self.kind in ('table', 'dataset') else 'line'} {position}"


def key_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def identity(inputs: Sequence[Input]) -> str:
    """A hash of what they hold, wherever they lie. Files are hashed once, and known by size and time from then on."""
    paths = [path for one in inputs for path in one.members]
    stats = [path.stat() for path in paths]
    stamps = [(path.absolute(), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in zip(paths, stats, strict=True)]
    memo = files.cache_dir("hashes") / f"{key_of(stamps)[:32]}.json"
    if memo.exists():
        contents = files.read_json(memo, FORMAT_VERSION)["sha256"]
    else:
        settled = all(s.st_mtime < time.time() - SETTLED_SECONDS for s in stats)
        contents = key_of(*map(files.sha256, paths))
        if settled:
            files.write_json(memo, FORMAT_VERSION, {"sha256": contents})

    def layout(one: Input) -> object:  # A data set's file names decide its splits.
        inside = [path.relative_to(one.location).as_posix() for path in one.members if path != one.location]
        return one.kind, one.column, one.split, inside if one.members else one.location

    return key_of(contents, *map(layout, inputs))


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


DEFAULT_BYTES = 10_000_000
NOT_THE_LIBRARY = frozenset({"site-packages", "dist-packages", "test", "tests", "idle_test"})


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
    return [Source(listed(cfg.paths), tuple(item for items in found for item in items))]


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
    return Source(listed(paths) + (f" ({cfg.val_split})" if cfg.val_split else ""), items)


def _places(item: Item) -> list[tuple[Path | str, str | None]]:
    if isinstance(item, Shards):
        return [(file.path.resolve(), None) for file in item.token_files()]
    where, split = (item.location, item.split) if isinstance(item, Input) else (item.path, None)
    return [(where.resolve() if isinstance(where, Path) else where, split)]


def _find_each(paths: Sequence[str], splits: Sequence[str], columns: Sequence[str]) -> list[list[Item]]:
    def choice(values: Sequence[str], i: int) -> str | None:
        return values[i % len(values)] if values else None

    return [find(name, choice(splits, i), choice(columns, i)) for i, name in enumerate(paths)]


def _standard_library() -> tuple[Input, ...]:
    """10 MB of this Python's own source, in a fixed but mixed order, so that the held-out end is like the rest."""
    root, inputs, total = Path(sysconfig.get_path("stdlib")), [], 0
    paths = [p for p in walk(root, NOT_THE_LIBRARY) if p.suffix == ".py" and not p.name.startswith("_sysconfigdata")]
    for path in sorted(paths, key=lambda p: hashlib.sha256(p.relative_to(root).as_posix().encode()).digest()):
        if total < DEFAULT_BYTES and (size := path.stat().st_size):
            inputs.append(Input(path, "text", members=(path,)))
            total += size
    if not inputs:
        raise UserError(f"the default corpus is Python's own source, and {root} has none: give --data")
    return tuple(inputs)

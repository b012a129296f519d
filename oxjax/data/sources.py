"""The sources of a config: those to train on, or else the default corpus, and that to validate on."""

import hashlib
import logging
import sysconfig
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from oxjax.config.schema import DataConfig
from oxjax.data.finding import Item, find, listed, walk
from oxjax.data.inputs import Input
from oxjax.data.shards import Shards
from oxjax.errors import UserError
from oxjax.names import RANDOM

DEFAULT_BYTES = 10_000_000
NOT_THE_LIBRARY = frozenset({"site-packages", "dist-packages", "test", "tests", "idle_test"})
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

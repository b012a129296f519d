"""Finds the files behind `data.paths`, or the default corpus."""

import hashlib
import logging
import os
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from oxjax.data.text import NotTextError, TextFile
from oxjax.data.tokens import TokenFile
from oxjax.errors import UserError
from oxjax.files import is_export, is_run

Source = TextFile | TokenFile
log = logging.getLogger(__name__)

DEFAULT_BYTES = 10_000_000
NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
RECORD_FORMATS = {".jsonl", ".json", ".csv", ".tsv"}


def find_sources(paths: Sequence[str]) -> list[Source]:
    if not paths:
        return standard_library()
    sources: list[Source] = []
    for path in (Path(name).expanduser() for name in paths):
        if not path.exists():
            raise UserError(f"the data path {path} does not exist")
        if not path.is_dir() and not path.is_file():
            raise UserError(f"the data path {path} is a pipe or a device: save its contents to a file")
        sources += _folder(path) if path.is_dir() else [_open(path)]
    if records := [source.path for source in sources if source.path.suffix.lower() in RECORD_FORMATS]:
        log.warning("%s read as plain text, field names and quotes included", _some(records))
    return sources


def standard_library() -> list[Source]:
    """10 MB of this Python's own source, in a fixed but mixed order, so that the held-out end is like the rest."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = [
        path
        for path in _walk(root, NOT_THE_LIBRARY)
        if path.suffix == ".py" and not path.name.startswith("_sysconfigdata") and path.read_bytes().strip()
    ]
    sources: list[Source] = []
    total = 0
    for path in sorted(paths, key=lambda p: hashlib.sha256(p.relative_to(root).as_posix().encode()).digest()):
        if total < DEFAULT_BYTES:
            sources.append(text := TextFile.open(path))
            total += text.size
    if not sources:
        raise UserError(f"the default corpus is Python's own source, and {root} has none: give --data")
    return sources


def _open(path: Path) -> Source:
    return TokenFile.open(path) if path.suffix.lower() == ".bin" else TextFile.open(path)


def _walk(root: Path, leave_out: frozenset[str] | set[str] = frozenset()) -> Iterator[Path]:
    """Files in name order, outside hidden folders, runs and exports. Links are followed, to each folder once."""
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in seen or is_run(real) or is_export(real):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in leave_out)
        yield from (Path(folder, name) for name in sorted(names))


def _folder(root: Path) -> list[Source]:
    sources, skipped = [], []
    for path in _walk(root):
        if path.name.startswith(".") or not path.is_file():
            skipped.append(path)
            continue
        try:
            sources.append(_open(path))
        except NotTextError:
            skipped.append(path)
    if not sources:
        raise UserError(f"the folder {root} holds no text or token files, or only empty ones")
    if skipped:
        log.warning("%s skipped as hidden, empty or not text", _some(skipped))
    return sources


def _some(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return f"{', '.join(map(str, paths[:3]))}{more} {'is' if len(paths) == 1 else 'are'}"

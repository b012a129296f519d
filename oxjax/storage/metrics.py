"""Reads `metrics.jsonl`, and thins a long run's values to what a chart can show."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from oxjax import files
from oxjax.errors import UserError

Record = dict[str, Any]
FILE = "metrics.jsonl"
FORMAT_VERSION = 1


class Stretch(NamedTuple):
    """Consecutive values that are drawn as one point."""

    step: int  # That of the last value.
    mean: float
    low: float
    high: float


def load_metrics(workdir: str | os.PathLike[str]) -> list[Record]:
    """Returns a run's records so far, one for each logged step, validation and sample. Each has a "step"."""
    path = Path(workdir).expanduser() / FILE
    if not path.is_file():
        raise UserError(f"{workdir} has no {FILE}: give the folder of a run that has started")
    return list(read_records(path))


def read_records(path: Path) -> Iterator[Record]:
    """Yields the records, and skips the half line that a running or killed run may have left."""
    if not path.is_file():
        return
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for line in lines:
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                files.require_version(path, record.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
                yield record


def first_records(path: Path, count: int) -> bytes:
    """Returns the first `count` lines, leaving out one that a kill cut short."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return b"".join(line for line in lines[:count] if line.endswith(b"\n"))


def is_number(x: object) -> bool:
    """Returns whether `x` is a finite number. Other floats are stored as null."""
    return isinstance(x, (float, int)) and math.isfinite(x)


def thinned(steps: Sequence[int], values: Sequence[float], most: int) -> list[Stretch]:
    stride = max(1, -(-len(values) // most))
    parts = ((i, values[i : i + stride]) for i in range(0, len(values), stride))
    return [Stretch(steps[i + len(part) - 1], sum(part) / len(part), min(part), max(part)) for i, part in parts]

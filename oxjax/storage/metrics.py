"""Reading `metrics.jsonl`, and bringing a long run's values down to what a picture can show."""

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
    step: int  # Its last.
    mean: float
    low: float
    high: float


def load_metrics(workdir: str | os.PathLike[str]) -> list[Record]:
    """The records of a run so far, in order: one for each logged step, validation and sample. Each has a "step"."""
    path = Path(workdir).expanduser() / FILE
    if not path.is_file():
        raise UserError(f"{workdir} has no {FILE}: give the folder of a run that has started")
    return list(read_records(path))


def read_records(path: Path) -> Iterator[Record]:
    """A run that is still going, or was killed, may have left half a line."""
    if not path.is_file():
        return
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                files.require_version(path, record.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
                yield record


def first_records(path: Path, count: int) -> bytes:
    """Returns the first `count` lines, leaving out one that a kill cut short."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return b"".join(line for line in lines[:count] if line.endswith(b"\n"))


def is_number(x: object) -> bool:
    """A value that was not finite is stored as null."""
    return isinstance(x, (float, int)) and math.isfinite(x)


def thinned(steps: Sequence[int], values: Sequence[float], most: int) -> list[Stretch]:
    stride = max(1, -(-len(values) // most))
    parts = ((i, values[i : i + stride]) for i in range(0, len(values), stride))
    return [Stretch(steps[i + len(part) - 1], sum(part) / len(part), min(part), max(part)) for i, part in parts]

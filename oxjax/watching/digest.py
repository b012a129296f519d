"""What a report shows of one run, which is no more for a million steps than for a thousand."""

import contextlib
import json
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from oxjax import files
from oxjax.config.loading import FORMAT_VERSION
from oxjax.config.values import flatten
from oxjax.errors import UserError
from oxjax.watching import records
from oxjax.watching.records import Record, Stretch, is_number, read_records, thinned

POINTS, SAMPLES = 300, 8  # The most that are kept.
UNPLOTTED = frozenset({"step", "epoch", "it/s", "positions_per_second", "bag_size", "phase"})


class Phase(NamedTuple):
    name: str
    start: int  # The step before its first.
    end: int


@dataclass
class Digest:
    name: str
    settings: dict[str, Any]
    step: int = 0
    total_steps: int | None = None  # As of the latest checkpoint.
    finished: bool = False
    latest: Record = field(default_factory=dict)  # The last value under each key.
    curves: dict[str, list[Stretch]] = field(default_factory=dict)
    phases: list[Phase] = field(default_factory=list)
    samples: list[Record] = field(default_factory=list)
    experts: Record | None = None


def digest(folder: Path, name: str) -> Digest:
    if not files.is_run(folder):
        why = "is not a run" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {why}: give the --workdir of a run that has begun to train")
    run = Digest(name, dict(flatten(files.read_json(folder / "config.json", FORMAT_VERSION))))
    series: dict[str, tuple[array, array]] = defaultdict(lambda: (array("q"), array("d")))
    spans: dict[str, list[list[int]]] = defaultdict(list)
    before = None
    for record in read_records(folder / records.FILE):
        step = run.step = record["step"]
        if "sample" in record:
            run.samples.append(record)
        elif "expert_load" in record:
            run.experts = record
        elif "round" in record:
            record["workers"] = len(record["workers"])
        elif "loss" in record:
            before = step - 1 if before is None else before
            for phase in (record.get("phase", "stable"), "bags" if record.get("bag_size", 1) > 1 else "stable"):
                if phase != "stable":
                    _extend(spans[phase], before, step)
            before = step
        run.latest |= record
        for key, x in record.items():
            if key not in UNPLOTTED and is_number(x):
                steps, values = series[key]
                steps.append(step)
                values.append(x)
    run.curves = {key: thinned(*pair, POINTS) for key, pair in series.items()}
    run.phases = [Phase(phase, *span) for phase in spans for span in spans[phase]]
    kept = {round(i * (len(run.samples) - 1) / (SAMPLES - 1)) for i in range(SAMPLES)}
    run.samples = [sample for i, sample in enumerate(run.samples) if i in kept]
    for saved in files.saved_steps(folder / "checkpoints")[-1:]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Damaged, or just now deleted.
            progress = json.loads((folder / "checkpoints" / str(saved) / files.CHECKPOINT_RECORD).read_bytes())
            run.total_steps = progress["total_steps"] if run.step <= progress["total_steps"] else None
            run.finished = saved == run.total_steps
    return run


def _extend(spans: list[list[int]], start: int, end: int) -> None:
    """Under a time limit the end of a run wavers, and the decay may begin many times. Tiny gaps are closed."""
    if spans and start - spans[-1][1] <= end // POINTS:
        spans[-1][1] = end
    else:
        spans.append([start, end])

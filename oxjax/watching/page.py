"""One or more runs as one HTML file, which has no script and loads nothing."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from oxjax import files
from oxjax.console import printable
from oxjax.version import __version__
from oxjax.watching.chart import Axis, Chart, Line, short
from oxjax.watching.digest import Digest, digest
from oxjax.watching.records import is_number

FILE = "report.html"


class Plot(NamedTuple):
    title: str
    keys: dict[str, str]  # Of the records, with their labels. A second one is dashed.
    note: str = ""
    from_zero: bool = False


PLOTS = (
    Plot("Loss", {"loss": "training", "val_loss": "validation"}, "dashed: validation"),
    Plot("Validation loss", {"val_loss": ""}),
    Plot("Validation bits per byte", {"val_bits_per_byte": ""}),
    Plot("Learning rate", {"learning_rate": ""}, "AdamW", from_zero=True),
    Plot("Learning rate", {"muon_learning_rate": ""}, "Muon", from_zero=True),
    Plot("Gradient norm", {"grad_norm": ""}, "before clipping"),
    Plot("Tokens per second", {"tokens_per_second": ""}, from_zero=True),
    Plot(
        "Expert load",
        {"expert_load_max": "busiest", "expert_load_min": "idlest"},
        "busiest and idlest; 1 is even",
        True,
    ),
    Plot("Balance loss", {"balance_loss": ""}),
    Plot("Loss scale", {"loss_scale": ""}, "float16"),
    Plot("Skipped steps", {"skipped_steps": ""}, "so far", from_zero=True),
    Plot("Workers in each round", {"workers": ""}, "DiLoCo", from_zero=True),
)


def write_page(folders: Sequence[Path], path: Path) -> None:
    runs = [digest(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda x: printable(x) if type(x) is str else x,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"short": lambda x: short(x) if is_number(x) else "–", "commas": "{:,}".format}
    names = dict.fromkeys(name for run in runs for name in run.settings)
    settings = {name: [_setting(run, name) for run in runs] for name in names}
    page = environment.get_template("page.html.jinja").render(
        runs=runs,
        charts=list(_charts(runs)),
        shaded=runs[0].phases if all(run.phases == runs[0].phases for run in runs) else [],
        settings=settings,
        differing={name: values for name, values in settings.items() if len(set(values)) > 1},
        version=__version__,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_bytes(path, page.encode(errors="backslashreplace"))


def _names(folders: Sequence[Path]) -> list[str]:
    """The fewest last parts of the paths that tell the runs apart."""
    paths = [Path(os.path.normpath(folder.absolute())).parts for folder in folders]
    depth = next(n for n in range(1, max(map(len, paths)) + 1) if len({p[-n:] for p in paths}) == len(set(paths)))
    return [Path(*parts[-depth:]).as_posix() for parts in paths]


def _setting(run: Digest, name: str) -> str:
    return json.dumps(run.settings[name], ensure_ascii=False) if name in run.settings else ""


def _charts(runs: list[Digest]) -> Iterator[Chart]:
    starts = [curve[0].step - 1 for run in runs for curve in run.curves.values()]
    starts += [phase.start for run in runs for phase in run.phases]
    first, last = min(starts, default=0), max(run.step for run in runs)
    x = Axis.of_steps(first if first > last / 10 else 0, last)  # A run may take over from another, at a late step.
    for plot in PLOTS:
        lines = [
            Line(i, label, run.curves[key], dashed=k > 0)
            for k, (key, label) in enumerate(plot.keys.items())
            for i, run in enumerate(runs)
            if key in run.curves
        ]
        if points := [point for line in lines for point in line.points]:
            y = Axis.of_values(min(p.low for p in points), max(p.high for p in points), plot.from_zero)
            yield Chart(plot.title, plot.note, lines, x, y)

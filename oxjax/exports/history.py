"""Where a model comes from, as its export tells it: the recipe, the results and the export's own settings.

It is read from the run, or else from the `training_meta.json` of an earlier export. Of a local path only the last part
is kept.
"""

import dataclasses
import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePath
from typing import Any, Self

from oxjax import files
from oxjax.config.export import ExportConfig
from oxjax.config.schema import Config
from oxjax.config.values import Natural, RepoId, build
from oxjax.errors import UserError
from oxjax.names import HUB_ID
from oxjax.run_folder import RunFolder
from oxjax.trained import TrainedModel
from oxjax.version import __version__
from oxjax.watching.records import read_records, thinned

FORMAT_VERSION = 1
META = "training_meta.json"
POINTS = 200  # The most that a curve has.
RECIPE = ("data", "tokenizer", "init", "train", "optim", "schedule", "tst", "loss")
Curve = tuple[tuple[Natural, float], ...]
log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Results:
    """The last that were logged, which need not be at the model's own step."""

    step: Natural = 0
    loss: float | None = None
    tokens: Natural | None = None
    val_step: Natural = 0
    val_loss: float | None = None
    val_perplexity: float | None = None
    val_bits_per_byte: float | None = None
    curve: Curve = ()  # Steps and losses, each the mean of a stretch of the run.
    val_curve: Curve = ()


@dataclass(frozen=True, kw_only=True)
class History:
    settings: ExportConfig = field(default_factory=ExportConfig)
    repo: RepoId | None = None  # Where it is meant to be published.
    datasets: tuple[str, ...] = ()  # The Hub ids among its data.
    recipe: Config | None = None  # Only the sections in RECIPE mean anything.
    results: Results = field(default_factory=Results)

    def with_settings(self, changes: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, settings=build(ExportConfig, {**asdict(self.settings), **changes}, "export."))

    def stored(self, step: int) -> dict[str, Any]:
        fields = asdict(self)
        fields["recipe"] = self.recipe and {name: fields["recipe"][name] for name in RECIPE}
        extra = json.loads(fields["settings"].pop("meta_extra"))
        return {"format_version": FORMAT_VERSION, "oxjax_version": __version__, "step": step, "extra": extra, **fields}


def history_of(model: TrainedModel) -> History:
    if model.run and RunFolder(model.run).config_file.is_file():
        return _of_run(RunFolder(model.run), model.step)
    if model.run:
        log.warning("The run %s is gone, so the export has neither its settings nor its results", model.run)
    return read_history(model.source) if model.source else History()


def read_history(export: Path) -> History:
    """Other trainers use the same file name, and theirs have no `oxjax_version`."""
    path = export / META
    if "oxjax_version" not in files.json_in(export, META):
        return History()
    fields = files.read_json(path, FORMAT_VERSION)
    try:
        history = build(History, {f.name: fields[f.name] for f in dataclasses.fields(History) if f.name in fields})
        return history.with_settings({"meta_extra": json.dumps(fields.get("extra", {}))})
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _of_run(run: RunFolder, step: int) -> History:
    config = run.config()
    name = config.export.model_name or (config.hub.repo or run.path.resolve().name).rpartition("/")[2]
    sources = (HUB_ID.fullmatch(path) for path in config.data.paths)  # A run's own paths are absolute.
    return History(
        settings=dataclasses.replace(config.export, model_name=name if name.strip() and name.isprintable() else None),
        repo=config.hub.repo,
        datasets=tuple(dict.fromkeys(source["path"] for source in sources if source)),
        recipe=_without_paths(config),
        results=_results(run.metrics_file, step),
    )


def _without_paths(config: Config) -> Config:
    def short(name: str) -> str:
        return name if HUB_ID.fullmatch(name) else PurePath(name).name or "/"

    data, tokenizer, init = config.data, config.tokenizer, config.init
    paths, val_paths = tuple(map(short, data.paths)), tuple(map(short, data.val_paths))
    return dataclasses.replace(
        config,
        data=dataclasses.replace(data, paths=paths, val_paths=val_paths, prepared=None),
        tokenizer=dataclasses.replace(tokenizer, path=tokenizer.path and short(tokenizer.path), chat_template=None),
        init=dataclasses.replace(init, path=init.path and short(init.path)),
    )


def _results(metrics: Path, step: int) -> Results:
    records = [record for record in read_records(metrics) if record["step"] <= step]
    fields: dict[str, Any] = {}
    for prefix, others in (("", ["tokens"]), ("val_", ["val_perplexity", "val_bits_per_byte"])):
        if found := [record for record in records if record.get(f"{prefix}loss") is not None]:
            steps, losses = ([record[key] for record in found] for key in ("step", f"{prefix}loss"))
            curve = tuple((point.step, round(point.mean, 5)) for point in thinned(steps, losses, POINTS))
            fields |= {name: found[-1].get(name) for name in (f"{prefix}loss", *others)}
            fields |= {f"{prefix}step": found[-1]["step"], f"{prefix}curve": curve}
    return Results(**fields)

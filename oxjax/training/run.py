"""A whole run: data, a fresh or restored state, the loop, and the export."""

import contextlib
import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

from oxjax import console, runtime
from oxjax.checkpoint import Progress, Writer
from oxjax.config.loading import save_config
from oxjax.config.schema import Config
from oxjax.config.values import build
from oxjax.data.corpus import RANDOM, Corpus, prepare_corpus
from oxjax.errors import UserError
from oxjax.evaluation import Evaluation
from oxjax.exports.folder import describe, export, is_export
from oxjax.exports.loading import load_model
from oxjax.run_folder import RunFolder, load_tokenizer
from oxjax.training import resume as resuming
from oxjax.training import summary
from oxjax.training.loop import Loop
from oxjax.training.origin import find_origin, first_progress, first_state, restored_state
from oxjax.training.phases import phases
from oxjax.training.plan import Plan, make_plan
from oxjax.training.reporting import Reporter
from oxjax.training.state import TrainState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    workdir: Path
    step: int
    steps_taken: int  # By this call: 0 if the run was already finished.
    validation: Evaluation | None


def train(config: Config, *, resume: str = "auto", headless: bool = False) -> TrainResult:
    """Trains to the end, continuing from the latest checkpoint in `config.workdir` unless `resume` is "never"."""
    config = build(Config, dataclasses.asdict(config))  # Checks a config that was put together in Python.
    if resume not in ("auto", "never"):
        raise UserError(f"resume={resume!r} must be auto or never")
    if not config.workdir:
        raise UserError("workdir is not set: name a folder for the run")
    with console.messages(as_json=headless):
        runtime.start()
        run = RunFolder(Path(config.workdir).expanduser())
        saved = run.latest()
        if saved and resume == "never":
            raise UserError(f"{run.path} already holds a run, at step {saved.step}: {resuming.AFRESH}")
        progress, steps_taken = _resume(config, run, saved, headless) if saved else _begin(config, run, headless)
    validation = Evaluation(**progress.validation) if progress.validation else None
    return TrainResult(run.path, progress.step, steps_taken, validation)


def _begin(config: Config, run: RunFolder, headless: bool) -> tuple[Progress, int]:
    resuming.require_unused(run)
    origin = find_origin(config.init)
    corpus = prepare_corpus(config, origin.model.tokenizer if origin else None)
    plan = make_plan(_with_absolute_paths(config), corpus.vocab_size)
    progress = first_progress(origin, plan, corpus)
    progress.total_steps = plan.total_steps(len(corpus.train))
    if progress.total_steps <= progress.step:
        raise UserError(f"init.path {config.init.path} is already at step {progress.step}: give a larger --max-steps")
    log.info("%s", _banner(plan, corpus, run, progress))
    return progress, _train(plan, corpus, run, first_state(origin, plan), progress, headless)


def _resume(config: Config, run: RunFolder, progress: Progress, headless: bool) -> tuple[Progress, int]:
    corpus = prepare_corpus(config, load_tokenizer(run.path, progress.tokenizer_sha256))
    plan = make_plan(_with_absolute_paths(config), corpus.vocab_size)
    changes, total = resuming.require_same_run(run, plan.config, corpus, progress), plan.total_steps(len(corpus.train))
    if progress.step < total:
        progress.total_steps = total
        log.info("%s", _banner(plan, corpus, run, progress))
        for name, (old, new) in changes.items():
            log.info("%s changes from %r to %r", name, old, new)
        return progress, _train(plan, corpus, run, restored_state(run, progress.step, plan), progress, headless)

    if progress.step < progress.total_steps:
        raise UserError(f"{run.path} is at step {progress.step} already: give a --max-steps beyond that")
    if changes:
        log.warning("The run is finished, so the new %s had no effect", ", ".join(changes))
    if not is_export(run.export) or describe(run.export)["step"] != progress.step:
        export(load_model(run.path, checkpoint="final"), run.export, dtype=config.export.dtype)
    return progress, 0


def _train(plan: Plan, corpus: Corpus, run: RunFolder, state: TrainState, progress: Progress, headless: bool) -> int:
    config, first = plan.config, progress.step
    run.checkpoints.mkdir(parents=True, exist_ok=True)
    run.metrics_file.touch()
    save_config(config, run.config_file)
    if corpus.tokenizer:
        corpus.tokenizer.save(run.path)
    with (
        contextlib.closing(Writer(run.checkpoints, config.checkpoint.keep)) as writer,
        contextlib.closing(Reporter(run.metrics_file, progress.step, progress.total_steps, headless)) as reporter,
    ):
        loop = Loop(plan, corpus, state, progress, reporter, writer)
        if config.compile.precompile:
            loop.precompile()
        loop.advance(progress.total_steps)
    if progress.skipped_steps:
        log.info("%d steps were skipped, as their gradients were not finite", progress.skipped_steps)
    export(loop.trained(), run.export, dtype=config.export.dtype)
    return progress.step - first


def _with_absolute_paths(config: Config) -> Config:
    """So that the saved config works from any directory."""

    def absolute(path: str) -> str:
        return str(Path(path).expanduser().absolute())

    paths = config.data.paths
    return dataclasses.replace(
        config,
        init=dataclasses.replace(config.init, path=config.init.path and absolute(config.init.path)),
        workdir=config.workdir and absolute(config.workdir),
        data=dataclasses.replace(config.data, paths=paths if paths == (RANDOM,) else tuple(map(absolute, paths))),
        tokenizer=dataclasses.replace(config.tokenizer, path=config.tokenizer.path and absolute(config.tokenizer.path)),
    )


def _banner(plan: Plan, corpus: Corpus, run: RunFolder, progress: Progress) -> str:
    rows, step, bags = progress.rows, progress.step, ""
    for phase in phases(plan.config.tst, progress):
        rows += (phase.until - step) * plan.rows_per_step * phase.bag_size
        bags += f"; bags of {phase.bag_size} up to step {phase.until:,}" if phase.bag_size > 1 else ""
        step = phase.until
    source = {(): " of Python's standard library", (RANDOM,): " drawn at random"}.get(plan.config.data.paths, "")
    bare = "" if corpus.tokenizer else "; no tokenizer, so no document ends, samples or bits per byte"
    start = "resuming" if run.latest() else plan.config.init.path and f"starting from {plan.config.init.path}"
    lines = summary.in_words(summary.plan_facts(plan)) | {
        "Data": f"{corpus.train.tokens:,} tokens{source}, and {corpus.held_out.tokens:,} held out{bare}",
        "Length": f"{progress.total_steps:,} steps of {plan.tokens_per_step:,} positions: "
        f"{rows * plan.shape[2]:,} tokens, {rows / len(corpus.train):,.2f} epochs{bags}",
        "Run": f"{run.path}" + (f", {start} at step {progress.step:,}" if start else ""),
    }
    return summary.table(lines)

"""A whole run: data, a fresh or restored state, the loop, and the export."""

import contextlib
import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

from oxjax import checkpoint, console, runtime
from oxjax.config.loading import save_config
from oxjax.config.schema import Config
from oxjax.config.values import build
from oxjax.data.corpus import Corpus, prepare_corpus
from oxjax.data.loader import training_batches
from oxjax.errors import UserError
from oxjax.evaluation import Evaluation
from oxjax.exports.folder import describe, export, is_export
from oxjax.exports.loading import load_model
from oxjax.run_folder import RunFolder, load_tokenizer
from oxjax.training import resume as resuming
from oxjax.training import summary
from oxjax.training.loop import Loop
from oxjax.training.plan import Plan, make_plan
from oxjax.training.reporting import Reporter
from oxjax.training.state import from_named, initial_state, named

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
        progress = run.latest()
        if progress is None:
            resuming.require_unused(run)
        elif resume == "never":
            raise UserError(f"{run.path} already holds a run, at step {progress.step}: {resuming.AFRESH}")

        corpus = prepare_corpus(config, load_tokenizer(run.path, progress.tokenizer_sha256) if progress else None)
        plan = make_plan(_with_absolute_paths(config), corpus.vocab_size)
        if progress is None:
            tokenizer_sha256 = corpus.tokenizer.sha256 if corpus.tokenizer else None
            progress, changes = checkpoint.Progress(corpus.train.stream.fingerprint, tokenizer_sha256), {}
        else:
            changes = resuming.require_same_run(run, plan.config, corpus, progress)

        first, total = progress.step, plan.total_steps(len(corpus.train))
        if first < total:
            progress.total_steps = total
            log.info("%s", _banner(plan, corpus, run, progress))
            for name, (old, new) in changes.items():
                log.info("%s changes from %r to %r", name, old, new)
            _train(plan, corpus, run, progress, headless)
        elif first < progress.total_steps:
            raise UserError(
                f"{run.path} is at step {first} of {progress.total_steps}, past the {total} steps asked for"
            )
        else:
            if changes:
                log.warning("The run is finished, so the new %s had no effect", ", ".join(changes))
            if not is_export(run.export) or describe(run.export)["step"] not in checkpoint.saved_steps(run.checkpoints):
                export(load_model(run.path), run.export)
        validation = Evaluation(**progress.validation) if progress.validation else None
        return TrainResult(run.path, progress.step, progress.step - first, validation)


def _train(plan: Plan, corpus: Corpus, run: RunFolder, progress: checkpoint.Progress, headless: bool) -> None:
    config = plan.config
    run.checkpoints.mkdir(parents=True, exist_ok=True)
    run.metrics_file.touch()
    save_config(config, run.config_file)
    if corpus.tokenizer:
        corpus.tokenizer.save(run.path)

    if progress.step:
        state = from_named(plan.state, checkpoint.restore(run.checkpoints, progress.step, named(plan.state)))
    else:
        state = initial_state(plan.model.weights, plan.optimizer, plan.mesh, config.train.seed)
    log.info("Compiling the train step")
    step_fn = plan.compile_step()
    separator = corpus.tokenizer.eos_id if corpus.tokenizer and config.data.doc_masking else None
    with (
        contextlib.closing(
            training_batches(corpus.train, config.data, plan.shape, separator, progress.rows)
        ) as batches,
        contextlib.closing(checkpoint.Writer(run.checkpoints, config.checkpoint.keep)) as writer,
        contextlib.closing(Reporter(run.metrics_file, progress.step, progress.total_steps, headless)) as reporter,
    ):
        loop = Loop(plan, corpus, step_fn, batches, state, progress, reporter, writer)
        loop.advance(progress.total_steps)
    if progress.skipped_steps:
        log.info("%d steps were skipped, as their gradients were not finite", progress.skipped_steps)
    export(loop.trained(), run.export)


def _with_absolute_paths(config: Config) -> Config:
    """So that the saved config works from any directory."""

    def absolute(path: str) -> str:
        return str(Path(path).expanduser().absolute())

    return dataclasses.replace(
        config,
        workdir=config.workdir and absolute(config.workdir),
        data=dataclasses.replace(config.data, paths=tuple(map(absolute, config.data.paths))),
        tokenizer=dataclasses.replace(config.tokenizer, path=config.tokenizer.path and absolute(config.tokenizer.path)),
    )


def _banner(plan: Plan, corpus: Corpus, run: RunFolder, progress: checkpoint.Progress) -> str:
    rows = progress.rows + (progress.total_steps - progress.step) * plan.rows_per_step
    source = "" if plan.config.data.paths else " of Python's standard library"
    bare = "" if corpus.tokenizer else "; no tokenizer, so no document ends, samples or bits per byte"
    lines = summary.in_words(summary.plan_facts(plan)) | {
        "Data": f"{corpus.train.tokens:,} tokens{source}, and {corpus.held_out.tokens:,} held out{bare}",
        "Length": f"{progress.total_steps:,} steps of {plan.tokens_per_step:,} tokens: "
        f"{rows * plan.shape[2]:,} tokens, {rows / len(corpus.train):,.2f} epochs",
        "Run": f"{run.path}" + (f", resuming from step {progress.step:,}" if progress.step else ""),
    }
    return summary.table(lines)

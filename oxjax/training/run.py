"""A whole run: data, a fresh or restored state, the loop, and the export."""

import contextlib
import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import jax

from oxjax import console, runtime
from oxjax.checkpoint import Progress, Writer
from oxjax.config.loading import save_config
from oxjax.config.schema import Config
from oxjax.config.values import build
from oxjax.data.corpus import Corpus, prepare_corpus
from oxjax.data.loader import rows_taken
from oxjax.errors import UserError
from oxjax.evaluation import Evaluation
from oxjax.exports.folder import export
from oxjax.exports.loading import load_model
from oxjax.exports.reading import describe
from oxjax.files import is_export
from oxjax.names import RANDOM, is_hub_id, is_tokenizer_name
from oxjax.run_folder import RunFolder, load_tokenizer
from oxjax.sharding import chosen_devices, ways
from oxjax.training import resume as resuming
from oxjax.training import summary
from oxjax.training.loop import Loop
from oxjax.training.origin import find_origin, first_progress, first_state, restored_state
from oxjax.training.phases import phases
from oxjax.training.plan import Plan, make_plan, with_global_batch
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
    config = build(Config, asdict(config))  # Checks a config that was put together in Python.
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
        devices = chosen_devices(config.mesh)
        with jax.default_device(devices[0]):  # JAX claims most of the memory of any GPU that it touches.
            if saved:
                progress, steps_taken = saved, _resume(config, devices, run, saved, headless)
            else:
                progress, steps_taken = _begin(config, devices, run, headless)
    validation = Evaluation(**progress.validation) if progress.validation else None
    return TrainResult(run.path, progress.step, steps_taken, validation)


def _begin(config: Config, devices: list[jax.Device], run: RunFolder, headless: bool) -> tuple[Progress, int]:
    resuming.require_unused(run)
    origin = find_origin(config.init)
    corpus = prepare_corpus(config, origin.model.tokenizer if origin else None)
    plan = make_plan(_with_absolute_paths(config), corpus.vocab_size, devices)
    corpus.require_step(plan.rows_per_step)
    progress = first_progress(origin, plan, corpus)
    progress.row_shards = ways("batch", plan.mesh)
    progress.total_steps = plan.total_steps(len(corpus.train), progress)
    if progress.total_steps <= progress.step:
        raise UserError(f"init.path {config.init.path} is already at step {progress.step}: give a larger --max-steps")
    log.info("%s", _banner(plan, corpus, run, progress))
    return progress, _train(plan, corpus, run, first_state(origin, plan), progress, headless)


def _resume(config: Config, devices: list[jax.Device], run: RunFolder, progress: Progress, headless: bool) -> int:
    config = with_global_batch(
        config if config.init.path else replace(config, init=run.config().init), progress.row_shards
    )
    corpus = prepare_corpus(config, load_tokenizer(run.path, progress.tokenizer_sha256))
    plan = make_plan(_with_absolute_paths(config), corpus.vocab_size, devices, purpose="resume")
    changes, total = resuming.require_same_run(run, plan.config, corpus, progress), progress.total_steps
    # With bags, the length worked out anew may be a step off the one that the schedule has followed so far.
    planned = plan.total_steps(len(corpus.train), progress)
    if plan.config.train.max_steps == planned or abs(planned - total) >= plan.config.tst.bag_size:
        total = planned
    if progress.step < total:
        progress.total_steps = total
        log.info("%s", _banner(plan, corpus, run, progress))
        for name, (old, new) in changes.items():
            log.info("%s changes from %r to %r", name, old, new)
        return _train(plan, corpus, run, restored_state(run, progress.step, plan), progress, headless)

    if progress.step < progress.total_steps:
        raise UserError(f"{run.path} is at step {progress.step} already: give a --max-steps beyond that")
    if changes:
        log.warning("The run is finished, so the new %s had no effect", ", ".join(changes))
    # An export of another step that is newer than the final checkpoint is one that the user packed.
    finished = (run.checkpoints / str(progress.step)).stat().st_mtime
    if not is_export(run.export) or (
        describe(run.export)["step"] != progress.step and run.export.stat().st_mtime < finished
    ):
        log.info("Exporting the final model, which was missing from %s", run.export)
        export(load_model(run.path, checkpoint="final"), run.export, dtype=config.export.dtype)
    return 0


def _train(plan: Plan, corpus: Corpus, run: RunFolder, state: TrainState, progress: Progress, headless: bool) -> int:
    config, first = plan.config, progress.step
    run.checkpoints.mkdir(parents=True, exist_ok=True)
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

    def located(paths: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(path if paths == (RANDOM,) or is_hub_id(path) else absolute(path) for path in paths)

    data, name, template = config.data, config.tokenizer.path, config.tokenizer.chat_template
    data = replace(data, paths=located(data.paths), val_paths=located(data.val_paths))
    name = name if not name or is_tokenizer_name(name) or is_hub_id(name) else absolute(name)
    template = template if not template or "{" in template else absolute(template)
    return replace(
        config,
        init=replace(config.init, path=config.init.path and absolute(config.init.path)),
        workdir=config.workdir and absolute(config.workdir),
        data=replace(data, prepared=data.prepared and absolute(data.prepared)),
        tokenizer=replace(config.tokenizer, path=name, chat_template=template),
    )


def _banner(plan: Plan, corpus: Corpus, run: RunFolder, progress: Progress) -> str:
    rows, step, bags = progress.rows, progress.step, ""
    for phase in phases(plan.config.tst, progress):
        rows += (phase.until - step) * plan.rows_per_step * phase.bag_size
        bags += f"; bags of {phase.bag_size} up to step {phase.until:,}" if phase.bag_size > 1 else ""
        step = phase.until
    data, taken = plan.config.data, rows_taken(rows, plan.config.data.weights)
    sources = [
        f"{source.name}: {part.tokens:,} tokens, {count / len(part):,.2f} epochs"
        for source, part, count in zip(corpus.sources, corpus.train.parts, taken, strict=True)
    ]
    ends = "documents that share a row are kept apart" if data.doc_masking else "a row is read as one document"
    ends = ends if corpus.tokenizer else "no tokenizer, so no document ends, samples or bits per byte"
    held_out = f"of {corpus.validation.name}" if corpus.validation else "held out"
    start = "resuming" if run.latest() else plan.config.init.path and f"starting from {plan.config.init.path}"
    lines = summary.in_words(summary.plan_facts(plan)) | {
        "Data": f"\n{'':<9}".join([*sources, f"{corpus.held_out.tokens:,} tokens {held_out} for validation; {ends}"]),
        "Length": f"{progress.total_steps:,} steps of {plan.tokens_per_step:,} positions: "
        f"{rows * plan.shape[2]:,} tokens, {rows / len(corpus.train):,.2f} epochs{bags}",
        "Run": f"{run.path}" + (f", {start} at step {progress.step:,}" if start else ""),
    }
    return summary.table(lines)

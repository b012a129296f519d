"""A whole run: the folder, a fresh or restored state, the loop, the export and the uploads.

What a run leaves beside its checkpoints: the export, the report, and the last uploads.
"""

import contextlib
import logging
import math
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jax

from oxjax import console
from oxjax.config.fields import convert
from oxjax.config.load import save_config, updated
from oxjax.config.schema import RESUMING, Config
from oxjax.errors import Stopped, UserError, first_line, is_out_of_memory
from oxjax.evaluation.perplexity import Evaluation
from oxjax.files import is_export, saved_steps
from oxjax.formats.export import export
from oxjax.formats.hub_sync import Uploads
from oxjax.formats.load import describe, load_model
from oxjax.hub import require_token
from oxjax.model.sharding import chosen_devices
from oxjax.reporting import report as page
from oxjax.reporting.records import Dashboards, Reporter, require_extras
from oxjax.runtime import devices as runtime
from oxjax.runtime import distributed
from oxjax.storage.checkpoint import Progress, Writer
from oxjax.storage.run_folder import RunFolder
from oxjax.training.loop import Loop, stop_requests
from oxjax.training.resume import require_agreement
from oxjax.training.schedule import Clock
from oxjax.training.start import Start, start

log = logging.getLogger(__name__)


def complete(run: RunFolder, progress: Progress, uploads: Uploads) -> None:
    """What a finished run may have been killed before."""
    # An export of another step that is newer than the final checkpoint is one that the user packed.
    finished = (run.checkpoints / str(progress.step)).stat().st_mtime
    packed = describe(run.export).step if is_export(run.export) else None
    if packed is None or (packed != progress.step and run.export.stat().st_mtime < finished):
        log.info("Exporting the final model, which was missing from %s", run.export)
        export(load_model(run.path, checkpoint="final"), run.export)
        packed = progress.step
    if not (report := run.path / page.FILE).exists() or report.stat().st_mtime < finished:
        write_report(run.path)
    upload_last(run, uploads, packed if progress.publishes else None)


def write_report(workdir: Path) -> None:
    try:
        page.write_page([workdir], workdir / page.FILE)
        log.info("The curves and samples are in %s", workdir / page.FILE)
    except Exception as error:
        log.warning("The run is safe, but %s was not written (%s): try `oxjax report`", page.FILE, first_line(error))


def upload_last(run: RunFolder, uploads: Uploads, exported: int | None, seconds: float = math.inf) -> None:
    """The latest checkpoint, and export/ if its step is given."""
    if steps := saved_steps(run.checkpoints):
        uploads.checkpoint(steps[-1])
    if exported:
        uploads.export(exported)
    uploads.finish(seconds)


AFTER_SIGTERM = 120  # Seconds for the uploads. A scheduler is waiting, and will not for long.


@dataclass(frozen=True)
class TrainResult:
    workdir: Path
    step: int
    steps_taken: int  # By this call, with any that a DiLoCo worker skipped. 0 if the run was already finished.
    validation: Evaluation | None


def train(config: Config, *, resume: str = "auto", headless: bool = False) -> TrainResult:
    """Trains to the end. `resume` is "auto" (from the latest checkpoint, if any), "local", "remote" or "never".

    After Ctrl-C or SIGTERM it saves the next step, and raises `KeyboardInterrupt`.
    """
    if not isinstance(config, Config):
        raise UserError(f"config is a {type(config).__name__}: give what oxjax.load_config(PRESET_OR_FILE) returns")
    clock, config = Clock(), updated(config, {})  # Checks a config that was put together in Python.
    resume = convert(RESUMING, resume, "resume")
    if not config.workdir:
        raise UserError("workdir is not set: name a folder for the run")
    run = RunFolder(Path(config.workdir).expanduser())
    distributed.connect()
    with console.messages(as_json=headless), _advice(config), contextlib.ExitStack() as stack:
        runtime.start()
        stack.enter_context(console.muted(not distributed.is_first()))
        distributed.avoid_cached_programs()
        distributed.from_first(lambda: bool((config.hub.push or config.diloco.on_hub) and require_token()))
        distributed.from_first(lambda: require_extras(config.log))
        devices = chosen_devices(config.mesh)
        distributed.from_first(lambda: stack.enter_context(run.locked()))
        require_agreement(config, run)
        ours = next((device for device in devices if device.process_index == jax.process_index()), None)
        stack.enter_context(jax.default_device(ours))  # JAX claims most of the memory of any GPU that it touches.

        with runtime.few_collections():
            begun = start(config, devices, run, resume)
        progress, first = begun.progress, begun.progress.step
        clock.carry_on_from(progress.seconds)
        uploads = stack.enter_context(contextlib.closing(Uploads(config.hub, run)))
        distributed.from_first(lambda: uploads.start(progress if config.checkpoint_repo else None))
        if begun.step_fn:
            _train(begun, run, uploads, clock, headless)
        else:
            distributed.from_first(lambda: complete(run, progress, uploads))
    validation = Evaluation(**progress.validation) if progress.validation else None
    return TrainResult(run.path, progress.step, progress.step - first, validation)


def _train(begun: Start, run: RunFolder, uploads: Uploads, clock: Clock, headless: bool) -> None:
    config, progress, first = begun.plan.config, begun.progress, distributed.is_first()
    if first:
        run.checkpoints.mkdir(exist_ok=True)
        save_config(config, run.config_file)
        if begun.corpus.tokenizer:
            begun.corpus.tokenizer.save(run.path)
    metrics, dashboards = (run.metrics_file, Dashboards(config, run.path, progress)) if first else (None, None)
    with (
        contextlib.closing(Writer(run.checkpoints, config.checkpoint.keep, uploads.in_use)) as writer,
        contextlib.closing(Reporter(metrics, progress.records, headless, dashboards)) as reporter,
    ):
        assert begun.step_fn
        loop = Loop(
            begun.plan, begun.corpus, begun.state, progress, begun.step_fn, run.path, reporter, writer, uploads, clock
        )
        with runtime.few_collections():
            loop.compile()
        stopped = None
        with stop_requests() as loop.signals:
            try:
                _drive(loop)
            except Stopped as stop:
                stopped = stop
            writer.wait()
            if not stopped:
                model = loop.for_one_process()
                distributed.from_first(lambda: str(export(model, run.export)))
        reporter.close()
        if first and progress.records:
            write_report(run.path)
        seconds = AFTER_SIGTERM if stopped and signal.SIGINT not in loop.signals else math.inf
        exported = progress.step if progress.publishes and not stopped else None
        distributed.from_first(lambda: upload_last(run, uploads, exported, seconds))
    if progress.skipped_steps:
        log.info("%d steps were skipped, as their gradients were not finite", progress.skipped_steps)
    if stopped:
        raise stopped


def _drive(loop: Loop) -> None:
    if not loop.plan.config.diloco.enabled:
        return loop.advance()
    from oxjax.diloco.worker import work

    work(loop)


@contextlib.contextmanager
def _advice(config: Config) -> Iterator[None]:
    """For a lack of memory or of disk space, wherever in the run it comes."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if cause := runtime.lack_of_space(error):
            raise UserError(
                f"cannot write to {getattr(error, 'filename', None) or config.workdir} ({cause}): make room and repeat "
                "the command, which continues from the last checkpoint"
            ) from error
        if is_out_of_memory(error):
            raise UserError(f"out of memory: {runtime.LESS_MEMORY}") from error
        raise

"""A whole run: the folder, a fresh or restored state, the loop, the export and the uploads."""

import contextlib
import logging
import math
import signal
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import jax

from oxjax import console, hosts, runtime
from oxjax.checkpoint import Writer, read_progress
from oxjax.config.loading import save_config
from oxjax.config.schema import RESUMING, Config
from oxjax.config.values import build, convert
from oxjax.diloco import worker as diloco
from oxjax.errors import Stopped, UserError, is_out_of_memory
from oxjax.evaluation import Evaluation
from oxjax.exports.folder import export
from oxjax.exports.loading import load_model
from oxjax.exports.reading import describe
from oxjax.files import is_export, saved_steps
from oxjax.run_folder import RunFolder
from oxjax.sharding import chosen_devices
from oxjax.store import require_token
from oxjax.training.clock import Clock
from oxjax.training.dashboards import Dashboards, require_extras
from oxjax.training.loop import Loop
from oxjax.training.reporting import Reporter, write_report
from oxjax.training.starting import Start, start
from oxjax.training.stopping import stop_requests
from oxjax.training.uploads import Uploads
from oxjax.watching import page

AFTER_SIGTERM = 120  # Seconds for the uploads. A scheduler is waiting, and will not for long.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    workdir: Path
    step: int
    steps_taken: int  # By this call: 0 if the run was already finished.
    validation: Evaluation | None


def train(config: Config, *, resume: str = "auto", headless: bool = False) -> TrainResult:
    """Trains to the end. `resume` is "auto" (from the latest checkpoint, if any), "local", "remote" or "never".

    After Ctrl-C or SIGTERM it saves the next step, and raises `KeyboardInterrupt`.
    """
    clock, config = Clock(), build(Config, asdict(config))  # Checks a config that was put together in Python.
    resume = convert(RESUMING, resume, "resume")
    if not config.workdir:
        raise UserError("workdir is not set: name a folder for the run")
    run = RunFolder(Path(config.workdir).expanduser())
    hosts.connect()
    with console.messages(as_json=headless), _advice(config), contextlib.ExitStack() as stack:
        runtime.start()
        stack.enter_context(console.muted(not hosts.is_first()))
        hosts.from_first(lambda: bool((config.hub.push or config.diloco.on_hub) and require_token()))
        hosts.from_first(lambda: require_extras(config.log))
        devices = chosen_devices(config.mesh)
        hosts.avoid_cached_programs(devices[0])
        hosts.from_first(lambda: stack.enter_context(run.locked()))
        _require_agreement(config, run)
        ours = next((device for device in devices if device.process_index == jax.process_index()), None)
        stack.enter_context(jax.default_device(ours))  # JAX claims most of the memory of any GPU that it touches.

        with runtime.few_collections():
            begun = start(config, devices, run, resume)
        progress, first = begun.progress, begun.progress.step
        clock.carry_on_from(progress.seconds)
        uploads = stack.enter_context(contextlib.closing(Uploads(config.hub, run)))
        hosts.from_first(lambda: uploads.start(None if config.diloco.enabled else progress))
        if begun.step_fn:
            _train(begun, run, uploads, clock, headless)
        else:
            hosts.from_first(lambda: _complete(config, run, progress.step, uploads))
    validation = Evaluation(**progress.validation) if progress.validation else None
    return TrainResult(run.path, progress.step, progress.step - first, validation)


def _train(begun: Start, run: RunFolder, uploads: Uploads, clock: Clock, headless: bool) -> None:
    config, progress, first = begun.plan.config, begun.progress, hosts.is_first()
    if first:
        run.checkpoints.mkdir(exist_ok=True)
        save_config(config, run.config_file)
        if begun.corpus.tokenizer:
            begun.corpus.tokenizer.save(run.path)
    metrics, dashboards = (run.metrics_file, Dashboards(config, run.path, progress)) if first else (None, None)
    with (
        contextlib.closing(Writer(run.checkpoints, config.checkpoint.keep, uploads.in_use)) as writer,
        contextlib.closing(Reporter(metrics, progress.step, headless, dashboards)) as reporter,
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
                (diloco.work if config.diloco.enabled else Loop.advance)(loop)
            except Stopped as stop:
                stopped = stop
            writer.wait()
            if not stopped:
                model = loop.for_one_process()
                hosts.from_first(lambda: str(export(model, run.export)))
        reporter.close()
        if first and not stopped:
            write_report(run.path)
        seconds = AFTER_SIGTERM if stopped and signal.SIGINT not in loop.signals else math.inf
        hosts.from_first(lambda: _upload_last(config, run, uploads, None if stopped else progress.step, seconds))
    if progress.skipped_steps:
        log.info("%d steps were skipped, as their gradients were not finite", progress.skipped_steps)
    if stopped:
        raise stopped


def _complete(config: Config, run: RunFolder, step: int, uploads: Uploads) -> None:
    """What a finished run may have been killed before."""
    # An export of another step that is newer than the final checkpoint is one that the user packed.
    finished = (run.checkpoints / str(step)).stat().st_mtime
    packed = describe(run.export)["step"] if is_export(run.export) else None
    if packed is None or (packed != step and run.export.stat().st_mtime < finished):
        log.info("Exporting the final model, which was missing from %s", run.export)
        export(load_model(run.path, checkpoint="final"), run.export)
        packed = step
    if not (report := run.path / page.FILE).exists() or report.stat().st_mtime < finished:
        write_report(run.path)
    _upload_last(config, run, uploads, packed, math.inf)


def _upload_last(config: Config, run: RunFolder, uploads: Uploads, exported: int | None, seconds: float) -> None:
    if steps := saved_steps(run.checkpoints):
        uploads.checkpoint(steps[-1])
    if exported and (not config.diloco.enabled or diloco.led(read_progress(run.checkpoints, steps[-1]))):
        uploads.export(exported)
    uploads.finish(seconds)


def _require_agreement(config: Config, run: RunFolder) -> None:
    """Processes with different settings would wait for each other for ever, and so would different folders."""
    if jax.process_count() == 1:
        return
    settings = hosts.from_each(lambda: asdict(config))
    if differing := [name for name in settings[0] if any(other[name] != settings[0][name] for other in settings)]:
        raise UserError(f"the processes differ in {', '.join(differing)}: give them all the same command and files")
    sign = run.path / hosts.from_first(lambda: f".{uuid.uuid4().hex}.tmp")
    hosts.from_first(sign.touch)
    seen = hosts.from_each(sign.exists)
    hosts.from_first(sign.unlink)
    if not all(seen):
        raise UserError(f"process {seen.index(False)} does not see {run.path}: give a --workdir that all hosts share")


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

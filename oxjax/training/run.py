"""A whole run: the folder, a fresh or restored state, the loop, the export and the uploads."""

import contextlib
import logging
import math
import signal
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import jax

from oxjax import console, hosts, runtime
from oxjax.checkpoint import Writer
from oxjax.config.loading import save_config
from oxjax.config.schema import RESUMING, Config
from oxjax.config.values import build, convert
from oxjax.errors import Stopped, UserError, is_out_of_memory
from oxjax.evaluation import Evaluation
from oxjax.exports.folder import export
from oxjax.run_folder import RunFolder
from oxjax.sharding import chosen_devices
from oxjax.store import require_token
from oxjax.training.clock import Clock
from oxjax.training.dashboards import Dashboards, require_extras
from oxjax.training.finishing import complete, upload_last, write_report
from oxjax.training.loop import Loop
from oxjax.training.reporting import Reporter
from oxjax.training.resume import require_agreement
from oxjax.training.starting import Start, start
from oxjax.training.stopping import stop_requests
from oxjax.training.uploads import Uploads

AFTER_SIGTERM = 120  # Seconds for the uploads. A scheduler is waiting, and will not for long.
log = logging.getLogger(__name__)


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
    clock, config = Clock(), build(Config, asdict(config))  # Checks a config that was put together in Python.
    resume = convert(RESUMING, resume, "resume")
    if not config.workdir:
        raise UserError("workdir is not set: name a folder for the run")
    run = RunFolder(Path(config.workdir).expanduser())
    hosts.connect()
    with console.messages(as_json=headless), _advice(config), contextlib.ExitStack() as stack:
        runtime.start()
        stack.enter_context(console.muted(not hosts.is_first()))
        hosts.avoid_cached_programs()
        hosts.from_first(lambda: bool((config.hub.push or config.diloco.on_hub) and require_token()))
        hosts.from_first(lambda: require_extras(config.log))
        devices = chosen_devices(config.mesh)
        hosts.from_first(lambda: stack.enter_context(run.locked()))
        require_agreement(config, run)
        ours = next((device for device in devices if device.process_index == jax.process_index()), None)
        stack.enter_context(jax.default_device(ours))  # JAX claims most of the memory of any GPU that it touches.

        with runtime.few_collections():
            begun = start(config, devices, run, resume)
        progress, first = begun.progress, begun.progress.step
        clock.carry_on_from(progress.seconds)
        uploads = stack.enter_context(contextlib.closing(Uploads(config.hub, run)))
        hosts.from_first(lambda: uploads.start(progress if config.checkpoint_repo else None))
        if begun.step_fn:
            _train(begun, run, uploads, clock, headless)
        else:
            hosts.from_first(lambda: complete(run, progress, uploads))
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
                hosts.from_first(lambda: str(export(model, run.export)))
        reporter.close()
        if first and progress.records:
            write_report(run.path)
        seconds = AFTER_SIGTERM if stopped and signal.SIGINT not in loop.signals else math.inf
        exported = progress.step if progress.publishes and not stopped else None
        hosts.from_first(lambda: upload_last(run, uploads, exported, seconds))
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

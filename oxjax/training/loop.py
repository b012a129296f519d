"""The training loop: a step, and then whichever of the periodic actions are due.

Batches for the mesh, of which each process reads only the rows that its own devices hold.

SIGTERM, a hang-up and Ctrl-C as requests to stop at the next step.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from oxjax.data.corpus import Corpus
from oxjax.data.dataset import Batch, ConcatDataset
from oxjax.data.loader import training_batches
from oxjax.errors import Stopped, UserError
from oxjax.formats.hub_sync import Uploads
from oxjax.hardware.fitting import Step
from oxjax.model.trained import TrainedModel
from oxjax.reporting import records as observing
from oxjax.reporting.records import Reporter
from oxjax.runtime import distributed
from oxjax.runtime.launch import STOP_SIGNALS
from oxjax.storage import checkpoint
from oxjax.storage.checkpoint import Progress
from oxjax.training.optimizer import decay_start, phase_of, rate_factor
from oxjax.training.plan import Plan
from oxjax.training.schedule import Clock, leave_bags, phases
from oxjax.training.step import TrainState, batch_sharding, named


@contextlib.contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yields the signals that have come. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    ours = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {n: signal.signal(n, note) for n in ours if signal.getsignal(n) not in (signal.SIG_IGN, None)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def feed(plan: Plan, rows: ConcatDataset, progress: Progress) -> Generator[Batch, None, None]:
    """Yields batches endlessly, from the position and with the bags of `progress`.

    While the caller trains on one batch, a thread expands the next to bags and copies it to the devices. It takes a
    thread because on a GPU the call of a step returns only once most of its kernels have been launched. An error in
    preparing a batch is raised when that batch is asked for, and not before.
    """
    sharding, count = batch_sharding(plan.mesh), plan.shape[1]
    held = [range(count)[index[1]] for index in sharding.addressable_devices_indices_map(plan.shape).values() if index]
    share = slice(min(some.start for some in held), max(some.stop for some in held))

    def place(ours: np.ndarray) -> jax.Array:
        def part(index: tuple[slice, ...] | None) -> np.ndarray:
            some = range(count)[index[1] if index else slice(None)]
            return ours[:, some.start - share.start : some.stop - share.start]

        return jax.make_array_from_callback((len(ours), count, *ours.shape[2:]), sharding, part)

    reading = plan.config.data, plan.shape, progress.bag_size, progress.rows, share, plan.config.diloco.share
    with contextlib.closing(training_batches(rows, *reading)) as batches, ThreadPoolExecutor(1) as thread:

        def prepare() -> Batch:
            return jax.tree.map(place, next(batches).as_bags(plan.config.tst.bag_size))

        upcoming = None
        while True:
            batch = upcoming.result() if upcoming else prepare()
            if plan.config.data.prefetch:
                upcoming = thread.submit(prepare)
            yield batch


MAX_BAD_STEPS = 10
log = logging.getLogger(__name__)


class Periodic(NamedTuple):
    due: Callable[[], bool]
    act: Callable[[], None]


@dataclass
class Loop:
    plan: Plan
    corpus: Corpus
    state: TrainState
    progress: checkpoint.Progress
    step_fn: Future[Step]
    workdir: Path
    reporter: Reporter
    writer: checkpoint.Writer
    uploads: Uploads
    clock: Clock
    signals: Sequence[int] = ()  # That have asked this process to stop.
    damping: Callable[[int], float] = lambda step: 1.0  # Multiplies the schedule's factor.
    bad_steps: int = 0  # In a row.

    def __post_init__(self) -> None:
        config = self.plan.config
        self.saved_step, self._saved_at = self.progress.step, self.clock.seconds
        self.periodic = {
            "eval": Periodic(lambda: self._due(config.eval.every), self.validate),
            "sample": Periodic(lambda: self._due(config.sample.every) and not self.bad_steps, self.sample),
            "checkpoint": Periodic(self._save_is_due, self.save),
            "push": Periodic(self._push_is_due, lambda: self.uploads.model(self.trained())),
        }

    def compile(self) -> None:
        """The evaluation, while the step is compiling, and then waits for that."""
        distributed.from_each(lambda: None)  # The evaluation runs too, and its collectives want every process there.
        if self.plan.config.compile.precompile:
            observing.validation(self.plan, self.trained(), self.corpus.held_out, min(len(self.corpus.held_out), 1))
        self.step_fn.result()

    def advance(self, until: float = math.inf) -> None:
        """To step `until`, or else to the end, which a time limit may move on the way."""
        config, progress = self.plan.config, self.progress

        def bag_size() -> int | None:
            done = progress.step >= min(until, progress.total_steps)
            return None if done else phases(config.tst, progress)[0].bag_size

        while size := bag_size():
            # Checkpoints record the bag size together with the state, so this happens once across any resume.
            if progress.bag_size > size:
                log.info("Step %d: switching from bags of %d to single tokens", progress.step, progress.bag_size)
                self.state = leave_bags(config.tst, self.plan.model.weights, self.state, progress.bag_size)
            progress.bag_size = size
            with contextlib.closing(feed(self.plan, self.corpus.train, progress)) as batches:
                while bag_size() == size:
                    self.check_stop()
                    self._step(batches)
                    for action in self.periodic.values():
                        if action.due():
                            action.act()

    def check_stop(self) -> None:
        """If any process has been asked to stop, all save this step and raise."""
        self.writer.check()
        if distributed.numbers(len(self.signals) + self.reporter.unread).any():
            self.save_if_new()
            raise Stopped(self.saved_step)

    def _due(self, every: int) -> bool:
        return self.progress.step == self.progress.total_steps or (every > 0 and self.progress.step % every == 0)

    def _push_is_due(self) -> bool:
        hub, progress = self.plan.config.hub, self.progress  # The final model goes up once it is in export/.
        return hub.push and self._due(hub.model_every) and progress.step < progress.total_steps and not self.bad_steps

    def _save_is_due(self) -> bool:
        cfg, hub, progress = self.plan.config.checkpoint, self.plan.config.hub, self.progress
        if progress.step in (progress.total_steps, *progress.cpt_steps):
            return True
        if self.bad_steps:  # The weights may be ruined, and must not push the good ones out of the rotation.
            return False
        late = (
            cfg.every_minutes
            and distributed.numbers(self.clock.seconds - self._saved_at >= 60 * cfg.every_minutes).any()
        )
        wanted = self._due(cfg.every) or (hub.push and self._due(hub.checkpoint_every))
        return bool(late) or wanted or progress.step == progress.best_step

    def save(self) -> None:
        self.progress.seconds = self._saved_at = self.clock.seconds
        self.progress.records = self.reporter.sync()  # A checkpoint is never ahead of them, even after a power cut.
        upload = functools.partial(self.uploads.checkpoint, self.progress.step)
        due = self._due(self.plan.config.hub.checkpoint_every)
        self.writer.save(named(self.state), self.progress, then=upload if due else None)
        self.saved_step = self.progress.step

    def save_if_new(self) -> None:
        if self.progress.step != self.saved_step and not self.bad_steps:
            self.save()

    def _step(self, batches: Iterator[Batch]) -> None:
        plan, config, progress, started = self.plan, self.plan.config, self.progress, time.perf_counter()
        try:
            batch = next(batches)
        except UserError:  # A bad token deep in a large file: keep the steps made so far.
            if jax.process_count() == 1:  # The others are in the step already.
                self.save_if_new()
            raise
        factor = rate_factor(config.schedule, progress.step, progress.total_steps) * self.damping(progress.step)
        was_decaying, phase = self._decaying, phase_of(config.schedule, progress.step, progress.total_steps)
        self.state, arrays = self.step_fn.result()(self.state, batch, factor)
        arrays = jax.device_get(arrays)
        tokens_by_expert, metrics = arrays.pop("load", {}), {name: float(x) for name, x in arrays.items()}
        seconds = time.perf_counter() - started
        progress.step += 1
        rows = plan.rows_per_step * progress.bag_size
        progress.rows += rows
        progress.tokens += rows * config.train.seq_len
        progress.validation = None
        if config.train.max_minutes:
            self._fit_length(60 * config.train.max_minutes)
        if config.checkpoint.cpt and self._decaying and not was_decaying:
            progress.cpt_steps = (*progress.cpt_steps, progress.step)
        self._watch(metrics)

        load = observing.expert_load(tokens_by_expert)
        record = {"step": progress.step, "loss": metrics["loss"], **metrics, "phase": phase}
        record |= observing.step_figures(plan, progress, len(self.corpus.train), factor, seconds, load)
        self.reporter.progress(record, seconds, progress.total_steps)
        if (progress.step - 1) % config.log.every == 0 or progress.step == progress.total_steps:
            self.reporter.record(record)
        if load and self._due(config.eval.every):
            self.reporter.record({"step": progress.step, "expert_load": load})
        ruined = progress.step == progress.total_steps and self.bad_steps and not math.isfinite(metrics["loss"])
        if ruined or self.bad_steps == MAX_BAD_STEPS:
            kept = f"the checkpoint of step {self.saved_step} is intact" if self.saved_step else "nothing was saved yet"
            raise UserError(
                f"{self.bad_steps} steps in a row were not finite, and {kept}: repeat the command with lower learning "
                "rates (--config.optim.adamw_lr and muon_lr), a longer warm-up, or --dtype float32"
            )

    @property
    def _decaying(self) -> bool:
        return self.progress.step >= decay_start(self.plan.config.schedule, self.progress.total_steps)

    def _fit_length(self, budget: float) -> None:
        """Moves the end, and with it the decay, to where the time will be up."""
        plan, progress = self.plan, self.progress
        rows = observing.validation_rows(plan.config, self.corpus.held_out)
        last_validation = rows / plan.rows_per_step / 3  # In steps, which also go backward.
        fitted = self.clock.last_step(progress.step, budget, last_validation + 1) or progress.total_steps
        limit = plan.total_steps(len(self.corpus.train), progress)
        progress.total_steps = max(progress.step, min(int(distributed.numbers(fitted).min()), limit))

    def _watch(self, metrics: dict[str, float]) -> None:
        """The step has already left the weights alone if its gradient was not finite."""
        if math.isfinite(metrics["grad_norm"]):
            self.bad_steps = 0
            return
        self.progress.skipped_steps += 1
        if metrics.get("loss_scale", 1) > 1 and math.isfinite(metrics["loss"]):  # float16 is finding its scale.
            return
        self.bad_steps += 1
        log.warning("Step %d is skipped: its gradient is not finite", self.progress.step)

    def trained(self) -> TrainedModel:
        config = self.plan.config
        model = dataclasses.replace(self.plan.model, remat=False)
        tokenizer, step = self.corpus.tokenizer, self.progress.step
        seq_len, masking = config.train.seq_len, config.data.doc_masking
        return TrainedModel(
            model, self.state.params, tokenizer, seq_len, masking, step, self.workdir, **self.progress.inherited
        )

    def for_one_process(self) -> TrainedModel:
        """With weights that the first process can use alone. All processes call this."""
        model = self.trained()
        return (
            dataclasses.replace(model, params=distributed.gathered(model.params)) if jax.process_count() > 1 else model
        )

    def validate(self) -> None:
        progress, rows = self.progress, self.corpus.held_out
        count = observing.validation_rows(self.plan.config, rows)
        if (result := observing.validation(self.plan, self.trained(), rows, count)) is None:
            return
        progress.validation = dataclasses.asdict(result)
        if result.loss < (math.inf if progress.best_loss is None else progress.best_loss):
            progress.best_step, progress.best_loss = progress.step, result.loss
        self.reporter.record({"step": progress.step} | {f"val_{name}": x for name, x in progress.validation.items()})

    def sample(self) -> None:
        config = self.plan.config
        if config.sample.max_tokens and self.corpus.tokenizer:
            text = distributed.from_first(functools.partial(observing.sample, config, self.for_one_process()))
            self.reporter.record({"step": self.progress.step, "prompt": config.sample.prompt, "sample": text})

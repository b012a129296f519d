"""The training loop: a step, and then whichever of the periodic actions are due."""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax

from oxjax import checkpoint
from oxjax.data.batch import Batch
from oxjax.data.corpus import Corpus
from oxjax.data.loader import training_batches
from oxjax.errors import UserError
from oxjax.evaluation import Evaluation, score
from oxjax.generation import generate
from oxjax.optim.schedule import decay_start, rate_factor
from oxjax.trained import TrainedModel
from oxjax.training.compiling import Step, step_for
from oxjax.training.phases import leave_bags, phases
from oxjax.training.plan import Plan
from oxjax.training.reporting import Reporter
from oxjax.training.state import TrainState, named

MAX_BAD_STEPS = 10
log = logging.getLogger(__name__)


@dataclass
class Loop:
    plan: Plan
    corpus: Corpus
    state: TrainState
    progress: checkpoint.Progress
    reporter: Reporter
    writer: checkpoint.Writer
    bad_steps: int = 0  # In a row.

    @functools.cached_property
    def step_fn(self) -> Step:
        return step_for(self.plan)

    def precompile(self) -> None:
        """The compiler mostly uses one core, so the step and the evaluation compile side by side."""
        with ThreadPoolExecutor(1) as pool:
            evaluation = pool.submit(self._score, min(1, len(self.corpus.held_out)))
            _ = self.step_fn, evaluation.result()

    def advance(self, until: int) -> None:
        config, progress = self.plan.config, self.progress
        _ = self.step_fn  # Compiled here, so that no step's time includes it.
        for phase in phases(config.tst, progress):
            if progress.step >= until:
                return
            # Checkpoints record the bag size together with the state, so this happens once across any resume.
            if progress.bag_size > phase.bag_size:
                log.info("Step %d: switching from bags of %d to single tokens", progress.step, progress.bag_size)
                self.state = leave_bags(config.tst, self.state, progress.bag_size)
            progress.bag_size = phase.bag_size
            reading = config.data, self.plan.shape, self.trained().separator, phase.bag_size, progress.rows
            with contextlib.closing(training_batches(self.corpus.train, *reading)) as batches:
                self._run(batches, min(until, phase.until))

    def _run(self, batches: Iterator[Batch], until: int) -> None:
        config, progress, saved = self.plan.config, self.progress, self.progress.step

        def due(every: int) -> bool:
            return progress.step == progress.total_steps or (every > 0 and progress.step % every == 0)

        while progress.step < until:
            started = time.perf_counter()
            try:
                batch = next(batches).as_bags(config.tst.bag_size)
            except UserError:  # A bad token deep in a large file: keep the steps made so far.
                if progress.step > saved:
                    self.writer.save(named(self.state), progress)
                raise
            self._step(batch, started)
            if due(config.eval.every):
                self.validate()
            if due(config.sample.every):
                self.sample()
            if config.checkpoint.cpt and progress.step == decay_start(config.schedule, progress.total_steps):
                progress.cpt_steps = (*progress.cpt_steps, progress.step)
            if due(config.checkpoint.every) or progress.step in (progress.best_step, *progress.cpt_steps):
                self.writer.save(named(self.state), progress)
                saved = progress.step

    def _step(self, batch: Batch, started: float) -> None:
        plan, config, progress = self.plan, self.plan.config, self.progress
        factor = rate_factor(config.schedule, progress.step, progress.total_steps)
        self.state, arrays = self.step_fn(self.state, batch, factor)
        metrics = {name: float(x) for name, x in jax.device_get(arrays).items()}
        seconds = time.perf_counter() - started
        progress.step += 1
        rows = plan.rows_per_step * progress.bag_size
        progress.rows += rows
        progress.tokens += rows * config.train.seq_len
        progress.validation = None

        record = {"step": progress.step, "loss": metrics["loss"], **metrics}
        record["learning_rate"] = factor * config.optim.adamw_lr
        if config.optim.name == "muon":
            record["muon_learning_rate"] = factor * config.optim.muon_rate
        record["epoch"] = progress.rows / len(self.corpus.train)
        record["tokens"] = progress.tokens
        record["it/s"] = rows / seconds
        record["tokens_per_second"] = rows * config.train.seq_len / seconds
        if config.tst.bag_size > 1:
            record["bag_size"] = progress.bag_size
        self.reporter.progress(record, seconds)
        if (progress.step - 1) % config.log.every == 0 or progress.step == progress.total_steps:
            self.reporter.record(record)
        self._watch(metrics)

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
        if self.bad_steps == MAX_BAD_STEPS:
            raise UserError(
                f"{MAX_BAD_STEPS} steps in a row were not finite: lower the learning rates, or use --dtype float32"
            )

    def trained(self) -> TrainedModel:
        config = self.plan.config
        model = dataclasses.replace(self.plan.model, remat=False)
        tokenizer, step = self.corpus.tokenizer, self.progress.step
        return TrainedModel(model, self.state.params, tokenizer, config.train.seq_len, config.data.doc_masking, step)

    def _score(self, count: int) -> Evaluation | None:
        """On `count` rows, spread evenly over the held-out split."""
        rows = self.corpus.held_out
        with jax.set_mesh(self.plan.mesh):
            chosen = [i * len(rows) // count for i in range(count)]
            return score(self.trained(), rows, chosen, self.plan.shape[1], self.plan.config.loss)

    def validate(self) -> None:
        rows, progress = self.corpus.held_out, self.progress
        result = self._score(min(len(rows), -(-(self.plan.config.eval.max_tokens or rows.tokens) // rows.seq_len)))
        if result is None:
            return
        progress.validation = dataclasses.asdict(result)
        if result.loss < (math.inf if progress.best_loss is None else progress.best_loss):
            progress.best_step, progress.best_loss = progress.step, result.loss
        self.reporter.record({"step": progress.step} | {f"val_{name}": x for name, x in progress.validation.items()})

    def sample(self) -> None:
        cfg, model = self.plan.config.sample, self.trained()
        if not cfg.max_tokens or not model.tokenizer:
            return
        # Decoding reads one token at a time, which is no work for a kernel.
        model = dataclasses.replace(model, model=dataclasses.replace(model.model, kernels=()))
        settings: dict = {"max_tokens": cfg.max_tokens, "top_k": cfg.top_k, "seed": self.plan.config.train.seed}
        text = "".join(generate(model, cfg.prompt, temperature=cfg.temperature, top_p=1, **settings))
        self.reporter.record({"step": self.progress.step, "prompt": cfg.prompt, "sample": text})

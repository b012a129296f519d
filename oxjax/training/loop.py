"""The training loop: a step, and then whichever of the periodic actions are due."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import numpy as np

from oxjax import checkpoint
from oxjax.data.batch import Batch
from oxjax.data.corpus import Corpus
from oxjax.errors import UserError
from oxjax.evaluation import score
from oxjax.generation import generate
from oxjax.optim.schedule import rate_factor
from oxjax.trained import TrainedModel
from oxjax.training.plan import Plan
from oxjax.training.reporting import Reporter
from oxjax.training.state import TrainState, named

MAX_BAD_STEPS = 10
log = logging.getLogger(__name__)


@dataclass
class Loop:
    plan: Plan
    corpus: Corpus
    step_fn: Callable[..., tuple[TrainState, dict[str, jax.Array]]]
    batches: Iterator[Batch]
    state: TrainState
    progress: checkpoint.Progress
    reporter: Reporter
    writer: checkpoint.Writer
    bad_steps: int = 0  # In a row.

    def advance(self, until: int) -> None:
        config, progress, saved = self.plan.config, self.progress, self.progress.step

        def due(every: int) -> bool:
            return progress.step == progress.total_steps or (every > 0 and progress.step % every == 0)

        while progress.step < until:
            started = time.perf_counter()
            try:
                batch = next(self.batches)
            except UserError:  # A bad token deep in a large file: keep the steps made so far.
                if progress.step > saved:
                    self.writer.save(named(self.state), progress)
                raise
            self.step(batch, started)
            if due(config.eval.every):
                self.validate()
            if due(config.sample.every):
                self.sample()
            if due(config.checkpoint.every) or progress.best_step == progress.step:
                self.writer.save(named(self.state), progress)
                saved = progress.step

    def step(self, batch: Batch, started: float) -> None:
        plan, config, progress = self.plan, self.plan.config, self.progress
        factor = rate_factor(config.schedule, progress.step, progress.total_steps)
        self.state, arrays = self.step_fn(self.state, batch, factor)
        metrics = {name: float(x) for name, x in jax.device_get(arrays).items()}
        seconds = time.perf_counter() - started
        progress.step += 1
        progress.rows += plan.rows_per_step
        progress.validation = None

        record = {"step": progress.step, "loss": metrics["loss"], **metrics}
        record["learning_rate"] = factor * config.optim.adamw_lr
        if config.optim.name == "muon":
            record["muon_learning_rate"] = factor * config.optim.muon_rate
        record["epoch"] = progress.rows / len(self.corpus.train)
        record["tokens"] = progress.rows * config.train.seq_len
        record["it/s"] = plan.rows_per_step / seconds
        record["tokens_per_second"] = plan.tokens_per_step / seconds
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

    def validate(self) -> None:
        config, rows, progress = self.plan.config, self.corpus.held_out, self.progress
        count = min(len(rows), -(-(config.eval.max_tokens or rows.tokens) // rows.seq_len))
        chosen = (np.arange(count) * len(rows) // max(count, 1)).tolist()
        with jax.set_mesh(self.plan.mesh):
            result = score(self.trained(), rows, chosen, self.plan.shape[1], config.loss)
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
        model = dataclasses.replace(model, model=dataclasses.replace(model.model, kernels="chunked"))
        settings = {"max_tokens": cfg.max_tokens, "top_k": cfg.top_k, "seed": self.plan.config.train.seed}
        text = "".join(generate(model, cfg.prompt, temperature=cfg.temperature, top_p=1, **settings))
        self.reporter.record({"step": self.progress.step, "prompt": cfg.prompt, "sample": text})

"""What a run records of itself: a step's figures, a validation and a sample."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from oxjax.checkpoint import Progress
from oxjax.config.schema import Config
from oxjax.data.rows import RowSet
from oxjax.evaluation import Evaluation, score
from oxjax.generation import generate
from oxjax.trained import TrainedModel
from oxjax.training.plan import Plan
from oxjax.watching.records import Record

Load = dict[str, list[float]]  # By layer, each expert's tokens as a multiple of an even share.


def step_figures(plan: Plan, progress: Progress, epoch_rows: int, factor: float, seconds: float, load: Load) -> Record:
    """Of the step that has just been counted in `progress`, beyond the metrics that it gave itself."""
    config, rows = plan.config, plan.rows_per_step * progress.bag_size
    record: Record = {"learning_rate": factor * config.optim.adamw_rate}
    if config.optim.name == "muon":
        record["muon_learning_rate"] = factor * config.optim.muon_rate
    record["epoch"] = progress.rows * config.diloco.workers / epoch_rows
    record["tokens"] = progress.tokens
    record["it/s"] = rows / seconds
    record["tokens_per_second"] = rows * config.train.seq_len / seconds
    if config.tst.bag_size > 1:
        record["bag_size"] = progress.bag_size
        record["positions_per_second"] = plan.tokens_per_step / seconds
    if progress.skipped_steps:
        record["skipped_steps"] = progress.skipped_steps
    if load:
        record["expert_load_max"] = max(map(max, load.values()))
        record["expert_load_min"] = min(map(min, load.values()))
    return record


def expert_load(tokens: Mapping[int, np.ndarray]) -> Load:
    return {str(i): np.round(n.astype(float) * n.size / max(n.sum(), 1), 3).tolist() for i, n in tokens.items()}


def validation_rows(config: Config, held_out: RowSet) -> int:
    return min(len(held_out), -(-(config.eval.max_tokens or held_out.tokens) // held_out.seq_len))


def validation(plan: Plan, model: TrainedModel, held_out: RowSet, count: int) -> Evaluation | None:
    """On `count` rows, spread evenly."""
    chosen = [i * len(held_out) // count for i in range(count)]
    with jax.set_mesh(plan.mesh):
        return score(model, held_out, chosen, plan.shape[1], plan.config.loss)


def sample(config: Config, model: TrainedModel) -> str:
    # Decoding reads one token at a time, which is no work for a kernel.
    model = dataclasses.replace(model, model=dataclasses.replace(model.model, kernels=()))
    cfg = config.sample
    settings: dict = {"max_tokens": cfg.max_tokens, "temperature": cfg.temperature, "top_k": cfg.top_k, "top_p": 1}
    return generate(model, cfg.prompt, seed=config.train.seed, **settings)

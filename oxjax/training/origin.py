"""Where a run's first state comes from: random weights, another model's weights, or all of another run's state."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

import jax

from oxjax import checkpoint
from oxjax.config.loading import differences
from oxjax.config.schema import InitConfig
from oxjax.data.corpus import Corpus
from oxjax.errors import UserError
from oxjax.exports.loading import load_model
from oxjax.files import is_export
from oxjax.run_folder import RunFolder
from oxjax.trained import TrainedModel
from oxjax.training.plan import Plan
from oxjax.training.resume import ORDER
from oxjax.training.state import TrainState, from_named, initial_state, named, state_around

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    run: RunFolder
    model: TrainedModel
    progress: checkpoint.Progress | None  # With `init.state`.


def find_origin(cfg: InitConfig) -> Origin | None:
    if cfg.path is None:
        if cfg.state or cfg.checkpoint:
            raise UserError("init.state and init.checkpoint need init.path, the run to start from")
        return None
    run = RunFolder(Path(cfg.path).expanduser())
    if cfg.state and is_export(run.path):
        raise UserError(f"init.state needs a run folder, and {cfg.path} is an export, which holds only weights")
    model = load_model(run.path, checkpoint=cfg.checkpoint)
    return Origin(run, model, run.find(str(model.step)) if cfg.state else None)


def first_progress(origin: Origin | None, plan: Plan, corpus: Corpus) -> checkpoint.Progress:
    """Also checks that the origin fits the plan."""
    fresh = checkpoint.Progress(corpus.fingerprint, corpus.tokenizer.sha256 if corpus.tokenizer else None)
    if origin is None:
        return fresh
    theirs, where = origin.model, f"init.path {origin.run.path}"
    changes = differences(dataclasses.replace(plan.config, model=theirs.model.cfg), plan.config)
    words = "; ".join(f"{name}={old!r}, not {new!r}" for name, (old, new) in changes.items())
    if {k: w.shape for k, w in theirs.params.items()} != {k: w.shape for k, w in plan.model.weights.items()}:
        raise UserError(f"{where} holds another model: {words}")
    if theirs.tokenizer and theirs.tokenizer.sha256 != fresh.tokenizer_sha256:
        raise UserError(f"{where} was trained with another tokenizer: leave out --tokenizer to use that one")
    if changes:
        log.warning("%s was trained with %s", where, words)
    if (old := origin.progress) is None:
        return fresh

    changed = differences(origin.run.config(), plan.config).keys()
    if fixed := sorted(changed & {"optim.name", "optim.skinny_to_adamw"}):
        raise UserError(f"{where} has the optimiser state of another {fixed[0]}: match it, or unset init.state")
    same_order = old.data_fingerprint == fresh.data_fingerprint and not changed & set(ORDER)
    if not same_order:
        log.info("The data differs from that of %s, so it is read from the start", where)
    return dataclasses.replace(
        fresh, step=old.step, rows=old.rows * same_order, tokens=old.tokens, bag_size=old.bag_size
    )


def first_state(origin: Origin | None, plan: Plan) -> TrainState:
    if origin is None:
        return initial_state(plan.model.weights, plan.optimizer, plan.mesh, plan.config.train.seed)
    if origin.progress:
        return restored_state(origin.run, origin.progress.step, plan)
    params = {name: jax.device_put(w, plan.state.params[name].sharding) for name, w in origin.model.params.items()}
    return state_around(params, plan.model.weights, plan.optimizer, plan.mesh)


def restored_state(run: RunFolder, step: int, plan: Plan) -> TrainState:
    return from_named(plan.state, checkpoint.restore(run.checkpoints, step, named(plan.state)))

"""Where a run's first state comes from: random weights, another model's weights, or all of another run's state."""

import dataclasses
import logging
from dataclasses import dataclass

import jax

from oxjax import checkpoint
from oxjax.config.loading import differences
from oxjax.config.model import ModelConfig
from oxjax.config.schema import Config, InitConfig
from oxjax.data.corpus import Corpus
from oxjax.errors import UserError
from oxjax.exports.loading import describe_model, read_model
from oxjax.exports.locating import meant_model
from oxjax.exports.reading import has_tokenizer
from oxjax.exports.tensors import folder_of
from oxjax.run_folder import RunFolder
from oxjax.trained import TrainedModel
from oxjax.training.plan import Plan
from oxjax.training.resume import ORDER
from oxjax.training.state import TrainState, from_named, initial_state, named, state_around

GENTLE_RATE = 1e-3
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    name: str
    model: TrainedModel  # Its weights stay on the host until `first_state`.
    progress: checkpoint.Progress | None  # With `init.state`.

    @property
    def run(self) -> RunFolder:
        if self.model.run is None:
            raise UserError(f"init.state needs a run folder, and {self.name} is an export, which holds only weights")
        return RunFolder(self.model.run)


def find_origin(cfg: InitConfig) -> Origin | None:
    if cfg.path is None:
        if cfg.state or cfg.checkpoint or cfg.architecture:
            raise UserError("init.state, init.checkpoint and init.architecture need init.path, the model to start from")
        return None
    # The first array on a GPU makes JAX claim most of its memory, which the autotuning process still needs.
    origin = Origin(cfg.path, read_model(cfg.path, cfg.checkpoint, on_host=True), None)
    return dataclasses.replace(origin, progress=origin.run.find(str(origin.model.step))) if cfg.state else origin


def adopted(config: Config, model: ModelConfig, carries_tokenizer: bool) -> Config:
    """With the architecture of the origin, or of the run that began from it, if the config asks for that."""
    if not config.init.architecture:
        return config
    tokenizer = config.tokenizer
    if carries_tokenizer and tokenizer.path:
        log.warning("tokenizer.path=%r has no effect, since %s brings its own", tokenizer.path, config.init.path)
        tokenizer = dataclasses.replace(tokenizer, path=None, create=False)
    return dataclasses.replace(config, model=model, tokenizer=tokenizer)


def as_it_would_start(config: Config) -> Config:
    """As `adopted`, for the commands that plan a run or prepare its data, and load no weights."""
    if config.init.path is None:
        return config
    record = describe_model(meant_model(config.init.path))
    folder = folder_of(record.path)
    name = str(folder) if has_tokenizer(folder) else record.vocabulary
    config = adopted(config, record.model, bool(name))
    return dataclasses.replace(
        config, tokenizer=dataclasses.replace(config.tokenizer, path=name or config.tokenizer.path)
    )


def first_progress(origin: Origin | None, plan: Plan, corpus: Corpus) -> checkpoint.Progress:
    """Also checks that the origin fits the plan."""
    fresh = checkpoint.Progress(corpus.fingerprint, corpus.tokenizer.sha256 if corpus.tokenizer else None)
    if origin is None:
        return fresh
    theirs, where = origin.model, f"init.path {origin.name}"
    changes = differences(dataclasses.replace(plan.config, model=theirs.model.cfg), plan.config)
    words = "; ".join(f"{name}={old!r}, not {new!r}" for name, (old, new) in changes.items())
    if {k: w.shape for k, w in theirs.params.items()} != {k: w.shape for k, w in plan.model.weights.items()}:
        raise UserError(f"{where} holds another model ({words}): give it as --from to take its architecture")
    if theirs.tokenizer and theirs.tokenizer.sha256 != fresh.tokenizer_sha256:
        raise UserError(f"{where} was trained with another tokenizer: leave out --tokenizer to use that one")
    if changes:
        log.warning("%s was trained with %s", where, words)
    optim = plan.config.optim
    if theirs.foreign and (rate := max(optim.adamw_rate, optim.muon_rate * (optim.name == "muon"))) > GENTLE_RATE:
        advice = "--config.optim.name=adamw --config.optim.adamw_lr=1e-4"
        log.warning("A learning rate of %g suits random weights, and may undo a model's training: try %s", rate, advice)
    fresh.inherited = theirs.conventions(plan.config.train.seq_len)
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

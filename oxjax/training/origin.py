"""The origin of a new run: the model that `init.path` names, and what the run takes over from it."""

import logging
from dataclasses import dataclass, replace

from oxjax.config.fields import DATA_ORDER, fields_with
from oxjax.config.load import differences
from oxjax.config.model import ModelConfig
from oxjax.config.schema import Config, InitConfig
from oxjax.config_loader import resolve_model
from oxjax.data.corpus import Corpus
from oxjax.errors import UserError
from oxjax.formats.load import describe_model, has_tokenizer, read_model
from oxjax.model.params import trainable_weights
from oxjax.model.trained import TrainedModel
from oxjax.storage.checkpoint import Progress
from oxjax.storage.run_folder import RunFolder
from oxjax.storage.tensors import folder_of
from oxjax.training.plan import Plan

MAX_FINE_TUNING_LR = 1e-3  # A higher learning rate on a pretrained model gets a warning.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    name: str
    model: TrainedModel  # Its weights stay on the host until autotuning is done.
    progress: Progress | None  # Set with `init.state`.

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
    origin = Origin(cfg.path, read_model(cfg.path, cfg.checkpoint, on_host=True), None)
    return replace(origin, progress=origin.run.find(str(origin.model.step))) if cfg.state else origin


def with_architecture(config: Config, model: ModelConfig, carries_tokenizer: bool) -> Config:
    """Under `init.architecture`, takes the origin's model section, and gives way to its tokenizer."""
    if not config.init.architecture:
        return config
    tokenizer = config.tokenizer
    if carries_tokenizer and tokenizer.path:
        log.warning("tokenizer.path=%r has no effect, since %s brings its own", tokenizer.path, config.init.path)
        tokenizer = replace(tokenizer, path=None, create=False)
    return replace(config, model=model, tokenizer=tokenizer)


def as_it_would_start(config: Config) -> Config:
    """Takes the origin's settings without loading its weights, for commands that plan a run or prepare its data."""
    if config.init.path is None:
        return config
    record = describe_model(resolve_model(config.init.path))
    folder = folder_of(record.path)
    name = str(folder) if has_tokenizer(folder) else record.vocabulary
    config = with_architecture(config, record.model, bool(name))
    return replace(config, tokenizer=replace(config.tokenizer, path=name or config.tokenizer.path))


def first_progress(origin: Origin | None, plan: Plan, corpus: Corpus) -> Progress:
    """Returns a new run's position, after checking that its origin fits the plan."""
    fresh = Progress(corpus.fingerprint, corpus.tokenizer.sha256 if corpus.tokenizer else None)
    if origin is None:
        return fresh
    theirs, where = origin.model, f"init.path {origin.name}"
    changes = differences(replace(plan.config, model=theirs.model.cfg), plan.config)
    words = "; ".join(f"{name}={old!r}, not {new!r}" for name, (old, new) in changes.items())
    if {k: w.shape for k, w in theirs.params.items()} != {k: w.shape for k, w in plan.model.weights.items()}:
        raise UserError(f"{where} holds another model ({words}): give it as --from to take its architecture")
    if theirs.tokenizer and theirs.tokenizer.sha256 != fresh.tokenizer_sha256:
        raise UserError(f"{where} was trained with another tokenizer: leave out --tokenizer to use that one")
    if changes:
        log.warning("%s was trained with %s", where, words)
    optim = plan.config.optim
    lr = max(optim.adamw_rate, optim.muon_rate) if optim.name == "muon" else optim.adamw_rate
    if theirs.foreign and lr > MAX_FINE_TUNING_LR:
        advice = "--config.optim.name=adamw --config.optim.adamw_lr=1e-4"
        log.warning("A learning rate of %g suits random weights, and may undo a model's training: try %s", lr, advice)
    fresh.inherited = theirs.conventions(plan.config.train.seq_len)
    if (old := origin.progress) is None:
        return fresh

    saved = origin.run.config()
    if thawed := sorted(plan.trainable.keys() - trainable_weights(plan.model.weights, saved.train.freeze).keys()):
        raise UserError(
            f"{where} froze {thawed[0]}, and has no optimiser state for it: add it to train.freeze, or unset init.state"
        )
    changed = differences(saved, plan.config).keys()
    if fixed := sorted(changed & {"optim.name", "optim.skinny_to_adamw"}):
        raise UserError(f"{where} has the optimiser state of another {fixed[0]}: match it, or unset init.state")
    same_order = old.data_fingerprint == fresh.data_fingerprint and not changed & set(fields_with(Config, DATA_ORDER))
    if not same_order:
        log.info("The data differs from that of %s, so it is read from the start", where)
    return replace(fresh, step=old.step, rows=old.rows if same_order else 0, tokens=old.tokens, bag_size=old.bag_size)

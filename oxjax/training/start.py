"""What a run starts from: nothing, or its newest checkpoint that is whole, here or on the Hub.

Where a run's first state comes from: random weights, another model's weights, or all of another run's state.
"""

import dataclasses
import functools
import logging
import shutil
import uuid
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from oxjax.config.fields import DATA_ORDER, fields_with
from oxjax.config.load import differences, set_by_user, updated, with_absolute_paths
from oxjax.config.model import ModelConfig
from oxjax.config.schema import LENGTHS, Config, InitConfig
from oxjax.data.corpus import Corpus, prepare_corpus, vocab_size_of
from oxjax.data.shards import is_prepared
from oxjax.errors import UserError
from oxjax.formats.load import describe_model, has_tokenizer, read_model
from oxjax.formats.locate import resolve_model
from oxjax.hardware.fitting import Step, require_fit, start_compiling
from oxjax.model.sharding import ways
from oxjax.model.trained import TrainedModel
from oxjax.reporting.summary import banner, size_in_words
from oxjax.runtime import devices as runtime
from oxjax.runtime import distributed
from oxjax.runtime.autotune import Purpose
from oxjax.storage import checkpoint
from oxjax.storage.checkpoint import Damaged, Progress
from oxjax.storage.run_folder import RunFolder, load_tokenizer
from oxjax.storage.tensors import folder_of
from oxjax.tokenizer import Tokenizer
from oxjax.training import plan as micro_batch
from oxjax.training.plan import Plan, lay_out, make_plan, with_global_batch, with_likely_kernels
from oxjax.training.resume import AFRESH, candidates, download, require_same_run, with_saved_settings
from oxjax.training.step import TrainState, from_named, initial_state, named, state_around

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
    record = describe_model(resolve_model(config.init.path))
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
    same_order = old.data_fingerprint == fresh.data_fingerprint and not changed & set(fields_with(Config, DATA_ORDER))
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


@dataclass(frozen=True)
class Start:
    plan: Plan
    corpus: Corpus
    state: TrainState
    progress: Progress
    step_fn: Future[Step] | None  # None if the run is finished.


def start(config: Config, devices: list[jax.Device], run: RunFolder, resume: str) -> Start:
    damaged: list[int] = []
    problem = None
    for step, on_hub in distributed.from_first(lambda: candidates(config, run, resume)):
        source = RunFolder(run.path / ".download") if on_hub else run
        try:
            if on_hub:
                step = distributed.from_first(functools.partial(download, config, source))
            found = _resume(config, devices, source, step, f"{config.hub.repo} on the Hub" if on_hub else None)
            distributed.from_first(functools.partial(run.rewind, source, step, damaged))
            return found
        except Damaged as error:
            log.warning("Passed over: %s", error.what)
            damaged += [] if on_hub else [step]
            problem = error.what
        finally:
            if on_hub and distributed.is_first():
                shutil.rmtree(source.path, ignore_errors=True)
    if problem:
        raise UserError(f"{problem}, and there is no earlier one to continue from: {AFRESH}")
    return _begin(config, devices, run)


def _begin(config: Config, devices: list[jax.Device], run: RunFolder) -> Start:
    if origin := find_origin(config.init):
        config = adopted(config, origin.model.model.cfg, origin.model.tokenizer is not None)
    tokenizer = origin.model.tokenizer if origin else None
    if micro_batch.memory_limit(devices) and (vocab_size := _expected_vocab_size(config, tokenizer)):
        _require_fit(config, vocab_size, devices)
    corpus = _corpus(config, tokenizer)
    plan = _fitting_plan(with_absolute_paths(config), corpus.vocab_size, devices, "train")
    corpus.require_step(plan.rows_per_step)
    progress = first_progress(origin, plan, corpus)
    progress.run_id = distributed.from_first(lambda: uuid.uuid4().hex)
    progress.row_shards, progress.lengths = ways("batch", plan.mesh), _lengths(plan)
    progress.total_steps = plan.total_steps(len(corpus.train), progress)
    if progress.total_steps <= progress.step:
        raise UserError(f"init.path {config.init.path} is already at step {progress.step}: give a larger --max-steps")
    where = f", starting from {plan.config.init.path} at step {progress.step:,}" if origin else ""
    log.info("%s", banner(plan, corpus, progress, f"{run.path}{where}"))
    if plan.device.platform == "cpu" and (needed := plan.memory_estimate()) > (present := runtime.memory_size()):
        sizes = size_in_words(needed), size_in_words(present)  # The system will give no warning: it kills.
        log.warning("The run may need %s, and this machine has %s. If it is killed, %s", *sizes, runtime.LESS_MEMORY)
    distributed.from_first(lambda: run.rewind(run, 0))
    step_fn = start_compiling(plan)
    return Start(plan, corpus, first_state(origin, plan), progress, step_fn)


def _resume(config: Config, devices: list[jax.Device], source: RunFolder, step: int, hub: str | None) -> Start:
    progress, workdir = checkpoint.read_progress(source.checkpoints, step), config.workdir
    saved = source.config()
    # The run has a copy of its tokenizer, so the original files are read only if the user names them again.
    unnamed = dict.fromkeys({"tokenizer.path", "tokenizer.chat_template"} - set_by_user(config))
    config = with_saved_settings(config, saved, hub)
    config = config if config.init.path else replace(config, init=saved.init)
    config = adopted(config, saved.model, saved.tokenizer.path is None)
    config = with_global_batch(config, progress.row_shards)
    if micro_batch.memory_limit(devices) and step < progress.total_steps and saved.model.vocab_size:
        _require_fit(config, saved.model.vocab_size, devices)
    corpus = _corpus(updated(config, unnamed), load_tokenizer(source.path, progress.tokenizer_sha256))
    plan = lay_out(with_absolute_paths(config), corpus.vocab_size, devices)
    changes = require_same_run(source, plan.config, corpus, progress, hub)
    total = _length(plan, corpus, progress)
    if total <= step < progress.total_steps:
        raise UserError(f"{hub or workdir} is at step {step} already: give a --max-steps beyond that")
    if step >= total:
        if changes := {name: change for name, change in changes.items() if not name.startswith("hub.")}:
            log.warning("The run is finished, so the new %s had no effect", ", ".join(changes))
        return Start(plan, corpus, restored_state(source, step, plan), progress, None)  # Damage would show.

    progress.total_steps, progress.lengths = total, _lengths(plan)
    plan = _fitting_plan(plan.config, corpus.vocab_size, devices, "resume")
    state = restored_state(source, step, plan)
    log.info("%s", banner(plan, corpus, progress, f"{workdir}, resuming at step {step:,}" + f" from {hub}" * bool(hub)))
    for name, (old, new) in changes.items():
        log.info("%s changes from %r to %r", name, old, new)
    return Start(plan, corpus, state, progress, start_compiling(plan))


def _expected_vocab_size(config: Config, inherited: Tokenizer | None) -> int | None:
    """Returns the size of the vocabulary without reading any data, or None if prepared shards will settle it."""
    cfg = config.tokenizer
    if config.model.vocab_size:
        return config.model.vocab_size
    if cfg.path and (not cfg.create or Path(cfg.path).expanduser().exists()):
        return distributed.from_first(lambda: Tokenizer.load(str(cfg.path)).vocab_size)
    if not inherited and distributed.from_first(
        lambda: any(is_prepared(Path(p).expanduser()) for p in config.data.paths)
    ):
        return None
    return vocab_size_of(config, inherited)


def _require_fit(config: Config, vocab_size: int, devices: list[jax.Device]) -> None:
    require_fit(with_likely_kernels(lay_out(config, vocab_size, devices)))


def _fitting_plan(config: Config, vocab_size: int, devices: list[jax.Device], purpose: Purpose) -> Plan:
    """Checks the fit before autotuning, which is slow, and again with the kernels that it has chosen."""
    if micro_batch.memory_limit(devices):
        _require_fit(config, vocab_size, devices)
    plan = make_plan(config, vocab_size, devices, purpose)
    require_fit(plan)
    return plan


def _lengths(plan: Plan) -> dict[str, float | None]:
    return {name: getattr(plan.config.train, name) for name in LENGTHS}


def _length(plan: Plan, corpus: Corpus, progress: Progress) -> int:
    train, planned = plan.config.train, plan.total_steps(len(corpus.train), progress)
    if train.max_minutes:
        changed = progress.lengths != _lengths(plan)
        return planned if changed and progress.seconds < 60 * train.max_minutes else min(planned, progress.total_steps)
    # With bags, the length worked out anew may be a step off the one that the schedule has followed so far.
    close = train.max_steps != planned and abs(planned - progress.total_steps) < plan.config.tst.bag_size
    return progress.total_steps if close else planned


def _corpus(config: Config, tokenizer: Tokenizer | None) -> Corpus:
    """The first process goes ahead, so that those which share its cache find the work done."""
    prepare = functools.cache(lambda: prepare_corpus(config, tokenizer))
    distributed.from_first(lambda: prepare().fingerprint)
    if len(set(distributed.from_each(lambda: prepare().fingerprint))) > 1:
        raise UserError("the processes find different data under the same names: give every host the same files")
    return prepare()

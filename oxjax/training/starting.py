"""What a run starts from: nothing, or its newest checkpoint that is whole, here or on the Hub."""

import functools
import logging
import shutil
import uuid
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from oxjax import checkpoint, hosts, runtime
from oxjax.checkpoint import Damaged, Progress
from oxjax.config.paths import with_absolute_paths
from oxjax.config.schema import LENGTHS, Config
from oxjax.data.corpus import Corpus, prepare_corpus, vocab_size_of
from oxjax.data.shards import is_prepared
from oxjax.errors import UserError
from oxjax.run_folder import RunFolder, load_tokenizer
from oxjax.sharding import ways
from oxjax.tokenizer import Tokenizer
from oxjax.training import micro_batch
from oxjax.training.banner import banner
from oxjax.training.candidates import candidates, download
from oxjax.training.compiling import Step, start_compiling
from oxjax.training.fitting import require_fit
from oxjax.training.kernel_choice import Purpose
from oxjax.training.origin import adopted, find_origin, first_progress, first_state, restored_state
from oxjax.training.plan import Plan, lay_out, make_plan, with_global_batch, with_likely_kernels
from oxjax.training.resume import AFRESH, require_same_run
from oxjax.training.state import TrainState
from oxjax.training.summary import size_in_words

log = logging.getLogger(__name__)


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
    for step, on_hub in hosts.from_first(lambda: candidates(config, run, resume)):
        source = RunFolder(run.path / ".download") if on_hub else run
        try:
            if on_hub:
                step = hosts.from_first(functools.partial(download, config, source))
            found = _resume(config, devices, source, step, f"{config.hub.repo} on the Hub" if on_hub else None)
            hosts.from_first(functools.partial(run.rewind, source, step, damaged))
            return found
        except Damaged as error:
            log.warning("Passed over: %s", error.what)
            damaged += [] if on_hub else [step]
            problem = error.what
        finally:
            if on_hub and hosts.is_first():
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
    progress.run_id = hosts.from_first(lambda: uuid.uuid4().hex)
    progress.row_shards, progress.lengths = ways("batch", plan.mesh), _lengths(plan)
    progress.total_steps = plan.total_steps(len(corpus.train), progress)
    if progress.total_steps <= progress.step:
        raise UserError(f"init.path {config.init.path} is already at step {progress.step}: give a larger --max-steps")
    where = f", starting from {plan.config.init.path} at step {progress.step:,}" if origin else ""
    log.info("%s", banner(plan, corpus, progress, f"{run.path}{where}"))
    if plan.device.platform == "cpu" and (needed := plan.memory_estimate()) > (present := runtime.memory_size()):
        sizes = size_in_words(needed), size_in_words(present)  # The system will give no warning: it kills.
        log.warning("The run may need %s, and this machine has %s. If it is killed, %s", *sizes, runtime.LESS_MEMORY)
    hosts.from_first(lambda: run.rewind(run, 0))
    step_fn = start_compiling(plan)
    return Start(plan, corpus, first_state(origin, plan), progress, step_fn)


def _resume(config: Config, devices: list[jax.Device], source: RunFolder, step: int, hub: str | None) -> Start:
    progress, workdir = checkpoint.read_progress(source.checkpoints, step), config.workdir
    saved = source.config()
    config = config if config.init.path else replace(config, init=saved.init)
    config = adopted(config, saved.model, saved.tokenizer.path is None)
    config = with_global_batch(config, progress.row_shards)
    if micro_batch.memory_limit(devices) and step < progress.total_steps and saved.model.vocab_size:
        _require_fit(config, saved.model.vocab_size, devices)
    corpus = _corpus(config, load_tokenizer(source.path, progress.tokenizer_sha256))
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
        return hosts.from_first(lambda: Tokenizer.load(str(cfg.path)).vocab_size)
    if not inherited and hosts.from_first(lambda: any(is_prepared(Path(p).expanduser()) for p in config.data.paths)):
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
    hosts.from_first(lambda: prepare().fingerprint)
    if len(set(hosts.from_each(lambda: prepare().fingerprint))) > 1:
        raise UserError("the processes find different data under the same names: give every host the same files")
    return prepare()

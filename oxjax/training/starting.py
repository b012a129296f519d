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
from oxjax.config.schema import LENGTHS, Config
from oxjax.data.corpus import Corpus, prepare_corpus
from oxjax.errors import UserError
from oxjax.files import saved_steps
from oxjax.names import RANDOM, is_hub_id, is_tokenizer_name
from oxjax.run_folder import RunFolder, load_tokenizer
from oxjax.sharding import ways
from oxjax.store import HubStore, Missing, Unreachable
from oxjax.tokenizer import Tokenizer
from oxjax.training import remote
from oxjax.training.banner import banner
from oxjax.training.compiling import Step, start_compiling
from oxjax.training.origin import adopted, find_origin, first_progress, first_state, located_model, restored_state
from oxjax.training.plan import Plan, lay_out, make_plan, with_global_batch
from oxjax.training.resume import AFRESH, require_same_run, require_unused
from oxjax.training.state import TrainState
from oxjax.training.summary import size_in_words

HUB_PATIENCE = 30  # Seconds.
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
    for step, on_hub in hosts.from_first(lambda: _checkpoints(config, run, resume)):
        source = RunFolder(run.path / ".download") if on_hub else run
        try:
            if on_hub:
                step = hosts.from_first(functools.partial(_download, config, source))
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


def _checkpoints(config: Config, run: RunFolder, resume: str) -> list[tuple[int, bool]]:
    """Each one's step and whether it is on the Hub, in the order in which to try them."""
    local = [(step, False) for step in reversed(saved_steps(run.checkpoints))]
    if local and resume == "never":
        raise UserError(f"{run.path} already holds a run, at step {local[0][0]}: {AFRESH}")
    if not local and resume == "local":
        raise UserError(f"resuming locally needs a checkpoint in {run.path}: give --resume auto to start the run")
    if not local:
        require_unused(run)
    found = _on_hub(config, resume, bool(local))
    if found is None or not found.step:
        if resume == "remote":
            raise UserError(f"{config.hub.repo} has no checkpoint of oxjax's to resume from: give --resume auto")
        return local
    if found.run_id and run.run_id() not in (None, found.run_id):
        raise UserError(f"{run.path} and {config.hub.repo} hold different runs: give another --workdir or --repo")
    return [(found.step, True)] if resume == "remote" else sorted([*local, (found.step, True)], key=lambda c: -c[0])


def _on_hub(config: Config, resume: str, begun: bool) -> remote.Latest | None:
    hub, repo = config.hub, config.checkpoint_repo
    if resume == "remote" and not repo:
        raise UserError("resuming from the Hub needs --repo, and DiLoCo's workers keep no checkpoints there")
    if not repo or not (resume == "remote" or (resume == "auto" and hub.resume)):
        return None
    try:
        return remote.latest(HubStore(repo, patience=HUB_PATIENCE, timeout=HUB_PATIENCE))
    except (Missing, Unreachable) as error:
        if resume == "remote":
            raise
        if isinstance(error, Unreachable) and not begun:  # A second run could never replace the first one there.
            raise UserError(f"{error}. If it holds nothing to resume from, give --resume never") from None
        if isinstance(error, Unreachable) or not hub.push:
            log.warning("Going on without any checkpoint that the Hub may hold: %s", error)
        return None


def _download(config: Config, target: RunFolder) -> int:
    log.info("Downloading the checkpoint in %s", config.hub.repo)
    remote.download(HubStore(config.hub.repo or ""), target.path)
    return max(saved_steps(target.checkpoints), default=0)


def _begin(config: Config, devices: list[jax.Device], run: RunFolder) -> Start:
    if origin := find_origin(config.init):
        config = adopted(config, origin.model.model.cfg, origin.model.tokenizer is not None)
    corpus = _corpus(config, origin.model.tokenizer if origin else None)
    plan = make_plan(_with_absolute_paths(config), corpus.vocab_size, devices)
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
    corpus = _corpus(config, load_tokenizer(source.path, progress.tokenizer_sha256))
    plan = lay_out(_with_absolute_paths(config), corpus.vocab_size, devices)
    changes = require_same_run(source, plan.config, corpus, progress, hub)
    total = _length(plan, corpus, progress)
    if total <= step < progress.total_steps:
        raise UserError(f"{hub or workdir} is at step {step} already: give a --max-steps beyond that")
    if step >= total:
        if changes := {name: change for name, change in changes.items() if not name.startswith("hub.")}:
            log.warning("The run is finished, so the new %s had no effect", ", ".join(changes))
        return Start(plan, corpus, restored_state(source, step, plan), progress, None)  # Damage would show.

    progress.total_steps, progress.lengths = total, _lengths(plan)
    plan = make_plan(plan.config, corpus.vocab_size, devices, purpose="resume")
    state = restored_state(source, step, plan)
    log.info("%s", banner(plan, corpus, progress, f"{workdir}, resuming at step {step:,}" + f" from {hub}" * bool(hub)))
    for name, (old, new) in changes.items():
        log.info("%s changes from %r to %r", name, old, new)
    return Start(plan, corpus, state, progress, start_compiling(plan))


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


def _with_absolute_paths(config: Config) -> Config:
    """So that the saved config works from any directory."""

    def absolute(path: str) -> str:
        return str(Path(path).expanduser().absolute())

    def located(paths: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(path if paths == (RANDOM,) or is_hub_id(path) else absolute(path) for path in paths)

    data, name, template = config.data, config.tokenizer.path, config.tokenizer.chat_template
    data = replace(data, paths=located(data.paths), val_paths=located(data.val_paths))
    name = name if not name or is_tokenizer_name(name) or is_hub_id(name) else absolute(name)
    template = template if not template or "{" in template else absolute(template)
    return replace(
        config,
        init=replace(config.init, path=located_model(config.init.path)),
        workdir=config.workdir and absolute(config.workdir),
        data=replace(data, prepared=data.prepared and absolute(data.prepared)),
        tokenizer=replace(config.tokenizer, path=name, chat_template=template),
    )

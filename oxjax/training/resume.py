"""The checkpoints that a run could continue from, here and on the Hub.

Whether a run folder may be used, and whether a config and its data continue the run that is in it.
"""

import logging
import uuid
from dataclasses import asdict

import jax

from oxjax.config.fields import FIXED, fields_with
from oxjax.config.load import differences, kept_on_resume, updated
from oxjax.config.schema import Config
from oxjax.data.corpus import Corpus
from oxjax.errors import Missing, Unreachable, UserError
from oxjax.files import is_export, is_run, saved_steps
from oxjax.formats import hub_sync
from oxjax.reporting import report
from oxjax.runtime import distributed
from oxjax.storage.checkpoint import Progress
from oxjax.storage.run_folder import RunFolder
from oxjax.storage.store import HubStore
from oxjax.tokenizer import FILE_NAMES

AFRESH = "give another --workdir, or delete that folder, to start afresh"


def require_unused(run: RunFolder) -> None:
    """Without a checkpoint a run starts over, which must not cost anyone their files."""
    if is_export(run.path) or is_export(run.export):
        raise UserError(f"{run.path} holds a model, but no checkpoint to resume from: {AFRESH}")
    ours = is_run(run.path)
    others = (run.path / name for name in (*FILE_NAMES, report.FILE))
    for path in (run.config_file, run.metrics_file, *others, *run.export.glob("*")):
        if path.exists() and not ours:
            raise UserError(f"the workdir {run.path} is not a run, and training would overwrite {path}: choose another")


def require_agreement(config: Config, run: RunFolder) -> None:
    """Processes with different settings would wait for each other for ever, and so would different folders."""
    if jax.process_count() == 1:
        return
    settings = distributed.from_each(lambda: asdict(config))
    if differing := [name for name in settings[0] if any(other[name] != settings[0][name] for other in settings)]:
        raise UserError(f"the processes differ in {', '.join(differing)}: give them all the same command and files")
    sign = run.path / distributed.from_first(lambda: f".{uuid.uuid4().hex}.tmp")
    distributed.from_first(sign.touch)
    seen = distributed.from_each(sign.exists)
    distributed.from_first(sign.unlink)
    if not all(seen):
        raise UserError(f"process {seen.index(False)} does not see {run.path}: give a --workdir that all hosts share")


def with_saved_settings(config: Config, saved: Config, hub: str | None) -> Config:
    """Takes from the run's saved config what the user has not set, so that defaults and presets may change."""
    kept = kept_on_resume(config, saved, same_machine=hub is None)
    try:
        config = updated(config, kept)
    except UserError as error:
        raise UserError(f"{hub or config.workdir} holds a run with other settings, and {error}: {AFRESH}") from None
    kept.pop("model.vocab_size", None)  # Every run fills this in.
    if kept:
        log.info("The run keeps its own %s", ", ".join(f"{name}={value!r}" for name, value in kept.items()))
    return config


def require_same_run(
    run: RunFolder, config: Config, corpus: Corpus, progress: Progress, hub: str | None
) -> dict[str, tuple]:
    """Gives the settings that have changed and may. `hub` names the repository that `run` has come from."""
    changes = differences(run.config(), config)

    def refuse(what: str, *starts: str) -> UserError:
        fields = [f"{name}={old!r}, not {new!r}" for name, (old, new) in changes.items() if name.startswith(starts)]
        advice = "give another --repo to start afresh" if hub else AFRESH
        return UserError(
            f"{hub or run.path} holds a run {what.format('; '.join(fields) or 'the files differ')}: {advice}"
        )

    if fixed := changes.keys() & fields_with(Config, FIXED):
        raise refuse("with {}", *fixed)
    if (corpus.tokenizer and corpus.tokenizer.sha256) != progress.tokenizer_sha256:
        raise refuse("with another tokenizer ({})", "tokenizer.")
    if corpus.fingerprint != progress.data_fingerprint:
        raise refuse("on other data ({})", "data.")
    return {name: change for name, change in changes.items() if name != "workdir"}


HUB_PATIENCE = 30  # Seconds.
log = logging.getLogger(__name__)


def candidates(config: Config, run: RunFolder, resume: str) -> list[tuple[int, bool]]:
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


def _on_hub(config: Config, resume: str, begun: bool) -> hub_sync.Latest | None:
    hub, repo = config.hub, config.checkpoint_repo
    if resume == "remote" and not repo:
        raise UserError("resuming from the Hub needs --repo, and DiLoCo's workers keep no checkpoints there")
    if not repo or not (resume == "remote" or (resume == "auto" and hub.resume)):
        return None
    try:
        return hub_sync.latest(HubStore(repo, retry_timeout=HUB_PATIENCE, timeout=HUB_PATIENCE))
    except (Missing, Unreachable) as error:
        if resume == "remote":
            raise
        if isinstance(error, Unreachable) and not begun:  # A second run could never replace the first one there.
            raise UserError(f"{error}. If it holds nothing to resume from, give --resume never") from None
        if isinstance(error, Unreachable) or not hub.push:
            log.warning("Going on without any checkpoint that the Hub may hold: %s", error)
        return None


def download(config: Config, target: RunFolder) -> int:
    log.info("Downloading the checkpoint in %s", config.hub.repo)
    hub_sync.download(HubStore(config.hub.repo or ""), target.path)
    return max(saved_steps(target.checkpoints), default=0)

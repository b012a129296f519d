"""The checkpoints that a run could continue from, here and on the Hub."""

import logging

from oxjax.config.schema import Config
from oxjax.errors import UserError
from oxjax.files import saved_steps
from oxjax.run_folder import RunFolder
from oxjax.store import HubStore, Missing, Unreachable
from oxjax.training import remote
from oxjax.training.resume import AFRESH, require_unused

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


def download(config: Config, target: RunFolder) -> int:
    log.info("Downloading the checkpoint in %s", config.hub.repo)
    remote.download(HubStore(config.hub.repo or ""), target.path)
    return max(saved_steps(target.checkpoints), default=0)

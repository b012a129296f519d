"""Uploads a run's model and latest checkpoint to the Hub from a thread, so that training never waits for them.

A newer upload replaces one that is still waiting. The checkpoint goes to `last-checkpoint/`, which is a run folder.
"""

import dataclasses
import json
import logging
import math
import re
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from oxjax.config.schema import HubConfig
from oxjax.errors import Cancelled, Missing, Unreachable, UserError, first_line
from oxjax.files import CHECKPOINT_RECORD
from oxjax.formats.export import export, upload_export
from oxjax.model.trained import TrainedModel
from oxjax.runtime import distributed
from oxjax.storage.checkpoint import Progress, read_progress
from oxjax.storage.metrics import first_records
from oxjax.storage.run_folder import RunFolder
from oxjax.storage.store import HubStore, Store, files_in
from oxjax.tokenizer import FILE_NAMES

FOLDER = "last-checkpoint"
RETRY_SECONDS_AT_START, RETRY_SECONDS = 20, 120  # For how long a failing request is tried again.
log = logging.getLogger(__name__)


class Latest(NamedTuple):
    step: int  # 0 for another trainer's checkpoint.
    run_id: str | None


def latest(store: Store) -> Latest | None:
    view = store.view()
    names = view.under(FOLDER)
    for name in names:
        if match := re.fullmatch(rf"{FOLDER}/checkpoints/(\d+)/{CHECKPOINT_RECORD.as_posix()}", name):
            contents = view.read(name)
            try:
                return Latest(int(match[1]), json.loads(contents)["run_id"])
            except (ValueError, KeyError, TypeError):  # Restoring it will say that it is damaged.
                return Latest(int(match[1]), None)
    return Latest(0, None) if names else None


def upload(store: Store, run: RunFolder, step: int) -> None:
    """Uploads a checkpoint in one commit, so that the repository always holds a whole checkpoint."""
    beside = [path for path in (run.config_file, *(run.path / name for name in FILE_NAMES)) if path.is_file()]
    add: dict[str, Path | bytes] = {f"{FOLDER}/{path.name}": path for path in beside}
    count = read_progress(run.checkpoints, step).records
    add[f"{FOLDER}/{run.metrics_file.name}"] = first_records(run.metrics_file, count)
    add |= files_in(run.checkpoints / str(step), f"{FOLDER}/checkpoints/{step}")
    store.commit(add, [FOLDER], message=f"Save the checkpoint of step {step}")


class Upload(NamedTuple):
    step: int
    send: Callable[[HubStore], None]


class Uploads:
    """The queue of uploads. It does nothing without `hub.push`, and only rank 0 uploads."""

    def __init__(self, cfg: HubConfig, run: RunFolder) -> None:
        self._cfg, self._run = cfg, run
        self._store = HubStore(cfg.repo) if cfg.repo and cfg.push and distributed.is_first() else None
        self._waiting: dict[str, Upload] = {}
        self._uploaded_checkpoint: int | None = None
        self._sending: int | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._ours: Progress | None = None  # Of the run whose checkpoints go up, if any do.
        self._open = self._closing = False

    def start(self, progress: Progress | None) -> None:
        """A refused token or another run's repository is an error now, and a Hub that is down is not.

        With no `progress`, the run will send no checkpoints.
        """
        if not (store := self._store):
            return
        self._ours = dataclasses.replace(progress) if progress else None
        store.retry_timeout = store.timeout = RETRY_SECONDS_AT_START
        try:
            reached = self._claim(store)
            if progress and reached == progress.step == progress.total_steps:  # A finished run's is there already.
                self._uploaded_checkpoint = reached
        except Unreachable as error:
            log.warning("Uploads will be tried again during the run: %s", error)
        store.retry_timeout = store.timeout = RETRY_SECONDS
        self._thread.start()

    def model(self, model: TrainedModel) -> None:
        """Uploads an export of `model`. All processes must call this, and it blocks only to copy the weights."""
        if not (self._cfg.push and self._cfg.repo):
            return
        model = dataclasses.replace(model, params=distributed.gathered(model.params))
        folder = self._run.path / ".upload"

        def send(store: HubStore) -> None:
            try:
                upload_export(store, export(model, folder), f"Upload the model of step {model.step}")
            finally:
                shutil.rmtree(folder, ignore_errors=True)

        self._submit("model", Upload(model.step, send))

    def export(self, step: int) -> None:
        """Uploads the model that is in the run's export/."""
        message = f"Upload the model of step {step}"
        self._submit("model", Upload(step, lambda store: upload_export(store, self._run.export, message)))

    def checkpoint(self, step: int) -> None:
        if self._ours:
            self._submit("checkpoint", Upload(step, lambda store: upload(store, self._run, step)))

    def in_use(self) -> set[int]:
        """Returns the steps whose checkpoints must stay on disk for now."""
        with self._changed:
            waiting = self._waiting.get("checkpoint")
            return {step for step in (self._sending, waiting and waiting.step) if step}

    def finish(self, seconds: float = math.inf) -> None:
        """Gives what is waiting one more try."""
        with self._changed:
            self._closing = True
            self._changed.notify()
            if self._waiting or self._sending:
                log.info("Finishing the uploads to %s", self._cfg.repo)
        deadline = time.monotonic() + seconds
        while self._thread.is_alive():
            if time.monotonic() > deadline:
                return log.warning("The uploads to %s are left unfinished after %g s", self._cfg.repo, seconds)
            self._thread.join(0.2)  # So that Ctrl-C gets through on any system.

    def close(self) -> None:
        if self._store:
            self._store.cancel.set()
        with self._changed:
            self._closing = True
            self._waiting.clear()
            self._changed.notify()

    def _claim(self, store: HubStore) -> int:
        """Makes sure that the repository exists and holds no other run. Returns the step that it has reached."""
        ours = self._ours
        try:
            found = latest(store) if ours else None
        except Missing:
            found = None
        if found and ours and (found.step == 0 or found.run_id not in (ours.run_id, None)):
            raise UserError(
                f"{store.name} holds another run's checkpoint: continue that with --resume remote, give another "
                f"--repo, or delete {FOLDER}/ there"
            )
        if not self._open:
            store.create(self._cfg.private)
            self._open = True
        return found.step if found else 0

    def _submit(self, kind: str, job: Upload) -> None:
        if self._store:
            with self._changed:
                self._waiting[kind] = job
                self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._sending = None
                self._changed.wait_for(lambda: self._waiting or self._closing)
                if not self._waiting:
                    return
                kind = next(iter(self._waiting))
                job = self._waiting.pop(kind)
                self._sending = job.step
            if kind != "checkpoint" or self._uploaded_checkpoint != job.step:
                self._try(kind, job)

    def _try(self, kind: str, job: Upload) -> None:
        assert self._store
        try:
            if (step := self._claim(self._store)) > job.step:
                return log.warning("The %s of step %d stays here: %s has step %d", kind, job.step, self._cfg.repo, step)
            job.send(self._store)
        except Cancelled:
            return
        except Exception as error:  # Whatever it is, training goes on.
            with self._changed:
                again = isinstance(error, Unreachable) and not self._closing
                cause = error if isinstance(error, UserError) else first_line(error)
                advice = ". The same command will try again" if isinstance(error, Unreachable) and not again else ""
                log.warning("The %s of step %d is not uploaded: %s%s", kind, job.step, cause, advice)
                if again:
                    self._changed.wait_for(lambda: self._closing, RETRY_SECONDS_AT_START)
                    self._waiting.setdefault(kind, job)
        else:
            if kind == "checkpoint":
                self._uploaded_checkpoint = job.step
            log.info("Uploaded the %s of step %d to %s", kind, job.step, self._cfg.repo)

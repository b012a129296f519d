"""A worker's picture of the store. A thread keeps it fresh, and the lease renewed, while the worker trains."""

import contextlib
import json
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from oxjax.config.diloco import DiLoCoConfig
from oxjax.diloco.lease import Lease
from oxjax.diloco.records import RUN, Round, Watched
from oxjax.errors import UserError
from oxjax.store import Cancelled, Changed, Missing, Store, Unreachable, View

T = TypeVar("T")
REMINDER_SECONDS = 60
RACES = 5  # Lost in a row before a pause.
log = logging.getLogger(__name__)


class Waiting(Exception):
    """Says for what."""


class Board:
    def __init__(self, store: Store, cfg: DiLoCoConfig, settings: Mapping[str, Any], cancel: threading.Event) -> None:
        self.store, self.cfg, self.cancel, self.lease = store, cfg, cancel, Lease(cfg)
        self.total_steps: int = settings["steps"]
        self.settings = tuple((name, json.dumps(value)) for name, value in settings.items())
        self.newest: Round | None = None  # The last sound one that was seen.
        self.resetting = False  # So whatever the store holds need not be this run.
        self._file, self._lock, self._looked = Watched(RUN, Round), threading.Lock(), -math.inf

    def published(self, view: View) -> Round | None:
        found = self._file.read(view)
        if found and (differences := self.differences(found)) and not self.resetting:
            raise UserError(
                f"{self.store.name} holds a run with {differences}: give all workers the same settings, or name "
                "another store for another run"
            )
        return found

    def differences(self, found: Round) -> str:
        theirs = dict(found.settings)
        if theirs.get("steps") == str(found.step) and found.step < self.total_steps:  # A finished run may be extended.
            del theirs["steps"]
        return "; ".join(f"{k}={theirs[k][:70]}, not {v}" for k, v in self.settings if theirs.get(k, v) != v)

    def current(self, view: View, ours: Collection[str] = ()) -> Round:
        """If the record is lost, the last one seen still holds unless there are later weights, `ours` aside."""
        if found := self.published(view):
            return found
        rounds = (re.match(r"rounds/(\d{1,12})/weights/", name) for name in view.files if name not in ours)
        if self.newest and all(int(match[1]) <= self.newest.number for match in rounds if match):
            return self.newest
        raise Waiting(f"{RUN} in {self.store.name} to be restored: it is missing or damaged")

    def look(self) -> View:
        with self._lock:
            self._looked, view = time.monotonic(), self.store.view()
            found = self.published(view)
            if not self.resetting:
                self.newest = found or self.newest
            finished = self.cancel.is_set() or (self.newest and self.newest.step >= self.total_steps)
            return self.store.view() if not finished and self.lease.tend(view) else view

    def until(self, attempt: Callable[[View], T]) -> T:
        return self.patiently(lambda: attempt(self.look()))

    def patiently(self, attempt: Callable[[], T]) -> T:
        """Tries until it no longer has to wait, and keeps saying why it does."""
        said, said_at, races = "", 0.0, 0
        while not self.cancel.is_set():
            try:
                return attempt()
            except (Waiting, Changed, Missing, Unreachable) as reason:
                races = races + 1 if isinstance(reason, Changed) else 0
                if 0 < races < RACES:
                    continue
                text = str(reason) if isinstance(reason, Waiting) else f"the store: {reason}"
            if text != said or time.monotonic() - said_at >= REMINDER_SECONDS:
                said, said_at = text, time.monotonic()
                log.info("Waiting for %s", text)
            self.cancel.wait(self.cfg.poll_s)
        raise Cancelled

    def watch(self) -> None:
        """Until it is cancelled. A lasting failure is left for the worker to meet, at the end of its round."""
        pause = min(self.cfg.poll_s, self.cfg.lease_beat_s / 2)
        while not self.cancel.wait(max(0, self._looked + pause - time.monotonic())):
            if time.monotonic() - self._looked >= pause:
                self._looked = time.monotonic()
                with contextlib.suppress(UserError, Cancelled):
                    self.look()

"""One worker's side of the protocol, on NumPy arrays. Each method waits for as long as it has to."""

import contextlib
import logging
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oxjax.config.diloco import DiLoCoConfig
from oxjax.diloco import outer
from oxjax.diloco.board import RACES, Board, Waiting
from oxjax.diloco.leader import Leader
from oxjax.diloco.outer import Arrays
from oxjax.diloco.records import RUN, Round
from oxjax.diloco.shelf import FILE, Garbage, Shelf
from oxjax.errors import UserError
from oxjax.store import Changed, Missing, Store, Unreachable, View

log = logging.getLogger(__name__)


class Member:
    round: Round  # The one that this worker is in, from `join` on.
    weights: Arrays  # Its θ.

    def __init__(
        self, store: Store, cfg: DiLoCoConfig, settings: Mapping[str, Any], scratch: Path, cancel: threading.Event
    ) -> None:
        self.cfg, self.store = cfg, store
        self.board, self._shelf = Board(store, cfg, settings, cancel), Shelf(store, scratch)
        self._leader = Leader(self.board, self._shelf)

    def join(self, weights: Arrays, step: int, bag_size: int, fresh: bool) -> None:
        """Enters the newest round. If the store is empty, a leader that is `fresh` starts the run from `weights`."""
        board, self.weights = self.board, weights
        board.resetting = self.cfg.reset_support and fresh
        if self.cfg.reset_support and not fresh:
            log.info("diloco.reset_support is not applied again, since this worker is resuming")
        ours = self._shelf.pack("rounds/0/weights", weights) if board.resetting else ""

        def attempt(view: View) -> None:
            if board.resetting:
                self._reset(view, ours)
            elif RUN in view.files or board.newest:
                return self._enter(view, board.current(view))
            elif not fresh:
                raise UserError(
                    f"{self.store.name} holds no run, and this worker has been part of one: check the store's name, "
                    "or start a new run with another --workdir and init.path"
                )
            elif board.lease.is_ours(view):
                self._leader.begin(weights, step, bag_size)
            else:
                raise Waiting(f"the first weights from {board.lease.describe()}")
            return attempt(board.look())

        board.patiently(self.store.create)
        threading.Thread(target=board.watch, daemon=True).start()
        board.until(attempt)

    def _reset(self, view: View, ours: str) -> None:
        """All workers may have been given the flag, so one that finds the new run under way joins it."""
        board, found = self.board, self.board.published(view)
        if RUN in view.files and board.lease.renewed_by_another and not board.lease.is_ours(view):
            log.warning("diloco.reset_support is not applied, since another leader is at work")
        elif RUN in view.files and not (found and found.weights == ours and not board.differences(found)):
            if not board.lease.is_ours(view):
                raise Waiting(f"the store to be cleared by {board.lease.describe()}")
            log.info("Clearing %s", self.store.name)
            self._leader.reset(view)
        board.resetting = False

    def finish_round(self, start: Arrays, end: Arrays, step: int, bag_size: int) -> None:
        """Sends the delta, and enters the next round. `start` is θ, as changed by the switch from bags if that came."""
        board, now = self.board, self.round
        name = self._shelf.pack(now.deltas_of(self.cfg.worker_id), outer.delta(start, end, self.cfg.delta_dtype))

        def attempt(view: View) -> None:
            if (newest := board.current(view)).weights != now.weights:
                return self._enter(view, newest)
            if leading := board.lease.is_ours(view):
                self._leader.mend(view, now)
            if not self._shelf.holds(view, name):  # Even the leader's, for a successor.
                self._shelf.send(name)
                raise Changed("this worker's delta does not stay in it")
            if not leading:
                raise Waiting(f"round {now.number} to be closed by {board.lease.describe()}")
            self._leader.close(view, now, start, step, bag_size)
            return self._enter(view := board.look(), board.current(view))

        board.until(attempt)

    @property
    def overtaken(self) -> bool:
        """Whether the round has closed, so that finishing it would be work for nothing."""
        return self.board.newest is not None and self.board.newest.weights != self.round.weights

    def catch_up(self) -> None:
        self.board.until(lambda view: self._enter(view, self.board.current(view)))

    def _enter(self, view: View, new: Round) -> None:
        try:
            self.weights, self.round = self._shelf.load(view, new.weights, self.weights), new
        except Garbage as fault:
            raise Waiting(f"the leader to send the file of round {new.number}'s weights again: it {fault}") from None
        self._shelf.forget(but=[new.weights])

    def save_snapshot(self, arrays: Arrays) -> None:
        folder = f"workers/{self.cfg.worker_id}"
        try:
            self._shelf.send(self._shelf.pack(f"{folder}/{self.round.step}", arrays), replacing=[folder])
        except (Missing, Unreachable) as error:
            log.warning("This round's snapshot is skipped: %s", error)

    def load_snapshot(self, like: Mapping[str, Any], after: int) -> Arrays | None:
        """This worker's newest, if it is from later than the step `after`."""

        def attempt(view: View) -> Arrays | None:
            found = (re.fullmatch(rf"workers/{self.cfg.worker_id}/(\d{{1,12}})/{FILE}", name) for name in view.files)
            for step, name in sorted(((int(match[1]), match[0]) for match in found if match), reverse=True):
                if after < step <= self.round.step:
                    try:
                        return self._shelf.load(view, name, like)
                    except Garbage as fault:
                        log.warning("The snapshot of step %d is not used: it %s", step, fault)
            return None

        return self.board.until(attempt)

    def leave(self, store: Store) -> None:
        """Frees the lease, so that a successor need not wait it out. `store` is one that has little patience."""
        self.board.cancel.set()
        with contextlib.suppress(UserError):
            for _ in range(RACES if self.board.lease.held else 0):
                with contextlib.suppress(Changed):
                    return self.board.lease.release(store.view())

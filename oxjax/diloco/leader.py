"""What the holder of the lease does: gather the deltas, take the outer step, and publish the next round."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from oxjax.config.diloco import DELTA_DTYPES
from oxjax.diloco import outer
from oxjax.diloco.board import RACES, Board, Waiting
from oxjax.diloco.outer import Arrays
from oxjax.diloco.records import RUN, Round, encode
from oxjax.diloco.shelf import Garbage, Shelf, listed
from oxjax.errors import UserError
from oxjax.store import Changed, Unreachable, View

FOLDERS = ("rounds", "outer", "workers")
log = logging.getLogger(__name__)


class Leader:
    def __init__(self, board: Board, shelf: Shelf) -> None:
        self._board, self._shelf, self._cfg, self._store = board, shelf, board.cfg, board.store
        self._quorum_at: dict[str, float] = {}  # These two are by the name of a θ.
        self._momenta: dict[str, Arrays] = {}

    def reset(self, view: View) -> None:
        self._store.commit({}, [RUN, *FOLDERS], message="Clear the run", parent=view)

    def begin(self, weights: Arrays, step: int, bag_size: int) -> None:
        name = self._shelf.pack("rounds/0/weights", weights)
        self._publish(self._round(0, step, bag_size, name), [name], lambda view: RUN not in view.files)

    def mend(self, view: View, now: Round) -> None:
        """Puts back what others need of this round, if it was lost or overwritten."""
        if not self._board.published(view):
            log.warning("%s was missing or damaged, and is written again", RUN)
            self._store.commit({RUN: encode(now)}, message=f"Restore round {now.number}", parent=view)
        if not self._shelf.holds(view, now.weights):
            log.warning("The weights of round %d were missing or damaged, and are sent again", now.number)
            self._shelf.send(now.weights)

    def close(self, view: View, now: Round, weights: Arrays, step: int, bag_size: int) -> None:
        """Ends the round `now`, whose θ is `weights`, or raises `Waiting`."""
        cfg, number = self._cfg, now.number + 1
        deltas = self._choose(view, now, weights)
        mean = outer.mean(self._shelf.load(view, name, weights, DELTA_DTYPES) for name in deltas.values())
        before = self._momentum(view, now, weights)
        weights, momentum = outer.outer_step(cfg, weights, before, mean)
        if not math.isfinite(outer.norm(weights) + outer.norm(momentum)):
            raise UserError(f"round {now.number} would end in weights that are not finite: check the other workers")

        names = [self._shelf.pack(f"rounds/{number}/weights", weights)]
        self._momenta = {now.weights: before, names[0]: momentum}
        new = self._round(number, step, bag_size, names[0], momentum=now.momentum, workers=tuple(deltas))
        if cfg.outer_momentum and number % cfg.outer_state_rounds == 0:
            names.append(self._shelf.pack(f"outer/{number}", momentum))
            new = dataclasses.replace(new, momentum=names[1])
        if cfg.squash_every_rounds and number % cfg.squash_every_rounds == 0:
            try:  # Now, while nobody is downloading.
                self._store.squash()
            except Unreachable as error:
                log.warning("The history stays for now: %s", error)
        self._publish(new, names, lambda view: self._board.current(view, names) == now)
        del self._momenta[now.weights]

    def _round(self, number: int, step: int, bag_size: int, weights: str, **more: Any) -> Round:
        more |= {"leader": self._cfg.worker_id, "settings": self._board.settings}
        return Round(number=number, step=step, bag_size=bag_size, weights=weights, **more)

    def _choose(self, view: View, now: Round, like: Arrays) -> dict[int, str]:
        """The deltas for the mean. One that is left out still counts for the quorum, or a round could never close."""
        cfg = self._cfg
        sent = {worker: names for worker in range(cfg.n_workers) if (names := listed(view, now.deltas_of(worker)))}
        absent = ", ".join(str(worker) for worker in range(cfg.n_workers) if worker not in sent)
        if len(sent) < cfg.min_workers:
            raise Waiting(f"worker {absent} in round {now.number}, which needs {cfg.min_workers} deltas to close")
        self._quorum_at = {now.weights: self._quorum_at.get(now.weights, time.monotonic())}
        if absent and time.monotonic() - self._quorum_at[now.weights] < cfg.quorum_grace_s:
            raise Waiting(f"worker {absent} in round {now.number}, for at most {cfg.quorum_grace_s:g} s")

        usable: dict[int, tuple[str, float]] = {}
        faults = []
        for worker, names in sent.items():
            for name in names:
                try:
                    size = outer.norm(self._shelf.load(view, name, like, DELTA_DTYPES))
                except Garbage as fault:
                    faults.append(f"a delta of worker {worker} is left out: it {fault}")
                    continue
                if usable.setdefault(worker, (name, size))[0] != name:
                    faults.append(f"worker {worker} sent several deltas: does each worker have its own worker_id?")
        if not usable:
            raise UserError(f"round {now.number} has no usable delta ({faults[0]}): try diloco.delta_dtype=float32")
        limit = outer.largest_norm((size for _, size in usable.values()), cfg.outlier_factor)
        for worker, (_, size) in usable.items():
            if size > limit:
                faults.append(f"a delta of worker {worker} is left out: its norm of {size:.3g} is above {limit:.3g}")
        for fault_text in faults + [f"it closes without worker {absent}"] * bool(absent):
            log.warning("Round %d: %s", now.number, fault_text)
        return {worker: name for worker, (name, size) in usable.items() if size <= limit}

    def _momentum(self, view: View, now: Round, like: Arrays) -> Arrays:
        if now.weights in self._momenta or now.number == 0 or not self._cfg.outer_momentum:
            return self._momenta.get(now.weights, {})
        try:
            if now.momentum is None:
                raise Garbage("was not stored yet")
            momentum = self._shelf.load(view, now.momentum, like)
        except Garbage as fault:
            log.warning("The outer momentum starts again from zero: it %s", fault)
            return {}
        if (stored := int(now.momentum.split("/")[1])) < now.number:
            log.warning("The outer momentum goes back to that of round %d, the last one stored", stored)
        return momentum

    def _publish(self, new: Round, names: list[str], follows: Callable[[View], bool]) -> None:
        """The large files go first, under names of their own. The small commit that adopts them is the fence."""
        for name in names:
            self._shelf.send(name)
        recent = [f"rounds/{number}" for number in range(max(0, new.number - self._cfg.keep_rounds + 1), new.number)]
        for _ in range(RACES):
            view = self._store.view()
            if not (self._board.lease.is_ours(view) and follows(view) and all(name in view.files for name in names)):
                break
            kept = {new.weights, new.momentum, *(view.under(*recent, "workers") if new.number else ())}
            old = set(view.under(*FOLDERS)) - kept
            try:
                return self._store.commit({RUN: encode(new)}, old, message=f"Round {new.number}", parent=view)
            except Changed:  # By a delta or a beat, as a rule.
                continue
        raise Changed(f"{self._store.name} changed before round {new.number} could be published")

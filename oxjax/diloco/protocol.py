"""DiLoCo's protocol, on NumPy arrays: the outer step, the lease, the leader's work, and a member's.

The outer optimiser is SGD with Nesterov momentum, on the mean of the workers' deltas:

    Δ = mean(θ − θₖ)        B ← μ B + Δ        θ ← θ − η (Δ + μ B)

The lease only saves work. What keeps two leaders apart is that each publishes by compare-and-swap, on a revision of the
store in which the lease is its own.
"""

import contextlib
import dataclasses
import logging
import math
import re
import statistics
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np

from oxjax.config.fields import build
from oxjax.config.schema import DTYPES, DiLoCoConfig
from oxjax.diloco.records import (
    FILE,
    LEASE,
    RUN,
    Arrays,
    BlobCache,
    Claim,
    Identity,
    InvalidBlob,
    Round,
    T,
    WatchedFile,
    as_settings,
    encode,
    in_words,
    listed,
)
from oxjax.errors import Cancelled, Changed, Missing, Unreachable, UserError
from oxjax.storage.store import Store, View

FOLDERS = ("rounds", "outer", "workers")
REMINDER_SECONDS = 60
MAX_RACES = 5  # After losing this many commits in a row, a worker pauses.
OUTER_FIELDS = ("inner_steps", "outer_momentum", "outer_lr")  # Those that are derived if they are not set.
FEWEST_ROUNDS, LONGEST_ROUND = 50, 500
log = logging.getLogger(__name__)


def delta(start: Arrays, end: Arrays, dtype: str) -> Arrays:
    return {name: np.asarray(start[name] - end[name]).astype(dtype) for name in start}


def norm(arrays: Arrays) -> float:
    """Sums in float64, where the square of any float32 is finite."""
    return math.sqrt(sum(np.square(x.astype(np.float64)).sum() for x in arrays.values()))


def largest_norm(norms: Iterable[float], factor: float) -> float:
    """Takes the lower median, or else one of two deltas could never be an outlier. Norms of zero do not count."""
    return factor * statistics.median_low([x for x in norms if x > 0] or [0])


def average(deltas: Iterable[Arrays]) -> Arrays:
    """Averages the deltas while holding only one of them in memory."""
    total: Arrays = {}
    count = 0
    for one in deltas:
        total = {name: total.get(name, 0) + x.astype(np.float32) for name, x in one.items()}
        count += 1
    return {name: x / count for name, x in total.items()}


def settled(cfg: DiLoCoConfig, steps: int, published: Iterable[tuple[str, str]] = ()) -> DiLoCoConfig:
    """Fills in the outer settings that are not set: as the store has them, or else to suit a run of `steps`.

    Momentum remembers about 1 / (1 − μ) rounds, and overshoots unless those are at most a fifteenth of the run. So up
    to 15 rounds get plain averaging, and only 150 or more get the paper's 0.9. Between those, 0.5 has been measured.
    """
    stored = dict(published)
    values = dataclasses.asdict(cfg)
    for name in OUTER_FIELDS:
        if values[name] is None:
            values[name] = stored.get(f"diloco.{name}")
    cfg = build(DiLoCoConfig, values, "diloco.")
    inner_steps = cfg.inner_steps or min(math.ceil(steps / FEWEST_ROUNDS), LONGEST_ROUND)
    mu = cfg.outer_momentum
    if mu is None:
        rounds = math.ceil(steps / inner_steps)
        mu = 0.9 if rounds >= 150 else round(min(max(1 - 15 / rounds, 0), 0.5), 2)
    lr = cfg.outer_lr or round(max(1 - 0.6 * mu, 0.7), 2)
    return dataclasses.replace(cfg, inner_steps=inner_steps, outer_momentum=mu, outer_lr=lr)


def outer_step(
    cfg: DiLoCoConfig, weights: Arrays, momentum: Mapping[str, np.ndarray], delta: Arrays
) -> tuple[Arrays, Arrays]:
    """Returns the new θ and B. An empty momentum counts as zero."""
    mu, lr = cfg.outer_momentum, cfg.outer_lr
    assert mu is not None and lr is not None, "the config has been settled"
    momentum = {name: mu * momentum.get(name, 0) + d for name, d in delta.items()}
    direction = {name: d + mu * momentum[name] for name, d in delta.items()} if cfg.outer_nesterov else momentum
    return {name: w - lr * direction[name] for name, w in weights.items()}, momentum


class Lease:
    """Decides who leads. It holds no time: a worker measures on its own clock how long it has been unchanged."""

    def __init__(self, cfg: DiLoCoConfig) -> None:
        self._cfg = cfg
        self._ours = Claim(worker=cfg.worker_id, holder=uuid.uuid4().hex)
        self._file = WatchedFile(LEASE, Claim)
        self._seen: Claim | None = None
        self._since = 0.0  # When `_seen` last changed.
        self._starting = True
        self.renewed_by_another = False  # Since this process began to watch.

    def is_ours(self, view: View) -> bool:
        return self._is_ours(self._file.read(view))

    def renew(self, view: View, wait_out: bool = False) -> bool:
        """Renews or takes the lease if it is time to, and returns whether it has.

        With `wait_out`, it takes none that may be live, even one with its own worker's id.
        """
        cfg, claim, before = self._cfg, self._file.read(view), self._seen
        if claim != before:
            self._seen, self._since = claim, time.monotonic()
            if claim and before and not self._is_ours(claim):
                self.renewed_by_another |= claim.holder == before.holder
                if self._is_ours(before):
                    log.warning("Worker %d has taken over as the leader", claim.worker)
        age = time.monotonic() - self._since
        if self._is_ours(claim):
            due = age >= cfg.lease_beat_s
        else:
            # A restarted worker need not wait out its own former self.
            entitled = self._starting and (cfg.force_leader or (claim and claim.worker == cfg.worker_id))
            due = cfg.is_leader and (claim is None or bool(entitled and not wait_out) or age >= cfg.lease_ttl_s)
        if due:
            self._ours = dataclasses.replace(self._ours, beat=self._ours.beat + 1)
            view.store.commit({LEASE: encode(self._ours)}, message=f"Worker {cfg.worker_id} leads", parent=view)
            self._seen, self._since = self._ours, time.monotonic()
            if not self._is_ours(claim):
                log.info("This worker leads%s", f", in place of worker {claim.worker}" if claim else "")
        self._starting &= wait_out and not due and not self.renewed_by_another
        return due

    def release(self, view: View) -> None:
        if self.is_ours(view):
            view.store.commit({}, [LEASE], message=f"Worker {self._cfg.worker_id} leaves", parent=view)

    @property
    def held(self) -> bool:
        """Whether the lease was this worker's when it was last read."""
        return self._is_ours(self._seen)

    def describe(self) -> str:
        if self._seen is None:
            return "a leader, as there is none: start a worker with diloco.is_leader"
        overdue = not self._cfg.is_leader and time.monotonic() - self._since > self._cfg.lease_ttl_s
        leader = f"the leader, worker {self._seen.worker}"
        return f"{leader}, which has gone silent: restart it" if overdue else leader

    def _is_ours(self, claim: Claim | None) -> bool:
        return claim is not None and claim.holder == self._ours.holder


class Waiting(Exception):
    """Its message says what the worker is waiting for."""


class CoordinatorState:
    """A worker's copy of the newest round and the lease. A thread refreshes and renews them during training."""

    def __init__(self, store: Store, cfg: DiLoCoConfig, settings: Mapping[str, Any], cancel: threading.Event) -> None:
        self.store, self.cfg, self.cancel = store, cfg, cancel
        self.lease = Lease(cfg)
        self.total_steps: int = settings["steps"]
        self.settings = as_settings(settings)
        self.newest: Round | None = None  # The last valid one that was seen.
        self.resetting = False  # While it is set, the store may hold another run.
        self._file = WatchedFile(RUN, Round)
        self._lock = threading.Lock()
        self._refreshed = -math.inf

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
        return in_words(theirs, self.settings)

    def settled(self, now: Round) -> DiLoCoConfig:
        return settled(self.cfg, self.total_steps, now.settings)

    def current(self, view: View, ours: Collection[str] = ()) -> Round:
        """If the record is lost, the last one seen still holds unless there are later weights, `ours` aside."""
        if found := self.published(view):
            return found
        rounds = (re.match(r"rounds/(\d{1,12})/weights/", name) for name in view.files if name not in ours)
        if self.newest and all(int(match[1]) <= self.newest.number for match in rounds if match):
            return self.newest
        raise Waiting(f"{RUN} in {self.store.name} to be restored: it is missing or damaged")

    def refresh(self) -> View:
        with self._lock:
            self._refreshed = time.monotonic()
            view = self.store.view()
            found = self.published(view)
            if not self.resetting:
                self.newest = found or self.newest
            finished = self.cancel.is_set() or (self.newest and self.newest.step >= self.total_steps)
            renewed = not finished and self.lease.renew(view, wait_out=self.resetting and RUN in view.files)
            return self.store.view() if renewed else view

    def until(self, attempt: Callable[[View], T]) -> T:
        return self.retry(lambda: attempt(self.refresh()))

    def retry(self, attempt: Callable[[], T]) -> T:
        """Tries until it no longer has to wait, and keeps saying why it does."""
        said, said_at, races = "", 0.0, 0
        while not self.cancel.is_set():
            try:
                return attempt()
            except (Waiting, Changed, Missing, Unreachable) as reason:
                races = races + 1 if isinstance(reason, Changed) else 0
                if 0 < races < MAX_RACES:
                    continue
                text = str(reason) if isinstance(reason, Waiting) else f"the store: {reason}"
            if text != said or time.monotonic() - said_at >= REMINDER_SECONDS:
                said, said_at = text, time.monotonic()
                log.info("Waiting for %s", text)
            self.cancel.wait(self.cfg.poll_s)
        raise Cancelled

    def watch(self) -> None:
        """Polls until it is cancelled. The worker meets any lasting failure itself, at the end of its round."""
        pause = min(self.cfg.poll_s, self.cfg.lease_beat_s / 2)
        while not self.cancel.wait(max(0, self._refreshed + pause - time.monotonic())):
            if time.monotonic() - self._refreshed >= pause:
                self._refreshed = time.monotonic()
                with contextlib.suppress(UserError, Cancelled):
                    self.refresh()


class Leader:
    """The work of the lease's holder: it gathers the deltas, takes the outer step and publishes the next round."""

    def __init__(self, coordinator: CoordinatorState, blobs: BlobCache) -> None:
        self._coordinator, self._blobs = coordinator, blobs
        self._cfg, self._store = coordinator.cfg, coordinator.store
        self._quorum_at: dict[str, float] = {}  # Both are keyed by the name of θ's blob.
        self._momenta: dict[str, Arrays] = {}

    def reset(self, view: View) -> None:
        self._store.commit({}, [RUN, *FOLDERS], message="Clear the run", parent=view)

    def begin(self, weights: Arrays, step: int, bag_size: int) -> None:
        name = self._blobs.pack("rounds/0/weights", weights)
        cfg = settled(self._cfg, self._coordinator.total_steps - step)
        self._publish(self._round(cfg, None, step, bag_size, name), [name], lambda view: RUN not in view.files)

    def repair(self, view: View, now: Round) -> None:
        """Puts back what others need of this round, if it was lost or overwritten."""
        if not self._coordinator.published(view):
            log.warning("%s was missing or damaged, and is written again", RUN)
            self._store.commit({RUN: encode(now)}, message=f"Restore round {now.number}", parent=view)
        if not self._blobs.holds(view, now.weights):
            log.warning("The weights of round %d were missing or damaged, and are sent again", now.number)
            self._blobs.send([now.weights])

    def close(self, view: View, now: Round, weights: Arrays, step: int, bag_size: int) -> None:
        """Ends the round `now`, whose θ is `weights`, or raises `Waiting`."""
        cfg, number = self._coordinator.settled(now), now.number + 1
        deltas = self._choose(view, now, weights)
        mean = average(self._blobs.load(view, name, weights, DTYPES) for name in deltas.values())
        before = self._momentum(view, now, weights)
        weights, momentum = outer_step(cfg, weights, before, mean)
        if not math.isfinite(norm(weights) + norm(momentum)):
            raise UserError(f"round {now.number} would end in weights that are not finite: check the other workers")

        names = [self._blobs.pack(f"rounds/{number}/weights", weights)]
        self._momenta = {now.weights: before, names[0]: momentum}
        new = self._round(cfg, now, step, bag_size, names[0], momentum=now.momentum, workers=tuple(deltas))
        if cfg.outer_momentum and number % cfg.outer_state_rounds == 0:
            names.append(self._blobs.pack(f"outer/{number}", momentum))
            new = dataclasses.replace(new, momentum=names[1])
        if cfg.squash_every_rounds and number % cfg.squash_every_rounds == 0:
            try:  # Now, while nobody is downloading.
                self._store.squash()
            except Unreachable as error:
                log.warning("The history stays for now: %s", error)
        self._publish(new, names, lambda view: self._coordinator.current(view, names) == now)
        del self._momenta[now.weights]

    def _round(
        self, cfg: DiLoCoConfig, last: Round | None, step: int, bag_size: int, weights: str, **more: Any
    ) -> Round:
        settings = dict(self._coordinator.settings)
        settings |= as_settings({f"diloco.{name}": getattr(cfg, name) for name in OUTER_FIELDS})
        settings["id"] = dict(last.settings if last else ()).get("id", uuid.uuid4().hex)  # For all workers' exports.
        more |= {"leader": cfg.worker_id, "settings": tuple(settings.items())}
        number = last.number + 1 if last else 0
        return Round(number=number, step=step, bag_size=bag_size, weights=weights, **more)

    def _choose(self, view: View, now: Round, like: Arrays) -> dict[int, str]:
        """Returns the deltas to average. A rejected one still counts for the quorum, or the round might never close."""
        cfg = self._cfg
        sent = {worker: names for worker in range(cfg.n_workers) if (names := listed(view, now.deltas_of(worker)))}
        absent = ", ".join(str(worker) for worker in range(cfg.n_workers) if worker not in sent)
        if len(sent) < cfg.min_workers:
            raise Waiting(f"worker {absent} in round {now.number}, which needs {cfg.min_workers} deltas to close")
        self._quorum_at = {now.weights: self._quorum_at.get(now.weights, time.monotonic())}
        if absent and time.monotonic() - self._quorum_at[now.weights] < cfg.quorum_grace_s:
            raise Waiting(f"worker {absent} in round {now.number}, for at most {cfg.quorum_grace_s:g} s")

        usable: dict[int, tuple[str, float]] = {}
        problems = []
        for worker, names in sent.items():
            for name in names:
                try:
                    size = norm(self._blobs.load(view, name, like, DTYPES))
                except InvalidBlob as error:
                    problems.append(f"a delta of worker {worker} is left out: it {error}")
                    continue
                if usable.setdefault(worker, (name, size))[0] != name:
                    problems.append(f"worker {worker} sent several deltas: does each worker have its own worker_id?")
        if not usable:
            raise UserError(f"round {now.number} has no usable delta ({problems[0]}): try diloco.delta_dtype=float32")
        limit = largest_norm((size for _, size in usable.values()), cfg.outlier_factor)
        for worker, (_, size) in usable.items():
            if size > limit:
                problems.append(f"a delta of worker {worker} is left out: its norm of {size:.3g} is above {limit:.3g}")
        if absent:
            problems.append(f"it closes without worker {absent}")
        for problem in problems:
            log.warning("Round %d: %s", now.number, problem)
        return {worker: name for worker, (name, size) in usable.items() if size <= limit}

    def _momentum(self, view: View, now: Round, like: Arrays) -> Arrays:
        if now.weights in self._momenta or now.number == 0 or not self._coordinator.settled(now).outer_momentum:
            return self._momenta.get(now.weights, {})
        try:
            if now.momentum is None:
                raise InvalidBlob("was not stored yet")
            momentum = self._blobs.load(view, now.momentum, like)
        except InvalidBlob as error:
            log.warning("The outer momentum starts again from zero: it %s", error)
            return {}
        if (stored := int(now.momentum.split("/")[1])) < now.number:
            log.warning("The outer momentum goes back to that of round %d, the last one stored", stored)
        return momentum

    def _publish(self, new: Round, names: list[str], follows: Callable[[View], bool]) -> None:
        """Publishes a round with its large files in one commit, which is the fence, since the Hub limits commits.

        If that loses a race, the large files go by themselves, so that the next try is too short to lose many more.
        """
        recent = [f"rounds/{number}" for number in range(max(0, new.number - self._cfg.keep_rounds + 1), new.number)]
        for attempt in range(MAX_RACES):
            view = self._store.view()
            if not (self._coordinator.lease.is_ours(view) and follows(view)):
                break
            missing = [name for name in names if not self._blobs.holds(view, name)]
            if missing and attempt:
                self._blobs.send(missing)
                continue
            kept = {new.weights, new.momentum, *(view.under(*recent, "workers") if new.number else ())}
            old = set(view.under(*FOLDERS)) - kept
            try:
                return self._blobs.send(missing, old, new, parent=view)
            except Changed:  # Usually by a delta or a renewal of the lease.
                continue
        raise Changed(f"{self._store.name} changed before round {new.number} could be published")


class Member:
    """One worker's side of the protocol. Each method waits for as long as it has to."""

    round: Round  # The one that this worker is in, from `join` on.
    weights: Arrays  # Its θ.

    def __init__(
        self,
        store: Store,
        cfg: DiLoCoConfig,
        settings: Mapping[str, Any],
        identity: Identity,
        scratch: Path,
        cancel: threading.Event,
    ) -> None:
        """All workers must share `settings`. `identity` is this worker's own."""
        self.cfg, self.store = cfg, store
        self._identity, self._identity_name = identity, f"workers/{cfg.worker_id}.json"
        self._stored_identity = WatchedFile(self._identity_name, Identity)
        self.coordinator = CoordinatorState(store, cfg, settings, cancel)
        self._first_round: Round | None = None  # As found by a worker that is to clear the store.
        self._blobs = BlobCache(store, scratch)
        self._leader = Leader(self.coordinator, self._blobs)

    def join(self, weights: Arrays, step: int, bag_size: int, fresh: bool) -> None:
        """Enters the newest round. If the store is empty, a leader that is `fresh` starts the run from `weights`."""
        coordinator = self.coordinator
        self.weights = weights
        coordinator.resetting = self.cfg.reset_support and fresh
        if self.cfg.reset_support and not fresh:
            log.info("diloco.reset_support is not applied again, since this worker is resuming")
        ours = self._blobs.pack("rounds/0/weights", weights) if coordinator.resetting else ""

        def attempt(view: View) -> None:
            if coordinator.resetting:
                self._reset(view, ours)
            elif RUN in view.files or coordinator.newest:
                now = coordinator.current(view)
                self._register(view, now, fresh)
                return self._enter(view, now)
            elif not fresh:
                raise UserError(
                    f"{self.store.name} holds no run, and this worker has been part of one: check the store's name, "
                    "or start a new run with another --workdir and init.path"
                )
            elif coordinator.lease.is_ours(view):
                self._leader.begin(weights, step, bag_size)
            else:
                raise Waiting(f"the first weights from {coordinator.lease.describe()}")
            return attempt(coordinator.refresh())

        coordinator.retry(self.store.create)
        threading.Thread(target=coordinator.watch, daemon=True).start()
        coordinator.until(attempt)

    def _register(self, view: View, now: Round, fresh: bool) -> None:
        """A new run folder may take a worker's place, if it is the same experiment, as on a new machine."""
        theirs, worker = self._stored_identity.read(view), self.cfg.worker_id
        advice = "name another store for another run"
        if not fresh:
            self._require_own_place(view)
        elif theirs and (differences := in_words(dict(theirs.settings), self._identity.settings)):
            raise UserError(f"{self.store.name} holds a run whose worker {worker} has {differences}: {advice}")
        elif not theirs and dict(now.settings).get("steps") == str(now.step):
            raise UserError(f"{self.store.name} holds a finished run, in which this worker took no part: {advice}")
        if theirs != self._identity:
            self.store.commit({self._identity_name: encode(self._identity)}, message=f"Worker {worker} joins")

    def _require_own_place(self, view: View) -> None:
        theirs = self._stored_identity.read(view)
        if theirs and theirs.run_id != self._identity.run_id:
            raise UserError(
                f"another run folder has joined {self.store.name} as worker {self.cfg.worker_id}: give each worker its "
                "own diloco.worker_id, and each run its own store"
            )

    def _reset(self, view: View, ours: str) -> None:
        """All workers may have been given the flag, so one that finds the new run under way joins it."""
        coordinator, found = self.coordinator, self.coordinator.published(view)
        theirs = self._stored_identity.read(view)
        same = found if found and not coordinator.differences(found) else None
        self._first_round = self._first_round or found
        advanced = found and self._first_round and found.number > self._first_round.number
        if RUN in view.files and (advanced or coordinator.lease.renewed_by_another):
            log.warning("diloco.reset_support is not applied, since the run in the store is live")
        elif same and same.step < coordinator.total_steps and theirs and theirs.settings == self._identity.settings:
            log.warning("diloco.reset_support is not applied to this worker's own run: use a new store to start over")
        elif RUN in view.files and not (same and same.weights == ours and not theirs):
            if not coordinator.lease.is_ours(view):
                raise Waiting(f"the store to be cleared by {coordinator.lease.describe()}, or for its lease to run out")
            log.info("Clearing %s", self.store.name)
            self._leader.reset(view)
        coordinator.resetting = False

    def finish_round(self, start: Arrays, end: Arrays, step: int, bag_size: int) -> None:
        """Sends the delta, and enters the next round. `start` is θ, as changed by the switch from bags if that came."""
        coordinator, now = self.coordinator, self.round
        name = self._blobs.pack(now.deltas_of(self.cfg.worker_id), delta(start, end, self.cfg.delta_dtype))

        def attempt(view: View) -> None:
            self._require_own_place(view)
            if (newest := coordinator.current(view)).weights != now.weights:
                return self._enter(view, newest)
            if leading := coordinator.lease.is_ours(view):
                self._leader.repair(view, now)
            if not self._blobs.holds(view, name):  # The leader sends its own too, for a successor.
                self._blobs.send([name])
                raise Changed("this worker's delta does not stay in it")
            if not leading:
                raise Waiting(f"round {now.number} to be closed by {coordinator.lease.describe()}")
            self._leader.close(view, now, start, step, bag_size)
            view = coordinator.refresh()
            return self._enter(view, coordinator.current(view))

        coordinator.until(attempt)

    @property
    def overtaken(self) -> bool:
        """Whether the round has closed, so that finishing it would be work for nothing."""
        return self.coordinator.newest is not None and self.coordinator.newest.weights != self.round.weights

    def catch_up(self) -> None:
        self.coordinator.until(lambda view: self._enter(view, self.coordinator.current(view)))

    def _enter(self, view: View, new: Round) -> None:
        try:
            self.weights = self._blobs.load(view, new.weights, self.weights)
        except InvalidBlob as error:
            raise Waiting(f"the leader to send the file of round {new.number}'s weights again: it {error}") from None
        self.round = new
        self._blobs.forget(but=[new.weights])

    def save_snapshot(self, arrays: Arrays) -> None:
        folder = f"workers/{self.cfg.worker_id}"
        try:
            self._blobs.send([self._blobs.pack(f"{folder}/{self.round.step}", arrays)], delete=[folder])
        except (Missing, Unreachable) as error:
            log.warning("This round's snapshot is skipped: %s", error)

    def load_snapshot(self, like: Mapping[str, Any], after: int) -> Arrays | None:
        """Returns this worker's newest snapshot, if it is from later than the step `after`."""

        def attempt(view: View) -> Arrays | None:
            found = (re.fullmatch(rf"workers/{self.cfg.worker_id}/(\d{{1,12}})/{FILE}", name) for name in view.files)
            for step, name in sorted(((int(match[1]), match[0]) for match in found if match), reverse=True):
                if after < step <= self.round.step:
                    try:
                        return self._blobs.load(view, name, like)
                    except InvalidBlob as error:
                        log.warning("The snapshot of step %d is not used: it %s", step, error)
            return None

        return self.coordinator.until(attempt)

    def leave(self, store: Store) -> None:
        """Frees the lease, so that a successor need not wait it out. `store` should have a short retry timeout."""
        self.coordinator.cancel.set()
        if not self.coordinator.lease.held:
            return
        with contextlib.suppress(UserError):
            for _ in range(MAX_RACES):
                with contextlib.suppress(Changed):
                    return self.coordinator.lease.release(store.view())

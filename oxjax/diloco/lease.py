"""Who leads. The lease only saves work: what keeps two leaders apart is that each publishes by compare-and-swap, on a
revision in which the lease is its own.

It holds no time. A worker measures on its own clock how long the lease has looked the same.
"""

import logging
import time
import uuid

from oxjax.config.diloco import DiLoCoConfig
from oxjax.diloco.records import LEASE, Claim, Watched, encode
from oxjax.store import View

log = logging.getLogger(__name__)


class Lease:
    def __init__(self, cfg: DiLoCoConfig) -> None:
        self._cfg, self._ours = cfg, Claim(worker=cfg.worker_id, holder=uuid.uuid4().hex)
        self._file = Watched(LEASE, Claim)
        self._seen: Claim | None = None
        self._since = 0.0  # When it was first seen so.
        self._starting = True
        self.renewed_by_another = False  # Since this process began to watch.

    def is_ours(self, view: View) -> bool:
        return self._is_ours(self._file.read(view))

    def tend(self, view: View) -> bool:
        """Renews or takes the lease if it is time to, and tells whether it has."""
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
            due = cfg.is_leader and (claim is None or bool(entitled) or age >= cfg.lease_ttl_s)
        if due:
            self._ours = self._ours.renewed()
            view.store.commit({LEASE: encode(self._ours)}, message=f"Worker {cfg.worker_id} leads", parent=view)
            self._seen, self._since = self._ours, time.monotonic()
            if not self._is_ours(claim):
                log.info("This worker leads%s", f", in place of worker {claim.worker}" if claim else "")
        self._starting = False
        return due

    def release(self, view: View) -> None:
        if self.is_ours(view):
            view.store.commit({}, [LEASE], message=f"Worker {self._cfg.worker_id} leaves", parent=view)

    @property
    def held(self) -> bool:
        """When it was last seen."""
        return self._is_ours(self._seen)

    def describe(self) -> str:
        if self._seen is None:
            return "a leader, as there is none: start a worker with diloco.is_leader"
        overdue = not self._cfg.is_leader and time.monotonic() - self._since > self._cfg.lease_ttl_s
        return f"the leader, worker {self._seen.worker}" + ", which has gone silent: restart it" * overdue

    def _is_ours(self, claim: Claim | None) -> bool:
        return claim is not None and claim.holder == self._ours.holder

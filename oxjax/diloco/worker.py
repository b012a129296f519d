"""Drives a training loop as one worker: inner steps, an exchange, and then whatever is due on the new θ.

A worker may be a run of several processes. Only the first of them touches the store.

Bringing a worker that is behind to the newest round, with its stored optimiser state if it has one.
"""

import dataclasses
import logging
import shutil
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from oxjax.config.fields import SHARED, fields_with
from oxjax.config.load import values_of
from oxjax.config.schema import Config, DiLoCoConfig
from oxjax.diloco.protocol import Arrays, Member
from oxjax.diloco.records import checksum_of
from oxjax.errors import Stopped, UserError
from oxjax.runtime import distributed
from oxjax.storage.store import FolderStore, HubStore, Store
from oxjax.training.loop import Loop, Periodic
from oxjax.training.schedule import leave_bags, phases
from oxjax.training.step import TrainState, from_named, named

SCRATCH = ".diloco"  # In the run folder.
CURSOR = ("step", "rows", "tokens", "bag_size")  # Of `Progress`.
log = logging.getLogger(__name__)


def take_snapshot(loop: Loop) -> Arrays:
    """All that a worker has of its own. The weights are everyone's."""
    return distributed.gathered(_own(loop.state)) | _cursor(loop)


def snapshot_shapes(loop: Loop) -> dict[str, Any]:
    return _own(loop.plan.state) | _cursor(loop)


def jump(loop: Loop, step: int, stored: Arrays | None, bag_size: int) -> bool:
    """Tells whether the optimiser's state is of that very step. Only the first process has `stored`."""
    progress, config = loop.progress, loop.plan.config
    cursor = distributed.from_first(lambda: stored and stored.pop("cursor").tolist())
    if cursor and min(cursor) > 0 and cursor[0] <= step and cursor[-1] in (1, config.tst.bag_size):
        own = spread(loop, stored, _own(loop.plan.state))
        loop.state = from_named(loop.state, named(loop.state) | own)
        progress.step, progress.rows, progress.tokens, progress.bag_size = cursor
    current = progress.step == step
    state = f"the optimiser's state of step {progress.step}" if progress.step else "a new optimiser state"
    log.info("Joining at step %d with %s", step, state)
    if progress.bag_size > bag_size:
        loop.state = leave_bags(config.tst, loop.plan.model.weights, loop.state, progress.bag_size)
    # The rows of the missed steps are skipped, so that all workers stay in the same epoch and end at the same step.
    for phase in phases(config.tst, progress):
        steps = min(phase.until, step) - progress.step
        progress.step += steps
        progress.rows += (rows := steps * loop.plan.rows_per_step * phase.bag_size)
        progress.tokens += rows * config.train.seq_len
    return current


def spread(loop: Loop, arrays: Arrays | None, like: dict[str, Any]) -> dict[str, Any]:
    """The first process's arrays, in the shardings of `like`. They reach the others through the shared run folder."""
    found = arrays or {}
    if jax.process_count() > 1:
        path = loop.workdir / SCRATCH / distributed.from_first(lambda: uuid.uuid4().hex)
        distributed.from_first(lambda: safetensors.numpy.save_file(found, path))
        found = safetensors.numpy.load_file(path)
        distributed.from_each(lambda: None)
        distributed.from_first(path.unlink)
    # Copies, since a step consumes its state, which on a CPU may share their memory.
    return {k: jax.make_array_from_callback(x.shape, x.sharding, found[k].copy().__getitem__) for k, x in like.items()}


def _own(state: TrainState) -> dict[str, Any]:
    return named(state._replace(params={}))


def _cursor(loop: Loop) -> Arrays:
    return {"cursor": np.array([getattr(loop.progress, name) for name in CURSOR], np.int64)}


PATIENCE, PATIENCE_AT_EXIT = 60, 5  # Seconds. A worker goes on waiting after the first, and says so.


class Overtaken(Exception):
    pass


def work(loop: Loop) -> None:
    """To the end of the run. The loop is then left with the final θ, which it has saved."""
    cfg, scratch, cancel = loop.plan.config.diloco, loop.workdir / SCRATCH, threading.Event()
    shared = set(fields_with(Config, SHARED))
    settings = {"steps": loop.progress.total_steps, "tokenizer": loop.progress.tokenizer_sha256}
    settings |= {name: value for name, value in values_of(loop.plan.config).items() if name in shared}
    member = Member(_store(cfg, PATIENCE, cancel), cfg, settings, scratch, cancel)
    if distributed.is_first():  # What a crash left there may be incomplete.
        shutil.rmtree(scratch, ignore_errors=True)
    try:
        Worker(loop, member).run()
    finally:
        if distributed.is_first():
            member.leave(_store(cfg, PATIENCE_AT_EXIT, threading.Event()))
            shutil.rmtree(scratch, ignore_errors=True)


def _store(cfg: DiLoCoConfig, patience: float, cancel: threading.Event) -> Store:
    if cfg.on_hub:
        return HubStore(str(cfg.support_repo_id), retry_timeout=patience, timeout=2 * patience, cancel=cancel)
    return FolderStore(Path(str(cfg.local_dir)).expanduser())


class Worker:
    """`progress.extra["diloco"]` holds the θ that its round started from, and the step at which its ramp began."""

    def __init__(self, loop: Loop, member: Member) -> None:
        self.loop, self.member, self.progress = loop, member, loop.progress
        self.config, self.cfg = loop.plan.config, loop.plan.config.diloco
        self.end = 0  # Of the round.

        for name in ("eval", "sample", "push"):  # These are for θ, between rounds.
            del loop.periodic[name]
        saving = loop.periodic["checkpoint"]
        loop.periodic["checkpoint"] = saving._replace(due=lambda: saving.due() and self.progress.step < self.end)
        loop.periodic["diloco"] = Periodic(self._is_overtaken, self._abandon)
        loop.damping = self._ramp

    def run(self) -> None:
        loop, progress, member = self.loop, self.progress, self.member
        weights, fresh = self._weights(), "diloco" not in progress.extra
        bag_size = phases(self.config.tst, progress)[0].bag_size if progress.step == 0 else progress.bag_size
        self._wait(lambda: member.join(weights, progress.step, bag_size, fresh))
        del weights
        while (start := self._adopt()) < progress.total_steps:
            self.end = min(start + self.cfg.inner_steps, progress.total_steps)
            try:
                if self.end == progress.total_steps:  # See `_check_stop`.
                    loop.advance(self.end - 1)
                    loop.save_if_new()
                loop.advance(self.end)
            except Overtaken:
                log.warning("Step %d: the round has closed without this worker", progress.step)
                self._wait(member.catch_up)
            else:
                self._exchange()

    def _exchange(self) -> None:
        member, progress, trained = self.member, self.progress, self._weights()

        def finish() -> None:
            start: Any = self.loop.state._replace(params=member.weights, optimizer=())  # type: ignore[arg-type]
            if member.round.bag_size > progress.bag_size:  # Or the shift would be in Δ, and momentum would repeat it.
                start = leave_bags(self.config.tst, self.loop.plan.model.weights, start, member.round.bag_size)
            member.finish_round(start.params, trained, progress.step, progress.bag_size)

        self._wait(finish)

    def _adopt(self) -> int:
        """Moves the loop to the member's round, unless it was resumed within that. Gives the round's first step."""
        loop, progress, member, cfg = self.loop, self.progress, self.member, self.cfg
        now: dict[str, Any] = distributed.from_first(
            lambda: dataclasses.asdict(member.round) | {"weights": checksum_of(member.round.weights)}
        )
        step, number, before = now["step"], now["number"], progress.extra.get("diloco", {})
        if before.get("weights") == now["weights"] and before["round"] == number:
            return step
        if progress.step > step:
            raise UserError(
                f"this worker is at step {progress.step}, and the run in {member.store.name} only at step {step}: "
                "check the store's name, or give another --workdir to join that run"
            )
        took_part, ramp = bool(before) and progress.step == step, before.get("ramp")
        if progress.step < step:
            snapshot = self._wait(lambda: member.load_snapshot(snapshot_shapes(loop), after=progress.step))
            ramp = ramp if jump(loop, step, snapshot, now["bag_size"]) else step
        loop.state = loop.state._replace(
            params=spread(loop, member.weights if distributed.is_first() else None, loop.plan.state.params)
        )
        progress.bag_size, progress.validation, loop.bad_steps = now["bag_size"], None, 0
        progress.publishes = now["leader"] == cfg.worker_id
        progress.extra["diloco"] = {"round": number, "weights": now["weights"], "ramp": ramp}
        if number:
            if took_part and cfg.worker_id not in now["workers"]:
                log.warning("Step %d: this worker's delta was not used. The leader's log says why", step)
            log.info(
                "Step %d: round %d closed with %d of %d deltas", step, number - 1, len(now["workers"]), cfg.workers
            )
            record = {"step": step, "round": number, "workers": now["workers"], "weights_sha256": now["weights"]}
            loop.reporter.record(record | {"bytes_sent": member.store.sent, "bytes_received": member.store.received})
            self._between_rounds(number, took_part)
        return step

    def _between_rounds(self, number: int, took_part: bool) -> None:
        loop, cfg, step, leads = self.loop, self.cfg, self.progress.step, self.progress.publishes
        last, every = step == self.progress.total_steps, self.config.eval.every

        def due(rounds: int) -> bool:
            return rounds > 0 and number % rounds == 0 and not last

        if last or (every and step // every > (step - cfg.inner_steps) // every):
            loop.validate()
        if last or (leads and due(cfg.sample_every_rounds)):
            loop.sample()
        loop.save()
        if leads and due(cfg.og_push_rounds):
            loop.uploads.model(loop.trained())
        if took_part and due(cfg.opt_snapshot_rounds):
            snapshot = take_snapshot(loop)
            self._wait(lambda: self.member.save_snapshot(snapshot))

    def _weights(self) -> Any:
        return distributed.gathered(self.loop.state.params)

    def _ramp(self, step: int) -> float:
        joined = self.progress.extra["diloco"]["ramp"]
        return 1.0 if joined is None else min(1.0, (step - joined + 1) / max(1, self.cfg.ramp_steps))

    def _is_overtaken(self) -> bool:
        return (
            bool(distributed.numbers(distributed.is_first() and self.member.overtaken).any())
            and self.progress.step < self.end
        )

    def _abandon(self) -> None:
        raise Overtaken

    def _wait(self, call: Callable[[], Any]) -> Any:
        """The first process calls it in a thread, so that all stay ready to stop. Only the first gets its result."""
        future: Future[Any] = Future()

        def settle() -> None:
            try:
                future.set_result(call() if distributed.is_first() else None)
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=settle, daemon=True).start()
        while not distributed.numbers(bool(wait([future], 0.2).done)).all():
            self._check_stop()
        try:
            distributed.from_first(lambda: future.result() is None)
        except UserError:
            if not self._awaits_final_weights:
                self.loop.save_if_new()
            raise
        return future.result()

    def _check_stop(self) -> None:
        if not self._awaits_final_weights:
            self.loop.check_stop()
        elif distributed.numbers(len(self.loop.signals)).any():
            raise Stopped(self.loop.saved_step)

    @property
    def _awaits_final_weights(self) -> bool:
        """A checkpoint of the last step marks a finished run, so this worker's own weights must never be in one."""
        return self.progress.step == self.progress.total_steps

"""Bringing a worker that is behind to the newest round, with its stored optimiser state if it has one."""

import logging
import uuid
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from oxjax import hosts
from oxjax.diloco.outer import Arrays
from oxjax.training.loop import Loop
from oxjax.training.phases import leave_bags, phases
from oxjax.training.state import TrainState, from_named, named

SCRATCH = ".diloco"  # In the run folder.
CURSOR = ("step", "rows", "tokens", "bag_size")  # Of `Progress`.
log = logging.getLogger(__name__)


def snapshot(loop: Loop) -> Arrays:
    """All that a worker has of its own. The weights are everyone's."""
    return hosts.gathered(_own(loop.state)) | _cursor(loop)


def snapshot_shapes(loop: Loop) -> dict[str, Any]:
    return _own(loop.plan.state) | _cursor(loop)


def jump(loop: Loop, step: int, stored: Arrays | None, bag_size: int) -> bool:
    """Tells whether the optimiser's state is of that very step. Only the first process has `stored`."""
    progress, config = loop.progress, loop.plan.config
    cursor = hosts.from_first(lambda: stored and stored.pop("cursor").tolist())
    if cursor and min(cursor) > 0 and cursor[0] <= step and cursor[-1] in (1, config.tst.bag_size):
        own = spread(loop, stored, _own(loop.plan.state))
        loop.state = from_named(loop.state, named(loop.state) | own)
        progress.step, progress.rows, progress.tokens, progress.bag_size = cursor
    current = progress.step == step
    state = f"the optimiser's state of step {progress.step}" if progress.step else "a new optimiser state"
    log.info("Joining at step %d with %s", step, state)
    if progress.bag_size > bag_size:
        loop.state = leave_bags(config.tst, loop.state, progress.bag_size)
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
        path = loop.workdir / SCRATCH / hosts.from_first(lambda: uuid.uuid4().hex)
        hosts.from_first(lambda: safetensors.numpy.save_file(found, path))
        found = safetensors.numpy.load_file(path)
        hosts.from_each(lambda: None)
        hosts.from_first(path.unlink)
    # Copies, since a step consumes its state, which on a CPU may share their memory.
    return {k: jax.make_array_from_callback(x.shape, x.sharding, found[k].copy().__getitem__) for k, x in like.items()}


def _own(state: TrainState) -> dict[str, Any]:
    return named(state._replace(params={}))


def _cursor(loop: Loop) -> Arrays:
    return {"cursor": np.array([getattr(loop.progress, name) for name in CURSOR], np.int64)}

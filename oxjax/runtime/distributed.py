"""Multi-process and multi-node runs, on `jax.distributed`. With one process, every function here is trivial.

All processes must call these functions, and in the same order.
"""

import itertools
import json
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from oxjax.errors import UserError
from oxjax.runtime.launch import VARIABLES, Place

T = TypeVar("T")
HEARTBEAT_SECONDS = 30  # A process that is silent for so long is dead, and the others abort.
TIMEOUT_MS = 7 * 24 * 3600 * 1000  # For a live process, which may be tokenizing a corpus.
_exchanges = itertools.count()
log = logging.getLogger(__name__)


def connect() -> None:
    """Joins the other processes, if the environment names any. A script may call `initialize` itself instead."""
    if (place := Place.of(os.environ)) is None or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(
            place.coordinator,
            place.processes,
            place.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=place.coordinator if place.on_loopback else None,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except RuntimeError as error:
        raise UserError(f"process {place.rank} cannot join the others at {place.coordinator}: {error}") from None


def avoid_cached_programs() -> None:
    """Turns off JAX's compilation cache in a run of several processes, and with it XLA's autotuning cache.

    Only rank 0 writes those caches, so it can get a hit where another process compiles. On GPUs the processes that
    compile share out XLA's autotuning, and would wait a day for rank 0's share. On the CPU the two programs may order
    their collectives differently, and deadlock. A shared folder is no cure: an entry can come or go between two reads.
    """
    if jax.process_count() == 1:
        return
    if (folder := jax.config.jax_compilation_cache_dir) and jax.config.jax_enable_compilation_cache:
        log.warning("JAX's compilation cache in %s is not used, since several processes can deadlock on it", folder)
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()  # JAX reads that option only once, and a script may have compiled already.


def is_first() -> bool:
    """Returns whether this is rank 0, which logs, exports and uploads."""
    return jax.process_index() == 0


def from_each(function: Callable[[], T]) -> list[T]:
    """Returns every process's result, which must be JSON. A `UserError` in one is raised by all.

    It goes through the coordinator, since a collective gives up on a late peer within minutes.
    """
    if jax.process_count() == 1:
        return [function()]
    from jax._src.distributed import global_state

    client, key = global_state.client, f"oxjax/{next(_exchanges)}"
    if client is None:  # On a TPU pod, JAX sees the other hosts without one.
        raise UserError(
            f"this host is one of {jax.process_count()}, as on a TPU pod, and they have no coordinator: start them "
            f"with launch/ssh.sh, set {', '.join(VARIABLES)} on each, or call jax.distributed.initialize() in a script"
        )
    try:
        answer: dict[str, Any] = {"result": function()}
    except UserError as error:
        answer = {"error": str(error) if is_first() else f"process {jax.process_index()}: {error}"}
    client.key_value_set(f"{key}/{jax.process_index()}", json.dumps(answer))
    answers = [json.loads(client.blocking_key_value_get(f"{key}/{i}", TIMEOUT_MS)) for i in range(jax.process_count())]
    if errors := [answer["error"] for answer in answers if "error" in answer]:
        raise UserError(errors[0])
    return [answer["result"] for answer in answers]


def from_first(function: Callable[[], T]) -> T:
    """Calls `function` on rank 0, and returns its result in every process."""
    results: list[Any] = from_each(function if is_first() else lambda: None)
    return results[0]


def numbers(*values: int) -> np.ndarray:
    """All-gathers a few integers, as one row for each process. This is quick enough for every step."""
    row = np.array(values, np.int32)
    return row[None] if jax.process_count() == 1 else multihost_utils.process_allgather(row)


def gathered(tree: T) -> T:
    """Returns whole NumPy copies of sharded arrays."""

    def whole(x: jax.Array) -> np.ndarray:
        return np.array(x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True))

    return jax.tree.map(whole, tree)

"""Batches for the mesh, of which each process reads only the rows that its own devices hold."""

import contextlib
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from oxjax.checkpoint import Progress
from oxjax.data.batch import Batch
from oxjax.data.loader import training_batches
from oxjax.data.rows import RowSet
from oxjax.training.plan import Plan
from oxjax.training.step import batch_sharding


def feed(plan: Plan, rows: RowSet, separator: int | None, progress: Progress) -> Generator[Batch, None, None]:
    """Yields batches endlessly, from the position and with the bags of `progress`.

    While the caller trains on one batch, a thread expands the next to bags and copies it to the devices. It takes a
    thread because on a GPU the call of a step returns only once most of its kernels have been launched. An error in
    preparing a batch is raised when that batch is asked for, and not before.
    """
    sharding, count = batch_sharding(plan.mesh), plan.shape[1]
    held = [range(count)[index[1]] for index in sharding.addressable_devices_indices_map(plan.shape).values() if index]
    share = slice(min(some.start for some in held), max(some.stop for some in held))

    def place(ours: np.ndarray) -> jax.Array:
        def part(index: tuple[slice, ...] | None) -> np.ndarray:
            some = range(count)[index[1] if index else slice(None)]
            return ours[:, some.start - share.start : some.stop - share.start]

        return jax.make_array_from_callback((len(ours), count, *ours.shape[2:]), sharding, part)

    reading = plan.config.data, plan.shape, separator, progress.bag_size, progress.rows, share, plan.config.diloco.share
    with contextlib.closing(training_batches(rows, *reading)) as batches, ThreadPoolExecutor(1) as thread:

        def prepare() -> Batch:
            return jax.tree.map(place, next(batches).as_bags(plan.config.tst.bag_size))

        upcoming = None
        while True:
            batch = upcoming.result() if upcoming else prepare()
            if plan.config.data.prefetch:
                upcoming = thread.submit(prepare)
            yield batch

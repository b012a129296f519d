"""The order in which training reads its rows: each source shuffled anew in each epoch, and the sources interleaved.

The row at any position is a pure function of that position, so a count of rows is all that a checkpoint needs.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np

from oxjax.config.schema import DataConfig
from oxjax.data.dataset import Batch, Rows, RowSet, make_batch

if TYPE_CHECKING:
    import grain

ENDLESS = 1 << 40  # Steps.
PAGE = 4096


def rows_taken(count: int, weights: Sequence[float]) -> list[int]:
    """How many of the first `count` rows each source gives. Grain's own mixing would round the weights to 1%."""
    shares = _whole_numbers(tuple(weights) or (1,))
    taken, left = [], sum(shares)
    for share in shares:
        others = count * (left - share) // left
        taken.append(count - others)
        count, left = others, left - share
    return taken


@functools.cache
def _whole_numbers(weights: tuple[float, ...]) -> list[int]:
    exact = [Fraction(str(weight)) for weight in weights]
    return [int(weight * math.lcm(*(other.denominator for other in exact))) for weight in exact]


def _places(count: int, seed: int, epoch: int, page: int) -> list[int]:
    """A page of a random permutation of `count` items: a Feistel network, repeated on whatever lands beyond them.

    Grain's `index_shuffle` does the same for one item at a time, which takes nearly as long as reading the row.
    """
    keys, half = np.random.SeedSequence([seed, epoch]).generate_state(8, np.uint64), (count.bit_length() + 1) // 2
    places = np.arange(page * PAGE, min(count, (page + 1) * PAGE), dtype=np.uint64)
    moving = np.ones(len(places), bool)
    while moving.any():
        left, right = np.divmod(places[moving], 1 << half)
        for key in keys:
            mixed = (right + key) * 0x9E3779B97F4A7C15
            left, right = right, left ^ (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 >> 64 - half
        places[moving] = left << half | right
        moving = places >= count
    return places.tolist()


class _Shuffled:
    """One source's rows, endlessly. Whole blocks are shuffled, and the rows that fill no block end each epoch.

    Of n workers, each reads every n-th block of that order. Sharing out the mixture instead would alias with it.
    """

    def __init__(self, rows: Rows, block: int, seed: str, worker: tuple[int, int]) -> None:
        self._worker, self._workers = worker
        self._rows, self._count, self._block, self._blocks = rows, len(rows), block, len(rows) // block
        self._places = functools.lru_cache(1)(functools.partial(_places, self._blocks, zlib.crc32(seed.encode())))

    def __getitem__(self, position: int) -> np.ndarray:
        turn, within = divmod(position, self._block)
        epoch, row = divmod((turn * self._workers + self._worker) * self._block + within, self._count)
        block, within = divmod(row, self._block)
        if block < self._blocks:
            row = self._places(epoch, block // PAGE)[block % PAGE] * self._block + within
        return self._rows[row]


def training_batches(
    rows: RowSet,
    cfg: DataConfig,
    shape: tuple[int, ...],
    eos_id: int | None,
    bag_size: int,
    consumed: int,
    share: slice = slice(None),
    worker: tuple[int, int] = (0, 1),
) -> "grain.DatasetIterator[Batch]":
    """Endless batches, after the first `consumed` rows. The order of rows does not depend on `shape`.

    `share` picks from the last axis of rows in `shape`, for a host that reads only its own. `worker` is an index and
    a count, for runs that divide the rows between them. Each counts `consumed` in its own rows.
    """
    import grain  # It brings Orbax, which a run imports while its step compiles.

    seeds = [f"rows {cfg.seed}" + f" of source {i}" * bool(i) for i in range(len(rows.parts))]
    sources = [
        _Shuffled(part, cfg.shuffle_block_rows, seed, worker) for part, seed in zip(rows.parts, seeds, strict=True)
    ]
    count = math.prod(shape[:-1]) * bag_size
    ours = np.arange(count).reshape(*shape[:-1], bag_size)[..., share, :]

    def row_at(position: int) -> np.ndarray:
        if len(sources) == 1:
            return sources[0][position]
        before, after = rows_taken(position, cfg.weights), rows_taken(position + 1, cfg.weights)
        return next(source[i] for source, i, j in zip(sources, before, after, strict=True) if j > i)

    def batch_at(step: int) -> Batch:
        some = [row_at(consumed + step * count + i) for i in ours.ravel().tolist()]
        return make_batch(some, (*ours.shape[:-1], shape[-1]), eos_id, bag_size)

    options = grain.ReadOptions(num_threads=min(cfg.prefetch, 1), prefetch_buffer_size=cfg.prefetch)
    return grain.MapDataset.range(ENDLESS).map(batch_at).to_iter_dataset(options).__iter__()

"""The order in which training reads its rows: a global shuffle, new in each epoch, through Grain."""

import math
import zlib

import grain

from oxjax.config.schema import DataConfig
from oxjax.data.batch import Batch, make_batch
from oxjax.data.corpus import Rows

ENDLESS = 1 << 62  # Grain's own "infinite" length overflows once it is sliced.


def training_batches(
    rows: Rows, cfg: DataConfig, shape: tuple[int, ...], eos_id: int | None, bag_size: int, consumed: int
) -> grain.DatasetIterator[Batch]:
    """Endless batches, after the first `consumed` rows. The order of rows does not depend on `shape`."""
    # In Grain, seed s + 1 repeats the second epoch of seed s, so neighbouring seeds are hashed apart.
    order = grain.MapDataset.source(rows).shuffle(zlib.crc32(f"rows {cfg.seed}".encode())).repeat()
    count = math.prod(shape[:-1]) * bag_size
    batches = order[consumed:ENDLESS].batch(count, batch_fn=lambda some: make_batch(some, shape, eos_id, bag_size))
    options = grain.ReadOptions(num_threads=min(cfg.prefetch, 1), prefetch_buffer_size=cfg.prefetch)
    return batches.to_iter_dataset(options).__iter__()

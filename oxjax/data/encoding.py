"""Documents to token ids, shard by shard. Where a shard ends depends only on the documents before it."""

import collections
import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from oxjax.data import documents
from oxjax.data.documents import KEPT, Document
from oxjax.data.shards import Counts
from oxjax.errors import UserError
from oxjax.tokenizer import Tokenizer

SHARD_BYTES = 1 << 26  # Of text. This much work is lost to a kill, and a shard's ids are held in memory.
BATCH_BYTES = (1 << 18) * min(32, os.cpu_count() or 1)
PIECE_COST = 64  # A batch of tiny pieces is as large as if each had this many more bytes.


class Piece(NamedTuple):
    shard: int
    data: str | np.ndarray
    size: int  # Bytes.
    first: bool  # Of its document.
    last: bool
    fate: str
    packed: bool
    long: bool  # Its document may span shards.


def pieces(stream: Iterable[Document], tokenizer: Tokenizer | None) -> Iterator[Piece]:
    shard = filled = 0
    for data, fate, packed in stream:
        long = isinstance(data, Iterator)
        parts: Iterable[tuple[Any, str | None]] = [(data, None)]
        if isinstance(data, Iterator) or (isinstance(data, str) and len(data) > documents.PIECE):
            parts = itertools.pairwise(itertools.chain(documents.pieces(data), [None]))
        for i, (part, following) in enumerate(parts):
            size = _size(part, tokenizer)
            if fate == KEPT:
                if filled >= SHARD_BYTES and (long or not i):
                    shard, filled = shard + 1, 0
                filled += size
            yield Piece(shard, part, size, not i, following is None, fate, packed, long)


def _size(data: str | np.ndarray, tokenizer: Tokenizer | None) -> int:
    """Ids count as the text that they stand for, so that they give the same shards."""
    if isinstance(data, str):
        return len(data if data.isascii() else data.encode())
    return max(1, int(tokenizer.byte_counts[data].sum())) if tokenizer else 4 * len(data)


def encoded(stream: Iterable[Piece], tokenizer: Tokenizer | None, special: bool) -> Iterator[tuple[Piece, np.ndarray]]:
    """The tokenizer's own threads work on two batches, so that they stay busy while the next one is read."""

    def encode(batch: list[Piece]) -> list[tuple[Piece, np.ndarray]]:
        texts = [(piece.data, piece.first) for piece in batch if isinstance(piece.data, str)]
        if tokenizer:
            skip = " " if tokenizer.adds_space else ""
            ids = iter(tokenizer.codec.encode([x if first else x.removeprefix(skip) for x, first in texts], special))
        elif any(text for text, _ in texts):
            raise UserError("the data has text beside token ids from an unknown tokenizer: give --tokenizer")
        else:
            ids = itertools.repeat(np.empty(0, int))
        return [(piece, next(ids) if isinstance(piece.data, str) else piece.data) for piece in batch]

    waiting: collections.deque[Future] = collections.deque()
    with ThreadPoolExecutor(2) as pool:
        for batch in _batches(stream):
            waiting.append(pool.submit(encode, batch))
            if len(waiting) > 2:
                yield from waiting.popleft().result()
        for future in waiting:
            yield from future.result()


def _batches(stream: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in stream:
        batch.append(piece)
        if (size := size + piece.size + PIECE_COST) >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def assemble(
    shard: Iterable[tuple[Piece, np.ndarray]], eos_id: int | None, min_tokens: int, dtype: str
) -> tuple[bytearray, Counts, int | None]:
    """A shard's bytes; its counts; and the length of its rows, if it holds only packed rows of one length.

    Dropped documents were tokenized too, to be counted. One that spans shards counts in the shard where it ends.
    """
    stored, data, start, lengths = np.dtype(dtype).newbyteorder("<"), bytearray(), 0, set()
    eos = b"" if eos_id is None else np.array(eos_id, stored).tobytes()
    counts: Counts = collections.defaultdict(lambda: {"documents": 0, "tokens": 0})
    for piece, ids in shard:
        data += ids.astype(stored).data
        if not piece.last:
            continue
        ended = piece.packed or (isinstance(piece.data, np.ndarray) and ids[-1] == eos_id)
        if not ended and (piece.size or not piece.first):
            data += eos
        tokens = (len(data) - start) // stored.itemsize
        short = piece.fate == KEPT and tokens < min_tokens and not piece.packed and not piece.long
        count = counts["min_tokens" if short else piece.fate]
        count["documents"] += 1
        count["tokens"] += tokens
        if short or piece.fate != KEPT:
            del data[start:]
        else:
            lengths.add(tokens if piece.packed else None)
        start = len(data)
    counts[KEPT]["tokens"] = len(data) // stored.itemsize
    return data, dict(counts), lengths.pop() if len(lengths) == 1 else None

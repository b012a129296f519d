"""Loss, perplexity and bits per byte. Sums are kept over all rows, so the batch size changes nothing."""

import functools
import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from oxjax.config.fields import Count, build, convert
from oxjax.config.schema import DataConfig, LossConfig
from oxjax.data.corpus import read_whole
from oxjax.data.dataset import Batch, Dataset, make_batch
from oxjax.data.sources import training_sources
from oxjax.errors import UserError
from oxjax.model.decoder import Model
from oxjax.model.loss import cross_entropy
from oxjax.model.params import Params
from oxjax.model.trained import TrainedModel, require_model

PathLike = str | os.PathLike[str]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    loss: float  # Nats for each predicted token.
    perplexity: float
    bits_per_byte: float | None  # None without a tokenizer.
    tokens: int  # Predicted: all but the first of each document.


def evaluate(
    model: TrainedModel,
    data: PathLike | Sequence[PathLike],
    *,
    seq_len: int | None = None,
    batch_size: int = 4,
    split: str | None = None,
    column: str | None = None,
    separator: str | None = None,
) -> Evaluation:
    """Scores every token of `data`, in rows of `seq_len` (that of training, or up to 2,048 for an imported model).

    Nothing is filtered. `split`, `column` and `separator` say how to read it, as the config's fields of those names do.
    """
    require_model(model)
    paths = [os.fspath(path) for path in ([data] if isinstance(data, str | os.PathLike) else data)]
    if seq_len is None and model.foreign:  # Perplexity depends on it, and the user has not chosen it anywhere.
        log.info("Scoring in rows of %s tokens (--seq-len)", f"{model.seq_len:,}")
    seq_len = convert(Count | None, seq_len, "seq_len") or model.seq_len
    batch_size = convert(Count, batch_size, "batch_size")
    if not paths:
        raise UserError("there is no data to evaluate on: give at least one path")
    model.warn_beyond_context(seq_len)
    reading = {"paths": paths, "split": [split] if split else [], "column": [column] if column else []}
    cfg = build(DataConfig, reading | {"separator": separator, "doc_masking": model.doc_masking})
    vocab_size = len(model.model.head(model.params))
    rows = read_whole(training_sources(cfg)[0], cfg, model.tokenizer, vocab_size).dataset(seq_len)
    nats_of = functools.partial(_nats, model.model, LossConfig(), model.params)
    if (result := score(model, rows, range(len(rows)), min(batch_size, len(rows)) or 1, nats_of)) is None:
        raise UserError(f"too little text: {', '.join(paths)} has no token to predict")
    return result


def score(
    model: TrainedModel, rows: Dataset, chosen: Sequence[int], batch_size: int, nats_of: Callable[[Batch], float]
) -> Evaluation | None:
    sums, tokens, size = [], 0, 0
    for start in range(0, len(chosen), batch_size):
        some = [rows[i] for i in chosen[start : start + batch_size]]
        batch = make_batch(some, (batch_size, rows.seq_len))
        sums.append(float(nats_of(batch)))  # One at a time, as collectives need.
        targets = batch.targets[batch.loss_mask > 0]
        tokens += len(targets)
        size += int(model.tokenizer.byte_counts[targets].sum()) if model.tokenizer else 0
    if not tokens:
        return None
    nats = math.fsum(sums)
    with np.errstate(over="ignore"):
        return Evaluation(
            nats / tokens, float(np.exp(nats / tokens)), nats / math.log(2) / size if size else None, tokens
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _nats(model: Model, cfg: LossConfig, params: Params, batch: Batch) -> jax.Array:
    hidden = model(params, batch.tokens, batch.segment_ids).hidden
    return cross_entropy(hidden, model.head(params), batch.targets, batch.loss_mask, cfg)[1]

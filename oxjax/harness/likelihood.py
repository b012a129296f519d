"""The log-probabilities of many short continuations. Texts are packed into rows of a few lengths, as documents."""

import bisect
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from oxjax.model import Model
from oxjax.params import Params
from oxjax.trained import TrainedModel

SHORTEST_ROW = 256  # Longer rows are powers of two, and each length is one program.
BATCH_TOKENS = 2048
PIECE = 128  # Positions whose logits exist at once.
Ids = tuple[int, ...]


def likelihoods(
    model: TrainedModel, texts: Sequence[tuple[Ids, int]], batch_size: int | None
) -> Iterator[tuple[int, float, bool]]:
    """Of the last so many tokens of each text: its index, their log-probability, and whether all are the likeliest."""
    readers: dict[Ids, list[int]] = {}  # Choices of one token each have the same input, which is read once.
    for i, (ids, _) in enumerate(texts):
        readers.setdefault(ids[:-1], []).append(i)
    for rows, shape in _batches(list(readers), batch_size):
        tokens, segments = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        scored: list[tuple[int, int, int]] = []  # The text, the place in the batch, and the token that follows there.
        for r, row in enumerate(rows):
            end = 0
            for segment, inputs in enumerate(row, 1):
                start, end = end, end + len(inputs)
                tokens[r, start:end], segments[r, start:end] = inputs, segment
                for i in readers[inputs]:
                    ids, count = texts[i]
                    scored += [(i, r * shape[1] + end - back, ids[-back]) for back in range(1, count + 1)]
        if not scored:
            continue
        hidden = _hidden(model.model, model.params, tokens, segments)
        owners, places, targets = np.array(scored, np.int32).T
        pieces = (np.pad(x, (0, -len(x) % PIECE)).reshape(-1, PIECE) for x in (places, targets))
        results = [_scores(model.model, model.params, hidden, *piece) for piece in zip(*pieces, strict=True)]
        log_p, greedy = (np.concatenate(x)[: len(owners)] for x in zip(*results, strict=True))
        for i in np.unique(owners):
            yield int(i), float(log_p[owners == i].sum(dtype=np.float64)), bool(greedy[owners == i].all())


def _batches(inputs: list[Ids], batch_size: int | None) -> Iterator[tuple[list[list[Ids]], tuple[int, int]]]:
    """The longest first, so that a lack of memory shows at once."""
    inputs.sort(key=len)
    while inputs:
        length = max(SHORTEST_ROW, 1 << (len(inputs[-1]) - 1).bit_length())
        rows: list[list[Ids]] = [[] for _ in range(batch_size or max(1, BATCH_TOKENS // length))]
        for row in rows:
            room = length
            while fitting := bisect.bisect_right(inputs, room, key=len):  # The longest that still fits.
                row.append(inputs.pop(fitting - 1))
                room -= len(row[-1])
        yield rows, (len(rows), length)


@functools.partial(jax.jit, static_argnums=0)
def _hidden(model: Model, params: Params, tokens: Int[Array, "B T"], segments: Int[Array, "B T"]) -> Array:
    return model(params, tokens[..., None], segments).hidden.reshape(tokens.size, -1)


@functools.partial(jax.jit, static_argnums=0)
def _scores(
    model: Model, params: Params, hidden: Float[Array, "N D"], places: Int[Array, " P"], targets: Int[Array, " P"]
) -> tuple[Array, Array]:
    logits = model.logits(params, hidden[None, places])[0]
    return jax.nn.log_softmax(logits)[jnp.arange(len(targets)), targets], logits.argmax(-1) == targets

import contextlib

import numpy as np
import pytest

from oxjax.config.schema import DataConfig
from oxjax.data.batch import make_batch
from oxjax.data.corpus import prepare_corpus
from oxjax.data.loader import training_batches
from tests.helpers import tiny

ROWS = 500


@pytest.fixture
def corpus(tmp_path):
    """Token i is i, so a row's first token says where it came from."""
    np.arange(4 * ROWS + 103, dtype="<u4").tofile(path := tmp_path / "sorted.bin")
    return prepare_corpus(
        tiny({"data.paths": [path], "data.val_tokens": 100, "train.seq_len": 4, "model.vocab_size": 4000})
    )


def order(corpus, count, rows=4, consumed=0, **settings):
    with contextlib.closing(
        training_batches(corpus.train, DataConfig(**settings), (rows, 4), None, 1, consumed)
    ) as batches:
        return np.concatenate([next(batches).tokens[:, 0, 0] // 4 for _ in range(count // rows)])


def test_each_epoch_is_a_new_thorough_shuffle(corpus):
    first, second = order(corpus, 2 * ROWS).reshape(2, ROWS)
    for epoch in (first, second):
        assert sorted(epoch) == list(range(ROWS))
        assert abs(np.corrcoef(epoch, np.arange(ROWS))[0, 1]) < 0.15
        assert np.abs(np.diff(epoch)).mean() > 0.28 * ROWS  # A third, for a uniform shuffle.
    other_seed = order(corpus, ROWS, seed=1)
    assert max((a == b).mean() for a, b in [(first, second), (first, other_seed), (second, other_seed)]) < 0.05


@pytest.mark.parametrize(("rows", "consumed", "prefetch"), [(1, 7, 0), (10, ROWS - 13, 3)])
def test_the_stream_continues_from_any_count_at_any_batch_size(corpus, rows, consumed, prefetch):
    want = order(corpus, 2 * ROWS)[consumed : consumed + 40]
    assert order(corpus, 40, rows, consumed, prefetch=prefetch).tolist() == want.tolist()


def test_every_token_is_a_target_once_and_held_out_ones_are_never_trained_on(corpus):
    train, held_out = (np.concatenate([row[1:] for row in rows]).tolist() for rows in (corpus.train, corpus.held_out))
    assert train == list(range(1, 4 * ROWS + 1))
    assert held_out == list(range(4 * ROWS + 4, 4 * ROWS + 103))


def test_documents_and_padding():
    batch = make_batch([np.array([5, 1, 6, 1, 1]), np.array([7, 8])], (3, 4), eos_id=1)
    assert batch.segment_ids.tolist() == [[1, 1, 2, 2], [1, 1, 0, 0], [0, 0, 0, 0]]
    assert (batch.targets * batch.weights)[..., 0].tolist() == [[1, 0, 1, 0], [8, 0, 0, 0], [0, 0, 0, 0]]

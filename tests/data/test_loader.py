import contextlib
import random

import jax
import numpy as np
import pytest

from oxjax.config.schema import DataConfig, LossConfig
from oxjax.data import loader
from oxjax.data.corpus import prepare_corpus
from oxjax.data.dataset import ConcatDataset, Example
from oxjax.data.loader import sequences_per_source, training_batches
from oxjax.evaluation.perplexity import score
from oxjax.model.decoder import Model
from oxjax.model.trained import TrainedModel
from oxjax.training.objectives import NextTokenLoss
from oxjax.training.step import gradients
from tests.data.samples import corpus_of, json_lines, write
from tests.helpers import batch_of, random_params, tiny

ROWS = 500


def sorted_corpus(*sizes, **data):
    """Token i is i, counted through all the files, so a row's first token says where it came from."""
    ends = np.cumsum(sizes)
    paths = [
        write(f"{end}.bin", np.arange(end - n, end, dtype="<u4").tobytes()) for n, end in zip(sizes, ends, strict=True)
    ]
    fields = {f"data.{name}": value for name, value in ({"paths": paths, "val_tokens": 100} | data).items()}
    return prepare_corpus(tiny(fields | {"train.seq_len": 4, "model.vocab_size": 40_000}))


@pytest.fixture
def corpus():
    return sorted_corpus(4 * ROWS + 103)


def order(corpus, count, rows=4, consumed=0, worker=(0, 1), **settings):
    with contextlib.closing(
        training_batches(corpus.train, DataConfig(**settings), (rows, 4), 1, consumed, worker=worker)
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


def test_blocks_of_rows_stay_together(corpus):
    first, second = order(corpus, 2 * ROWS, shuffle_block_rows=12).reshape(2, ROWS)
    for epoch in (first, second):
        blocks = epoch[: ROWS // 12 * 12].reshape(-1, 12)
        assert sorted(epoch) == list(range(ROWS))
        assert (blocks == blocks[:, :1] // 12 * 12 + np.arange(12)).all()
    assert max((first == second).mean(), (first == np.arange(ROWS)).mean()) < 0.2


@pytest.mark.parametrize(("rows", "consumed", "prefetch"), [(1, 7, 0), (10, ROWS - 13, 3)])
def test_the_stream_continues_from_any_count_at_any_batch_size(corpus, rows, consumed, prefetch):
    want = order(corpus, 2 * ROWS)[consumed : consumed + 40]
    assert order(corpus, 40, rows, consumed, prefetch=prefetch).tolist() == want.tolist()


@pytest.mark.parametrize("bag", [1, 2])
def test_one_then_four_then_two_hosts_see_the_same_mixture(bag):
    corpus = sorted_corpus(400, 4000, weights=[1, 1])
    cfg, step = DataConfig(paths=("a", "b"), weights=(1, 1)), 2 * 8 * bag

    def batches(first, count, share=slice(None)):
        with contextlib.closing(training_batches(corpus.train, cfg, (2, 8, 4), bag, first * step, share)) as some:
            return np.stack([next(some).tokens for _ in range(count)])

    want = batches(0, 15)
    for first, hosts in ((0, 1), (5, 4), (10, 2)):
        shares = [batches(first, 5, slice(8 // hosts * i, 8 // hosts * (i + 1))) for i in range(hosts)]
        assert (np.concatenate(shares, axis=2) == want[first : first + 5]).all()
        assert all((share < 400).mean() == 0.5 for share in shares)


def test_sources_mix_by_weight_and_each_has_its_own_epochs():
    corpus = sorted_corpus(401, 4000, weights=[3, 1], val_tokens=0)
    rows = order(corpus, 400, paths=("a", "b"), weights=(3, 1))
    assert sorted(rows[rows < 100]) == sorted([*range(100)] * 3)
    assert len(set(rows[rows >= 100])) == 100


@pytest.mark.parametrize("block", [1, 5])
def test_workers_divide_each_source_of_a_mixture_between_them(block):
    corpus = sorted_corpus(401, 401, weights=[1, 1], val_tokens=0)
    settings = {"paths": ("a", "b"), "weights": (1, 1), "shuffle_block_rows": block}
    shares = [order(corpus, 100, worker=(k, 2), **settings) for k in range(2)]
    assert sorted(np.concatenate(shares)) == list(range(200))
    assert all((share < 100).mean() == 0.5 for share in shares)
    runs = shares[1][shares[1] < 100].reshape(-1, block)
    assert (np.diff(runs) == 1).all()
    assert order(corpus, 20, consumed=7, worker=(1, 2), **settings).tolist() == shares[1][7:27].tolist()


def test_weights_are_exact_and_each_position_has_one_source():
    rng = random.Random(0)
    assert sequences_per_source(2_009_000, [1, 1.009]) == pytest.approx([1_000_000, 1_009_000], abs=1)
    for _ in range(300):
        weights, count = [10 ** rng.uniform(-3, 3) for _ in range(rng.randrange(1, 6))], rng.randrange(10**7)
        before, after = (np.array(sequences_per_source(n, weights)) for n in (count, count + 1))
        assert sorted(after - before) == [0] * (len(weights) - 1) + [1]
        assert before == pytest.approx(count * np.array(weights) / sum(weights), abs=len(weights))


def test_every_token_is_a_target_once_and_held_out_ones_are_never_trained_on(corpus):
    train, held_out = (
        np.concatenate([row.tokens[1:] for row in rows]).tolist() for rows in (corpus.train, corpus.held_out)
    )
    assert train == list(range(1, 4 * ROWS + 1))
    assert held_out == list(range(4 * ROWS + 4, 4 * ROWS + 103))


def test_in_version_1_each_source_of_a_mixture_gives_its_share_of_the_held_out_end():
    corpus = sorted_corpus(100, 300, weights=[1, 1], max_train_rows=30, version=1)
    train, held_out = (
        set(np.concatenate([row.tokens for row in rows]).tolist()) for rows in (corpus.train, corpus.held_out)
    )
    assert held_out == {*range(75, 100), *range(325, 400)}
    assert train == {*range(73), *range(100, 221)}


@pytest.mark.parametrize("seq_len", [5, 6])
def test_packed_rows_stay_as_they_were_stored(seq_len):
    rows = np.arange(60).reshape(10, 6).tolist()
    corpus = corpus_of(write("a.jsonl", json_lines(rows, "input_ids")), seq_len=seq_len, val_tokens=2 * seq_len)
    assert [[row.tokens.tolist() for row in part] for part in (corpus.train, corpus.held_out)] == [rows[:8], rows[8:]]


def test_documents_and_padding():
    batch = batch_of([np.array([5, 1, 6, 1, 1]), np.array([7, 8])], (3, 4), delimiter=1)
    assert batch.segment_ids.tolist() == [[1, 1, 2, 2], [1, 1, 0, 0], [0, 0, 0, 0]]
    assert (batch.targets * batch.loss_mask)[..., 0].tolist() == [[1, 0, 1, 0], [8, 0, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize("count", [1, 2, 3, 4097, 10_000])
def test_the_pages_of_a_shuffle_make_up_a_permutation(count):
    pages = range(-(-count // loader.PAGE))
    assert sorted(place for page in pages for place in loader._permutation(count, 7, 0, page)) == list(range(count))


class InMemory(list):
    seq_len, num_tokens = 4, 5


MASKED = InMemory([Example(np.array([2, 3, 4, 5, 6]), np.array([1, 1, 1, 2, 2]), np.array([0, 0, 1, 1, 1], bool))])


@pytest.mark.parametrize(("bag_size", "targets"), [(1, [[0], [4], [0], [6]]), (2, [[4, 0], [0, 0], [4, 0], [6, 0]])])
def test_an_examples_loss_mask_reaches_the_batch(bag_size, targets):
    batch = next(training_batches(ConcatDataset([MASKED]), DataConfig(prefetch=0), (1, 4), bag_size))
    assert (batch.targets * batch.loss_mask)[0].tolist() == targets


def test_training_and_validation_score_only_the_tokens_in_the_loss_mask():
    model = Model(tiny(vocab_size=9, num_layers=1, pattern=("gqa",)).model)
    params = random_params(model.weights)
    documents = np.array([[[2], [3]], [[5], [0]]])  # Each alone, so that only 4 and 6 are predicted.
    logits = jax.jit(lambda p: model.logits(p, model(p, documents, np.ones((2, 2), np.int32)).hidden))(params)
    logprobs = jax.nn.log_softmax(logits)
    want = pytest.approx(-float(logprobs[0, 1, 4] + logprobs[1, 0, 6]) / 2, rel=1e-5)

    batch = next(training_batches(ConcatDataset([MASKED]), DataConfig(prefetch=0), (1, 1, 4)))
    assert (
        float(jax.jit(lambda p: gradients(model, NextTokenLoss(LossConfig()), p, {}, batch)[2]["loss"])(params)) == want
    )
    result = score(TrainedModel(model, params, None, 4, True, 0), MASKED, [0], 1)
    assert (result.loss, result.tokens) == (want, 2)

import jax
import numpy as np
import pytest

from oxjax.config.schema import LossConfig, TSTConfig
from oxjax.data.dataset import join_sequences, superpose
from oxjax.model.decoder import Model
from oxjax.model.loss import cross_entropy, equalise_slots
from oxjax.storage.checkpoint import Progress
from oxjax.training.objectives import NextTokenLoss
from oxjax.training.schedule import leave_bags, phases
from oxjax.training.step import LossScale, TrainState, gradients
from tests.helpers import Vectors, assert_close, batch_of, random_params, tiny


@pytest.mark.reference
def test_train_tst():
    v = Vectors("train_tst")
    (rows, length, vocab), size = v["in.logits"].shape, v.config["bag_size"]
    batch = superpose(batch_of(v["in.tokens"], (rows, length * size)), size)
    assert_close(v["in.embedding"][batch.tokens].mean(2), v["out.bags"], 2e-5)

    def loss(logits):  # With the identity for a head, the hidden states are the logits.
        weights = equalise_slots(batch.loss_mask)
        return (
            cross_entropy(logits, np.eye(vocab, dtype=np.float32), batch.targets, weights, LossConfig())[0]
            / weights.sum()
        )

    assert_close(jax.value_and_grad(loss)(v["in.logits"]), (v["out.loss"], v["grad.logits"]), 2e-5)


def test_a_bag_enters_the_model_as_the_mean_of_its_embeddings():
    model, ids = Model(tiny(vocab_size=4, num_layers=1, pattern=("gqa",)).model), np.ones((1, 2), np.int32)
    params = random_params(model.weights)
    table = params["embed_tokens.weight"]
    table[3] = (2 * table[0] + table[1]) / 3
    bags, singles = np.array([[[0, 1, 0], [2, 2, 2]]]), np.array([[[3], [2]]])
    assert_close(*(jax.jit(model)(params, tokens, ids).hidden for tokens in (bags, singles)), 1e-5)


def test_single_tokens_as_bags_give_the_same_gradients():
    model = Model(tiny(vocab_size=9, num_layers=1, pattern=("gqa",)).model)
    params, batch = random_params(model.weights), batch_of([np.array([2, 3, 1, 4, 8])], (1, 1, 4), 1)
    run = jax.jit(lambda params, batch: gradients(model, NextTokenLoss(LossConfig(z_loss=0.1)), params, {}, batch))
    assert_close(run(params, batch.as_bags(3)), run(params, batch), 1e-5)


def test_bags_respect_documents_and_joins():
    rows = [np.array([2, 3, 1, 4, 9]), np.array([5, 6, 7, 8, 9])]  # 1 ends a document.
    batch = superpose(join_sequences(batch_of(rows, (1, 2, 4), 1)), 2)
    assert batch.tokens[0].tolist() == [[2, 3], [1, 4], [5, 6], [7, 8]]
    assert batch.segment_ids[0].tolist() == [1, 2, 3, 3]
    assert (batch.targets * batch.loss_mask)[0].tolist() == [[1, 0], [0, 0], [7, 8], [9, 0]]


def test_slots_share_the_weight_equally_and_empty_ones_are_skipped():
    assert_close(equalise_slots(np.float32([[1, 1, 0], [1, 0, 0]])), np.array([[0.75, 1.5, 0], [0.75, 0, 0]]), 1e-6)


def test_an_extended_run_never_returns_to_bags():
    cfg = TSTConfig(bag_size=6, phase_fraction=0.3)
    assert phases(cfg, Progress("", None, total_steps=28_820)) == [(8646, 6), (28_820, 1)]
    assert phases(cfg, Progress("", None, step=20, total_steps=1000, bag_size=6)) == [(300, 6), (1000, 1)]
    assert phases(cfg, Progress("", None, step=100, total_steps=1000, bag_size=1)) == [(1000, 1)]


@pytest.mark.parametrize(("shift", "reset"), [(True, False), (False, True)])
def test_the_switch_options(shift, reset):
    params = {"layers.0.mixer.A_log": np.float32([2]), "layers.0.mixer.D": np.float32([2])}
    cfg = TSTConfig(alog_shift_at_switch=shift, reset_opt_at_switch=reset)
    weights = Model(tiny(vocab_size=4, num_layers=1, pattern=("mamba2",)).model).weights
    state = leave_bags(cfg, weights, TrainState(params, {}, {"count": np.int32(7)}, LossScale.start()), 6)
    assert_close(state.params, params | {"layers.0.mixer.A_log": np.float32([2 - shift * np.log(6)])}, 1e-6)
    assert state.optimizer["count"] == (0 if reset else 7)

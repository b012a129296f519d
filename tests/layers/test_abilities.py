"""The layers do what they are for: small models learn, or fail to learn, tasks that need one particular ability."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oxjax.config.fields import build
from oxjax.config.model import ModelConfig
from oxjax.config.schema import MeshConfig
from oxjax.model.decoder import Model
from oxjax.model.params import initialise
from oxjax.model.sharding import make_mesh

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
FAST = {"xla_backend_optimization_level": 3}  # Unlike the other tests, these are mostly arithmetic.
KEYS, PAIRS = 16, 6


def recall(rng, rows):
    """Pairs of a key and a value, then the same pairs in another order. A key's second mention asks for its value."""
    keys = rng.permuted(np.tile(np.arange(KEYS), (rows, 1)), axis=1)[:, :PAIRS]
    pairs = np.stack([keys, KEYS + rng.integers(KEYS, size=keys.shape)], axis=-1)
    again = np.take_along_axis(pairs, rng.random((rows, PAIRS, 1)).argsort(1), axis=1)
    tokens = np.concatenate([pairs, again], axis=1).reshape(rows, -1)
    targets = np.full_like(tokens, -1)
    targets[:, 2 * PAIRS :: 2] = again[..., 1]
    return tokens, targets


def parity(rng, rows, length=24):
    """A start token, then bits. Each position is asked for the parity of the bits so far."""
    tokens = rng.integers(2, size=(rows, length))
    tokens[:, 0] = 2
    return tokens, tokens.cumsum(1) % 2


def short_parities_first(rng, rows):
    """The paper's curriculum: the length grows during training."""
    tokens, targets = parity(rng, rows)
    length = tokens.shape[1]
    return tokens, np.where(np.arange(length) < np.geomspace(4, 3 * length, rows)[:, None], targets, -1)


def train(task, steps, rate, seed=0, **settings):
    """Gives a function from tokens to the most likely answers. A target of −1 asks for nothing."""
    model, rng = Model(build(ModelConfig, {"tie_embeddings": False} | settings)), np.random.default_rng(seed)
    schedule = optax.warmup_cosine_decay_schedule(0, rate, 20, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule, b2=0.95))

    def logits(params, tokens):
        return model.logits(params, model(params, tokens[..., None], jnp.ones_like(tokens)).hidden)

    def loss(params, tokens, targets):
        return optax.softmax_cross_entropy_with_integer_labels(logits(params, tokens), targets).mean(where=targets >= 0)

    def step(carry, batch):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, *batch), state)
        return (optax.apply_updates(params, updates), state), None

    def run(params, batches):
        return jax.lax.scan(step, (params, optimizer.init(params)), batches)[0][0]

    params = initialise(model.weights, seed, make_mesh(MeshConfig(), jax.devices()[:1]))
    params = jax.jit(run, compiler_options=FAST)(params, [x.reshape(steps, 32, -1) for x in task(rng, steps * 32)])
    return lambda tokens: np.asarray(jax.jit(logits)(params, tokens)).argmax(-1)


def accuracy(answer, task, first=0):
    tokens, targets = task(np.random.default_rng(99), 256)
    return (answer(tokens) == targets)[:, first:][targets[:, first:] >= 0].mean()


@pytest.mark.parametrize(
    ("kind", "layers", "steps", "rate", "section"),
    [
        ("gqa", 2, 1500, 0.003, {"heads": 2, "head_dim": 16, "qk_norm": True, "rotary_dim": 8, "rope_theta": 10}),
        ("gdn2", 1, 400, 0.01, {"heads": 1, "head_dim": 32}),
    ],
    ids=["gqa", "gdn2"],
)
def test_associative_recall(kind, layers, steps, rate, section):
    """Guessing among the values not yet asked for is right less than half the time."""
    model = {"vocab_size": 2 * KEYS, "hidden_size": 32, "num_layers": layers, "init_std": 0.1, kind: section}
    assert accuracy(train(recall, steps, rate, pattern=[kind], **model), recall) > 0.95


@pytest.mark.parametrize(
    ("kind", "rotation", "learns"),
    [("mamba3", {"rope_fraction": 1}, True), ("mamba3", {"rope_fraction": 0}, False), ("mamba2", {}, False)],
    ids=["mamba3", "mamba3-without-rotation", "mamba2"],
)
def test_parity_needs_rotation(kind, rotation, learns):
    """Judged from 16 bits on. A few bits can be counted without rotation."""
    section = {"heads": 8, "head_dim": 2, "state_size": 8} | rotation
    model = {"vocab_size": 3, "hidden_size": 16, "num_layers": 1, "init_std": 0.3, kind: section}
    answer = train(short_parities_first, 1000, 0.02, pattern=[kind], **model)
    assert accuracy(answer, lambda rng, rows: parity(rng, rows, 3)) > 0.95  # Failure is not for want of training.
    score = accuracy(answer, parity, first=16)
    assert score > 0.95 if learns else score < 0.65

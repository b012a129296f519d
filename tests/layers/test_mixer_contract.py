"""What every mixer promises. A new mixer adds its settings to CASES and inherits all of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oxjax
from oxjax.config.fields import build
from oxjax.config.model import MIXERS, ModelConfig
from oxjax.model.decoder import Model
from oxjax.model.trained import TrainedModel
from tests.helpers import assert_close, random_params, segments
from tests.layers.mixer_helpers import in_pieces, run_mixer

CASES = {
    "gqa": {"heads": 4, "kv_heads": 2, "head_dim": 8, "rotary_dim": 4, "qk_norm": True, "rope_theta": 500},
    "gqa-window": {"heads": 2, "kv_heads": 1, "head_dim": 8, "window": 20, "output_gate": True},
    "mla": {"heads": 2, "q_latent_dim": 12, "kv_latent_dim": 10, "head_dim": 8, "rotary_dim": 4, "value_dim": 6},
    "mamba1": {"state_size": 4, "dt_rank": 3, "conv_size": 3},
    "mamba2": {"heads": 4, "head_dim": 8, "state_size": 6, "groups": 2, "conv_size": 3},
    "mamba3": {"heads": 4, "head_dim": 8, "state_size": 8, "groups": 2},
    "mamba3-mimo": {"heads": 2, "head_dim": 8, "state_size": 8, "mimo_rank": 3, "conv_size": 3, "output_norm": True},
    "gdn2": {"heads": 2, "head_dim": 8, "conv_size": 3, "allow_neg_eigval": True, "gate_in_kernel": True},
}
LENGTHS = [63, 1, 1, 62, 2, 21], [1, 64, 63, 22]  # Documents start on, before and after chunk edges.
PACKED = segments(*LENGTHS)
X = np.random.default_rng(0).normal(size=(*PACKED.shape, 16)).astype(np.float32)
every_mixer = pytest.mark.parametrize("case", CASES)
every_type = pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("bfloat16", marks=[pytest.mark.slow, pytest.mark.older_jax])]
)
OUTPUTS, GRADIENTS = {"float32": 2e-5, "bfloat16": 0.05}, {"float32": 1e-4, "bfloat16": 0.1}


@functools.cache
def setup(case):
    """A case is named for its mixer, with anything after a dash to tell several of them apart."""
    kind = case.partition("-")[0]
    cfg = build(
        ModelConfig, {"vocab_size": 20, "hidden_size": 16, "num_layers": 1, "pattern": [kind], kind: CASES[case]}
    )
    params, prefix = random_params(Model(cfg).weights), "layers.0.mixer."
    return cfg, {name.removeprefix(prefix): w for name, w in params.items() if name.startswith(prefix)}


@functools.cache
def _pullback(case):
    return jax.jit(lambda x, ids, dy: jax.vjp(lambda x: run_mixer(*setup(case), x, ids)[0], x)[1](dy)[0])


def output(case, x=X, ids=PACKED):
    return np.asarray(run_mixer(*setup(case), x, ids)[0])


def test_every_mixer_is_covered():
    assert {case.partition("-")[0] for case in CASES} == set(MIXERS)


@every_mixer
@every_type
def test_packed_equals_separate(case, dtype):
    packed, dy = X.astype(dtype), np.cos(X).astype(dtype)
    y, dx = output(case, packed), _pullback(case)(packed, PACKED, dy)
    for document in range(1, PACKED.max() + 1):
        own = document == PACKED
        first = np.argsort(~own, axis=1, kind="stable")  # The document alone at the start, and padding after it.
        ids = np.take_along_axis(own, first, 1).astype(np.int32)
        x, cotangent = (np.take_along_axis(v * own[..., None], first[..., None], 1) for v in (packed, dy))
        assert_close(output(case, x, ids)[ids == 1], y[own], OUTPUTS[dtype])
        assert_close(_pullback(case)(x, ids, cotangent)[ids == 1], dx[own], GRADIENTS[dtype])


@every_mixer
@every_type
def test_gradients_reach_only_earlier_tokens_of_the_same_document(case, dtype):
    for t in (0, 62, 63, 64, 65, 127, 128, 129):
        dy = np.zeros(X.shape, dtype)
        dy[:, t] = 1
        reached = np.abs(_pullback(case)(X.astype(dtype), PACKED, dy)).max(-1) > 0
        allowed = (PACKED[:, t : t + 1] == PACKED) & (np.arange(PACKED.shape[1]) <= t)
        assert not (reached & ~allowed).any()
        assert reached[:, t].all()


@every_mixer
@pytest.mark.parametrize("size", [1, 75])
@every_type
def test_split_equals_whole(case, size, dtype):
    assert_close(in_pieces(*setup(case), X.astype(dtype), PACKED, size), output(case, X.astype(dtype)), OUTPUTS[dtype])


@every_mixer
@every_type
def test_padded_equals_unpadded(case, dtype):
    rng, want = np.random.default_rng(1), output(case, X.astype(dtype))[:, :100]

    def spread(real):
        x, ids = 9 * rng.normal(size=X.shape).astype(np.float32), np.zeros_like(PACKED)
        x[real], ids[real] = X[:, :100].reshape(200, -1), PACKED[:, :100].ravel()
        return x.astype(dtype), ids

    at_the_ends = np.array([[0] * 50 + [1] * 100, [0] * 13 + [1] * 100 + [0] * 37], bool)
    assert_close(output(case, *spread(at_the_ends))[at_the_ends].reshape(want.shape), want, OUTPUTS[dtype])
    for real in (at_the_ends, rng.permuted(at_the_ends, axis=1)):  # With a cache, padding may stand anywhere.
        for size in (1, 75):
            assert_close(in_pieces(*setup(case), *spread(real), size)[real].reshape(want.shape), want, OUTPUTS[dtype])


@every_mixer
def test_bfloat16_stays_within_5_percent(case):
    y = output(case, jnp.asarray(X, jnp.bfloat16))
    assert y.dtype == jnp.bfloat16
    assert_close(y, output(case), 0.05)


@every_mixer
def test_exported_equals_trained(case, tmp_path):
    model = Model(setup(case)[0])
    params = random_params(model.weights)
    loaded = oxjax.load_model(oxjax.export(TrainedModel(model, params, None, 150, True, 1), tmp_path), dtype="float32")
    assert loaded.model == model
    assert_close(loaded.params, params, 0)

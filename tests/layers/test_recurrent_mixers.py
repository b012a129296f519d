"""Mamba-1, Mamba-3 and Gated DeltaNet-2 against their authors' layers, and their initial weights."""

import math

import jax
import numpy as np
import pytest

from oxjax.config.model import GDN2Config, Mamba1Config, Mamba3Config, ModelConfig
from oxjax.model.decoder import Model
from tests.helpers import Vectors
from tests.layers.mixer_helpers import assert_matches_upstream


def mixer_weights(kind, **settings):
    weights = Model(ModelConfig(vocab_size=2, pattern=(kind,), **{"num_layers": 1} | settings)).weights
    return {name.removeprefix("layers.0.mixer."): w for name, w in weights.items() if "layers.0.mixer." in name}


@pytest.mark.reference
@pytest.mark.parametrize(("name", "gate_in_kernel"), [("layer_gdn2", False), ("layer_gdn2_neg_eigval", True)])
def test_gdn2(name, gate_in_kernel):
    c = (v := Vectors(name)).config
    same = {key: c[key] for key in ("head_dim", "conv_size", "norm_eps", "allow_neg_eigval")}
    gdn2 = GDN2Config(heads=c["num_heads"], gate_in_kernel=gate_in_kernel, **same)
    assert_matches_upstream(ModelConfig(hidden_size=c["hidden_size"], pattern=("gdn2",), gdn2=gdn2), v)


@pytest.mark.reference
def test_layer_mamba1():
    c = (v := Vectors("layer_mamba1")).config
    mamba1 = Mamba1Config(
        expand=c["expand"], state_size=c["state_size"], dt_rank=c["time_step_rank"], conv_size=c["conv_kernel"]
    )
    assert_matches_upstream(ModelConfig(hidden_size=c["hidden_size"], pattern=("mamba1",), mamba1=mamba1), v)


@pytest.mark.reference
@pytest.mark.parametrize("name", [f"layer_mamba3_{kind}" for kind in ("siso", "siso_norm", "mimo", "mimo_norm")])
def test_mamba3(name):
    c = (v := Vectors(name)).config
    mamba3 = Mamba3Config(
        heads=c["expand"] * c["d_model"] // c["headdim"],
        head_dim=c["headdim"],
        state_size=c["d_state"],
        groups=c["ngroups"],
        mimo_rank=c["mimo_rank"],
        rope_fraction=c["rope_fraction"],
        output_norm=c["is_outproj_norm"],
    )
    assert_matches_upstream(ModelConfig(hidden_size=c["d_model"], pattern=("mamba3",), mamba3=mamba3), v)


def test_gdn2_has_the_parameters_of_oleanders_layer():
    weights = mixer_weights("gdn2", hidden_size=576, gdn2=GDN2Config(heads=9, head_dim=64))
    assert sum(w.size for w in weights.values()) == 2_146_249


def uniform(bound):
    return lambda w: (
        np.quantile(w, [0, 0.25, 0.5, 1]) == pytest.approx(bound * np.array([-1, -0.5, 0, 1]), abs=bound / 20)
    )


def constant(value):
    return lambda w: np.allclose(w, value)


def normal(std):
    return lambda w: np.quantile(w, [0.0228, 0.5, 0.8413]) == pytest.approx([-2 * std, 0, std], abs=std / 10)


def step_size(w):
    return uniform(1)(np.log10(np.log1p(np.exp(w))) + 2)


MAMBA = {"in_proj.weight": uniform(40**-0.5), "out_proj.weight": uniform((80 * 3) ** -0.5), "D": constant(1)}
MAMBA |= {"conv1d.weight": uniform(0.5), "conv1d.bias": uniform(0.5)}
INITIAL = {
    "mamba1": MAMBA | {
        "x_proj.weight": uniform(80**-0.5),
        "dt_proj.weight": uniform(math.ceil(40 / 16) ** -0.5),
        "dt_proj.bias": step_size,
        "A_log": constant(np.log(np.arange(1, 17))),
    },
    "mamba3": MAMBA | {"dt_bias": step_size, "mimo_x": constant(0.25), "mimo_o": constant(0.25)}
    | dict.fromkeys(["B_norm.weight", "C_norm.weight", "B_bias", "C_bias", "mimo_z", "norm.weight"], constant(1)),
    "gdn2": {
        **{f"{name}_proj.weight": normal(0.03) for name in "qkvbwo"},
        **{f"{name}_conv1d.weight": normal(0.03) for name in "qkv"},
        **{f"{name}_proj.{i}.weight": normal(0.03) for name in "fg" for i in (0, 1)},
        "g_proj.1.bias": constant(0),
        "o_norm.weight": constant(1),
        "A_log": lambda w: uniform(7.5)(np.exp(w) - 8.5),
        "dt_bias": step_size,
    },
}  # fmt: skip


@pytest.mark.parametrize("kind", INITIAL)
def test_initial_distributions(kind):
    mamba3 = Mamba3Config(heads=5, head_dim=16, mimo_rank=4, conv_size=4, output_norm=True)
    weights = mixer_weights(kind, hidden_size=40, num_layers=3, init_std=0.03, mamba3=mamba3)
    assert set(weights) == set(INITIAL[kind])
    for name, w in weights.items():  # Some weights are too small to judge, so each draws one large sample.
        assert INITIAL[kind][name](np.asarray(w.init(jax.random.key(0), (512, 16)))), name

"""One step is the same however it is split, recomputed, sharded or computed."""

import functools

import jax
import numpy as np
import pytest

from oxjax.training.plan import make_plan
from oxjax.training.step import LossScale, TrainState, named, shardings_of
from tests.helpers import assert_close, batch_of, random_params, tiny
from tests.kernels.mosaic_helpers import needs_mosaic

RNG = np.random.default_rng(0)
ROWS = [RNG.integers(1, 20, length) for length in (33, 2, 33, 5, 17, 33, 3, 30)]  # Very uneven; 1 ends a document.
BASE = {
    "train.batch_size": 8,
    "model.num_layers": 3,
    "model.pattern": ["mamba2+mlp", "mla+moe", "gqa"],
    "loss.z_loss": 0.01,
    "model.moe.router": "sigmoid",
}


@functools.cache
def compiled(*overrides):
    plan = make_plan(tiny(BASE | dict(overrides)), 20)
    return plan, plan.compile_step()


def start(plan, scale=None):
    params = random_params(plan.model.weights)
    state = TrainState(params, {}, jax.jit(plan.optimizer.init)(params), scale or LossScale.start())
    return jax.device_put(state, shardings_of(plan.state))


def steps(overrides, count=1):
    plan, step = compiled(*overrides.items())
    state, history = start(plan), []
    for _ in range(count):
        state, metrics = step(state, batch_of(ROWS, plan.shape, 1), 1.0)
        history.append(metrics)
    return named(state), history


def assert_same_step(overrides):
    """After one step the momenta are the gradients, so they are compared too."""
    (state, metrics), (want, want_metrics) = steps(overrides), steps({})
    assert set(metrics[0]) == {"loss", "balance_loss", "grad_norm", "load"}
    assert_close(metrics, want_metrics, 1e-5)
    for name in want:
        assert_close(state[name], want[name], 2e-3 if name.startswith("params") else 2e-4, name)
    return state


@pytest.mark.slow
def test_accumulation_and_rematerialisation_change_nothing():
    assert_same_step({"train.batch_size": 2, "train.grad_accum": 4, "train.remat": True, "loss.chunk_tokens": 24})


@pytest.mark.parametrize(
    "mesh",
    [
        (2, 1, 2, 1),
        pytest.param((1, 2, 1, 2), marks=[pytest.mark.slow, pytest.mark.older_jax]),
        pytest.param((1, 1, 1, 4), marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    ],
)
def test_four_devices_equal_one(mesh):
    state = assert_same_step(dict(zip(("mesh.data", "mesh.fsdp", "mesh.expert", "mesh.tensor"), mesh, strict=True)))
    for name in ("params:layers.1.mlp.experts.up_proj", "trace:layers.1.mlp.experts.up_proj"):
        assert state[name].addressable_shards[0].data.shape == (4 // mesh[2], 32 // mesh[3], 32 // mesh[1])


def test_the_selection_bias_moves_against_the_load():
    (plan, _), name = compiled(), "layers.1.mlp.gate.selection_bias"
    params, batch = random_params(plan.model.weights), batch_of(ROWS, plan.shape[1:], 1)
    load = jax.jit(plan.model)(params, batch.tokens, batch.segment_ids).routing[1].load
    assert load.sum() == 2 * (batch.segment_ids != 0).sum()
    assert_close(steps({})[0][f"params:{name}"] - params[name], 0.001 * np.sign(load.mean() - load), 1e-3)


@pytest.mark.older_jax
@pytest.mark.slow
def test_every_weight_moves_in_bfloat16_and_the_loss_follows_float32():
    state, history = steps({"train.dtype": "bfloat16"}, 3)
    for name, w in random_params(compiled()[0].model.weights).items():
        assert state[f"params:{name}"].dtype == np.float32
        assert (state[f"params:{name}"] != w).mean() > 0.7, name
    assert_close([m["loss"] for m in history], [m["loss"] for m in steps({}, 3)[1]], 0.03)


@pytest.mark.slow
def test_float16_skips_an_overflow_and_halves_its_scale():
    plan, step = compiled(("train.dtype", "float16"))
    batch, before = batch_of(ROWS, plan.shape, 1), jax.device_get(named(start(plan)))
    state, metrics = step(start(plan, LossScale(np.float32(2**30), np.int32(5))), batch, 1.0)
    assert not np.isfinite(metrics["grad_norm"])
    assert_close(named(state), before | {"loss_scale": 2**29}, 0)

    state, metrics = step(start(plan, LossScale(np.float32(2**10), np.int32(1999))), batch, 1.0)
    assert_close(metrics["grad_norm"], steps({})[1][0]["grad_norm"], 0.01)
    assert (state.scale.loss_scale, state.scale.good_steps) == (2**11, 0)


HYBRIDS = {
    "mamba2 and mla": {"model.mamba2.heads": 1, "model.mla.heads": 1, "model.num_layers": 2},
    # The fourth block of attention residuals has enough sources and sublayers to be read in two phases.
    "gdn2 and gqa": {"model.pattern": ["gdn2+mlp", "gqa+mlp", "gqa+mlp", "gqa+mlp"], "model.num_layers": 4}
    | {"model.attn_res_block": 2, "model.gdn2.heads": 1, "model.gqa.heads": 1, "model.gqa.kv_heads": 1}
    | {"model.gqa.head_dim": 16, "model.gqa.qk_norm": True, "model.gqa.value_residual": True},
}


@needs_mosaic
@pytest.mark.slow
@pytest.mark.parametrize("hybrid", HYBRIDS)
def test_training_through_the_interpreted_kernels_gives_the_chunked_losses(hybrid):
    histories = []
    for kernels in ("pallas_interpret", "chunked"):
        plan = make_plan(tiny(BASE | {"train.batch_size": 1, "kernels": kernels} | HYBRIDS[hybrid]), 20)
        step = plan.compile_step()
        assert ("callback" in step.as_text()) == (kernels == "pallas_interpret")
        state, history = start(plan), []
        for _ in range(3):
            state, metrics = step(state, batch_of([ROWS[0]], plan.shape, 1), 1.0)
            history.append(metrics | {"load": {}})  # A count, which a near tie may change.
        histories.append(history)
    assert_close(*histories, 1e-3)
    assert hybrid == "mamba2 and mla" or set(plan.model.operations) == {
        "delta_rule",
        "attention",
        "short_conv",
        "gated_norm",
        "residual_mix",
        "residual_norm",
        "cross_entropy",
    }

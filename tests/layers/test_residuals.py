"""Attention residuals, value residual and the output gate."""

import dataclasses
import re

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import unflatten_dict

from kernels_pallas.residual_norm.reference import attend
from oxjax.config.fields import build
from oxjax.config.model import ModelConfig
from oxjax.model.cache import Context
from oxjax.model.decoder import Model
from oxjax.model.mixers.gqa import GQA
from tests.helpers import Vectors, assert_close, random_params, tiny

RENAMES = [
    (r"^embeddings", "embed_tokens"),
    (r"res_proj\.weight", "read.query"),
    (r"res_norm\.weight", "read.norm"),
    (r"\.attn([._])", r".mixer\1"),
]


def ours(tensors, model):
    """Upstream's tensors under our names, without those of reads that have only one source."""
    for pattern, replacement in RENAMES:
        tensors = {re.sub(pattern, replacement, name): x for name, x in tensors.items()}
    return {name: x.reshape(model.weights[name].shape) for name, x in tensors.items() if name in model.weights}


@pytest.mark.reference
def test_op_attnres():
    v = Vectors("op_attnres")

    def read(i):
        return attend(tuple(i["sources"]), i["query"] * i["norm_weight"], v.config["eps"])

    y, pull = jax.vjp(jax.jit(read), v.under("in."))
    assert_close(y, v["out.y"], 2e-5)
    assert_close(pull(v["cot.y"])[0], v.under("grad."), 1e-4)


@pytest.mark.reference
@pytest.mark.parametrize("block", [None, 1, 2, 4, 8])
def test_model_hybrid(block):
    c = (v := Vectors("model_hybrid")).config
    fields = {key: c[key] for key in ("vocab_size", "hidden_size", "norm_eps", "tie_embeddings", "gdn2")}
    fields |= {
        "num_layers": c["num_groups"] * len(c["group_pattern"]),
        "pattern": [f"{m}+mlp" for m in c["group_pattern"]],
    }
    fields |= {"mlp": {"width": c["mlp_hidden"]}, "gqa": {k.removeprefix("q_"): x for k, x in c["gqa"].items()}}
    model = Model(build(ModelConfig, fields | {"attn_res_block": block}))
    params, ids = ours(v.under("param."), model), v["in.ids"]

    def run(params, segment_ids):
        z = model.logits(params, model(params, ids[..., None], segment_ids).hidden)
        return optax.softmax_cross_entropy_with_integer_labels(z[:, :-1], ids[:, 1:]).mean(), z

    if block != 4:
        logits = jax.jit(run)(params, np.ones_like(ids))[1]
        return assert_close(logits, v[f"out.logits_block{block}" if block else "out.logits_plain"], 1e-4)
    with_gradients, want = jax.jit(jax.value_and_grad(run, has_aux=True)), ours(v.under("grad."), model)
    (loss, logits), grads = with_gradients(params, np.ones_like(ids))
    assert_close((loss, logits), (v["out.loss_block4"], v["out.logits_block4"]), 1e-4)
    assert_close({name: grads[name] for name in want}, want, 1e-3)
    assert_close(with_gradients(params, v["in.segment_ids"] + 1)[0][1], v["out.logits_block4_packed"], 1e-4)


def gqa(params, x, first_values=None, **settings):
    cfg = tiny().model
    cfg = dataclasses.replace(cfg, gqa=dataclasses.replace(cfg.gqa, **settings))
    ctx = Context.of(np.ones(x.shape[:2], np.int32), None, (("attention", "reference"),)).replace(
        first_values=first_values
    )
    return jax.jit(GQA(cfg, cfg.gqa).apply)({"params": unflatten_dict(params, sep=".")}, x, ctx, None)[:2]


def test_value_residual_and_output_gate_equal_plain_attention_with_other_weights():
    weights = Model(tiny(vocab_size=8, num_layers=1, pattern=("gqa",)).model).weights
    first, second = (
        {k.partition("mixer.")[2]: w for k, w in random_params(weights, i).items() if "mixer." in k} for i in (0, 1)
    )
    x = np.random.default_rng(0).normal(size=(1, 9, 32)).astype(np.float32)

    y, ctx = gqa(first, x, value_residual=True)
    assert_close(y, gqa(first, x)[0], 1e-6)
    y, later = gqa(second | {"value_mix": np.float32([0.3, 0.9])}, x, ctx.first_values, value_residual=True)
    blended = second | {"v_proj.weight": 0.3 * first["v_proj.weight"] + 0.9 * second["v_proj.weight"]}
    assert_close(y, gqa(blended, x)[0], 1e-5)
    assert_close(later.first_values, ctx.first_values, 0)

    gate = second["q_proj.weight"]
    heads = gqa(first | {"o_proj.weight": np.eye(32, dtype=np.float32)}, x)[0]
    want = (heads * jax.nn.sigmoid(x @ gate.T)) @ first["o_proj.weight"].T
    assert_close(gqa(first | {"gate_proj.weight": gate}, x, output_gate=True)[0], want, 1e-5)


def test_a_bfloat16_residual_stream_rounds_and_no_more():
    cfg = tiny(vocab_size=8, pattern=("gqa+mlp",), attn_res_block=2).model
    params, ids = random_params(Model(cfg).weights), np.arange(8)[None]
    exact, rounded = (
        jax.jit(Model(dataclasses.replace(cfg, residual_dtype=dtype)))(params, ids[..., None], np.ones_like(ids)).hidden
        for dtype in ("float32", "bfloat16")
    )
    assert 1e-4 < np.abs(rounded - exact).max() < 0.05


@pytest.mark.parametrize(
    ("dtype", "stream"), [("bfloat16", "bfloat16"), ("float16", "float32"), ("float32", "float32")]
)
def test_a_residual_stream_of_type_auto_is_bfloat16_only_beside_bfloat16_products(dtype, stream):
    def program(residual_dtype):
        model = Model(
            tiny(vocab_size=8, pattern=("gqa+mlp",), num_layers=1, residual_dtype=residual_dtype).model, dtype
        )
        ids = np.ones((1, 4), np.int32)
        return jax.jit(lambda params: model(params, ids[..., None], ids)).lower(random_params(model.weights)).as_text()

    assert [program("auto") == program(kind) for kind in ("bfloat16", "float32")] == [
        stream == "bfloat16",
        stream == "float32",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("block", "pattern", "layers"), [(3, ("gqa+mlp",), 6), (9, ("gqa", "gqa+mlp"), 12)])
def test_reading_in_two_phases_equals_reading_in_one(block, pattern, layers, monkeypatch):
    """The first has blocks that end inside a layer, and the second more reads than one pass takes."""
    model = Model(tiny(vocab_size=8, pattern=pattern, num_layers=layers, attn_res_block=block).model)
    params, ids = random_params(model.weights), np.arange(8)[None]

    def outcome():
        return jax.jit(jax.value_and_grad(lambda p: model(p, ids[..., None], np.ones_like(ids)).hidden[0, :, 0].sum()))(
            params
        )

    assert "residual_mix" in model.operations
    two = outcome()
    monkeypatch.setattr("oxjax.model.decoder.premixed_layers", lambda _: {})
    assert_close(two, outcome(), 2e-4)

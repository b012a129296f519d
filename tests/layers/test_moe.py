import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from kernels_pallas.grouped_matmul import chunked
from oxjax.config.model import ModelConfig, MoEConfig
from oxjax.model.cache import Context
from oxjax.model.moe import MoE
from tests.helpers import Vectors, assert_close


def unfused(tensors):
    """Upstream keeps an expert's gate and up matrices as one."""
    gate, up = np.split(tensors.pop("experts.gate_up_proj"), 2, axis=1)
    return unflatten_dict(tensors | {"experts.gate_proj": gate, "experts.up_proj": up}, sep=".")


def upstream(router="softmax"):
    c = (v := Vectors("layer_moe")).config
    cfg = MoEConfig(experts=c["num_experts"], top_k=c["experts_per_tok"], width=c["intermediate_size"], router=router)
    params = unfused(
        v.under("param.") | ({"gate.selection_bias": v["in.selection_bias"]} if router == "sigmoid" else {})
    )

    def run(params, x, real):
        ctx = Context.of(real.astype(np.int32))
        return MoE(ModelConfig(), cfg).apply({"params": params}, x, ctx, method="with_routing")

    return v, params, jax.jit(run)


@pytest.mark.reference
@pytest.mark.parametrize("router", ["unnormalised", "sigmoid"])
def test_layer_moe_with_other_routers(router):
    v, params, run = upstream(router)
    assert_close(run(params, v["in.x"], np.ones(v["in.x"].shape[:2], bool))[0], v[f"out.y_{router}"], 2e-5)


@pytest.mark.reference
def test_layer_moe():
    v, params, run = upstream()
    y, pull = jax.vjp(lambda params, x: run(params, x, np.ones(x.shape[:2], bool))[0], params, v["in.x"])
    assert_close(y, v["out.y"], 2e-5)
    d_params, dx = pull(v["cot.y"])
    assert_close(d_params | {"x": dx}, unfused(v.under("grad.")), 1e-4)


@pytest.mark.reference
def test_balance_loss_and_its_gradient_ignore_padding():
    v, params, run = upstream()
    row = v["in.x"].reshape(1, -1, v["in.x"].shape[-1])  # Upstream takes the loss over all its tokens together.
    x, real = np.concatenate([row, row[:, :9] + 1], axis=1), np.arange(row.shape[1] + 9)[None] < row.shape[1]
    loss, grads = jax.value_and_grad(lambda params: run(params, x, real)[1].balance[0])(params)
    assert_close(loss, v["out.balance_loss"], 2e-5)
    assert_close(grads["gate"]["weight"], v["out.balance_loss_grad_gate"], 1e-4)


@pytest.mark.reference
@pytest.mark.parametrize("router", ["softmax", "sigmoid"])
def test_the_z_loss_is_that_of_the_real_tokens_logits(router):
    v, params, run = upstream(router)
    batch, time, _ = v["in.x"].shape
    logits = v["out.router_logits"].reshape(batch, time, -1)[:, :30]
    routing = run(params, v["in.x"], np.tile(np.arange(time) < 30, (batch, 1)))[1]
    assert_close(routing.z_loss, (np.log(np.exp(logits).sum(-1)) ** 2).mean(1), 2e-5)


@pytest.mark.parametrize("experts", [4, 32])
def test_rows_multiplied_follow_the_choices_not_the_experts(experts, monkeypatch):
    rows, multiplied, matmul = 8192, [], chunked.matmul

    def counted(spec, block, *rest):
        jax.debug.callback(lambda block: multiplied.append((spec, len(block))), block)
        return matmul(spec, block, *rest)

    monkeypatch.setattr(chunked, "matmul", counted)
    sizes = jax.numpy.asarray(np.random.default_rng(0).multinomial(rows, [1 / experts] * experts))
    x, w = np.ones((rows, 2), np.float32), np.ones((experts, 3, 2), np.float32)
    jax.value_and_grad(lambda x, w: chunked.grouped_matmul(x, w, sizes).sum(), (0, 1))(x, w)
    jax.effects_barrier()
    for product in ("MI,OI->MO", "MO,OI->MI", "MO,MI->OI"):
        assert rows <= sum(count for spec, count in multiplied if spec == product) <= 1.25 * rows

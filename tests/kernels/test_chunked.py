"""Each chunked form equals its reference and the upstream vectors, in values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.attention import attention
from kernels_pallas.attention import chunked as chunked_attention
from kernels_pallas.grouped_matmul import grouped_matmul
from kernels_pallas.precision import matmul
from kernels_pallas.short_conv import short_conv
from kernels_pallas.ssd import ssd
from tests.helpers import Vectors, assert_close, segments

EDGES = segments([63, 1, 1, 62, 2, 21], [1, 64, 63, 22])  # Documents start on, before and after chunk edges.


def normal(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def with_gradients(fn, *args):
    @jax.jit
    def run(*args):
        out, pull = jax.vjp(fn, *args)
        return out, pull(jax.tree.map(lambda y: jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype), out))

    return run(*args)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 3e-2)])
@pytest.mark.parametrize(("groups", "window"), [(1, None), (2, 20)])
def test_attention(groups, window, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(chunked_attention, "KEPT", 128)  # The second block recomputes its weights.
    qkv = [jnp.asarray(x, dtype) for x in normal(0, (2, 150, 4, 12), (2, 150, groups, 12), (2, 150, groups, 10))]
    got, want = (
        with_gradients(lambda *x, i=i: attention(*x, EDGES, window=window, implementation=i), *qkv)
        for i in ("chunked", "reference")
    )
    assert_close(got, want, tolerance)


@pytest.mark.parametrize("window", [None, 20])
def test_attention_reference_equals_jax(window):
    q, k, v = normal(1, (2, 150, 4, 8), (2, 150, 2, 8), (2, 150, 2, 8))
    mask, sides = (EDGES[:, :, None] == EDGES[:, None])[:, None], window and (window - 1, 0)
    want = jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, local_window_size=sides)
    assert_close(attention(q, k, v, EDGES, window=window, implementation="reference"), want, 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 3e-2)])
@pytest.mark.parametrize("groups", [1, 2])
def test_ssd(groups, dtype, tolerance):
    x, a, b, c, state = normal(2, (2, 150, 4, 8), (2, 150, 4), *[(2, 150, groups, 6)] * 2, (2, 4, 8, 6))
    x, b, c = (jnp.asarray(v, dtype) for v in (x, b, c))
    got, want = (
        with_gradients(
            lambda x, a, b, c, s, i=i: ssd(x, a, b, c, EDGES, s, implementation=i), x, -0.1 * abs(a), b, c, state
        )
        for i in ("chunked", "reference")
    )
    assert_close(got, want, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 3e-2)])
@pytest.mark.parametrize(("tokens", "taps", "length"), [(148, 4, None), (67, 3, 0.5), (2, 4, None), (6, 1, None)])
def test_short_conv(tokens, taps, length, dtype, tolerance):
    x, *weights = normal(8, (2, tokens, 2, 8), (taps, 2, 8), (2, 8))
    positions = np.array([[np.sum(row[:t] == row[t]) for t in range(tokens)] for row in EDGES], np.int32)
    got, want = (
        with_gradients(
            lambda *v, i=i: short_conv(*v, positions, lengths=[length], implementation=i),
            jnp.asarray(x, dtype),
            *weights,
        )
        for i in ("chunked", "reference")
    )
    assert_close(got, want, tolerance)


def test_ssd_with_extreme_decays_against_float64():
    x, b, c = normal(3, (1, 150, 2, 4), (1, 150, 1, 4), (1, 150, 1, 4))
    a = -np.random.default_rng(3).choice([0, 1e-6, 0.1, 30, 100], (1, 150, 2)).astype(np.float32)

    def recurrence(x, a, b, c):
        def step(s, t):
            s = jnp.exp(t[1])[:, None, None] * s + t[0][..., None] * t[2]
            return s, s @ t[3][0]

        return jax.lax.scan(step, jnp.zeros((2, 4, 4)), (x[0], a[0], b[0], c[0]))[1][None]

    got = with_gradients(lambda *v: ssd(*v, np.ones((1, 150), np.int32))[0], x, a, b, c)
    with jax.enable_x64():
        want = with_gradients(recurrence, *(v.astype(np.float64) for v in (x, a, b, c)))
    assert_close(got, want, 3e-4)  # A chunk's sum of log-decays reaches −2,000, where float32 resolves 1e-4.


@pytest.mark.reference
@pytest.mark.parametrize("implementation", ["reference", "chunked"])
def test_op_ssd(implementation):
    v = Vectors("op_ssd")
    inputs = v.under("in.")
    packing = inputs.pop("segment_ids")

    def run(i, seg):
        x, log_decay = i["x"] * i["dt"][..., None], i["A"] * i["dt"]
        return ssd(x, log_decay, i["B"], i["C"], seg, i["state"], implementation=implementation)

    out, pull = jax.vjp(jax.jit(lambda i: run(i, np.ones_like(packing))), inputs)
    assert_close(out, (v["out.y"], v["out.state"]), 2e-5)
    assert_close(pull((v["cot.y"], v["cot.state"]))[0], v.under("grad."), 1e-4)
    assert_close(jax.jit(run)(inputs | {"state": None}, packing)[0], v["out.y_packed"], 2e-5)


@pytest.mark.parametrize("rows", [5, 300])
@pytest.mark.older_jax
def test_grouped_matmul_for_any_sizes(rows):
    x, w = map(jnp.asarray, normal(4, (rows, 12), (5, 7, 12)))
    both = jax.jit(
        lambda sizes: [
            with_gradients(lambda x, w, i=i: grouped_matmul(x, w, sizes, implementation=i), x, w)
            for i in ("chunked", "reference")
        ]
    )
    rng = np.random.default_rng(4)
    for _ in range(30):  # Very uneven, with empty groups, and sometimes rows left over.
        sizes = rng.multinomial(rows - rng.integers(2), rng.dirichlet([0.3] * 5))
        assert_close(*both(sizes), 1e-5)
    assert_close(grouped_matmul(x, w, jnp.asarray(sizes)), jax.lax.ragged_dot(x, w.mT, jnp.asarray(sizes)), 1e-5)


@pytest.mark.older_jax
def test_matmul_is_an_einsum_for_any_layout():
    rng = np.random.default_rng(5)
    for _ in range(40):
        homes = {axis: rng.choice(["ab", "ac", "bc", "abc"]) for axis in "IJKLM"}
        size = {axis: rng.integers(1, 4) for axis in homes}
        layouts = [[axis for axis in homes if side in homes[axis]] for side in "abc"]
        a, b, c = ("".join(rng.permutation(x) if rng.random() < 0.3 else x) for x in layouts)
        x, y = normal(6, [size[axis] for axis in a], [size[axis] for axis in b])
        assert_close(matmul(f"{a},{b}->{c}", x, y, "float32"), np.einsum(f"{a},{b}->{c}", x, y), 1e-4)


def test_backward_products_keep_the_compute_type():
    x, w = normal(7, (4, 8), (6, 8))
    text = (
        jax.jit(jax.grad(lambda x, w: (matmul("TI,OI->TO", x, w, "bfloat16") ** 2).sum(), (0, 1))).lower(x, w).as_text()
    )
    products = [line.split(" : ")[-1].split("->")[0] for line in text.splitlines() if "dot_general" in line]
    assert [operands.count("bf16") for operands in products] == [2, 2, 2]


def test_an_unknown_implementation_is_refused():
    with pytest.raises(ValueError, match="'flash' must be one of"):
        attention(*normal(0, *[(2, 150, 1, 4)] * 3), EDGES, implementation="flash")

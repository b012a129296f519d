"""The SSD kernels equal the reference and upstream's vectors under the race-detecting interpreter."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from kernels_pallas.ssd import mosaic, reference
from tests.kernels.mosaic_helpers import TOLERANCE, assert_all_close, documents, needs_mosaic, normal, with_gradients

pytestmark = [needs_mosaic, pytest.mark.slow]

NAMES = "y", "final_state", "dx", "d_log_decay", "db", "dc", "d_state"
T = 150

kernel = with_gradients(lambda ids, x, a, b, c, state: mosaic.ssd(x, a, b, c, ids, state, interpret=True))
specification = with_gradients(lambda ids, x, a, b, c, state: reference.ssd(x, a, b, c, ids, state))


def problem(batch=1, length=T, heads=1, groups=1, head_size=64, state_size=64, dtype="float32", rate=0.02):
    x, dy = (normal(seed, batch, length, heads, head_size, dtype=dtype) for seed in (0, 1))
    b, c = (normal(seed, batch, length, groups, state_size, dtype=dtype) for seed in (2, 3))
    state, d_final = (normal(seed, batch, heads, head_size, state_size) for seed in (4, 5))
    return [x, -rate * np.abs(normal(6, batch, length, heads)), b, c, state], (dy, d_final)


def assert_equals_reference(ids, inputs, cotangents, tolerance=TOLERANCE["float32"]):
    assert_all_close(NAMES, kernel(ids, inputs, cotangents), specification(ids, inputs, cotangents), tolerance)


@pytest.mark.parametrize("starts", [[], [63, 129], [64, 128], [65, 127], [1, 2, 63, 64, 65, 149]], ids=str)
def test_documents(starts):
    assert_equals_reference(documents(T, starts) + 5, *problem())


@pytest.mark.parametrize("log_decay", [0.0, -100.0, -1e9, -np.inf])
def test_extreme_decays_among_mild_ones(log_decay):
    inputs, cotangents = problem()
    inputs[1][:, [3, 4, 63, 70, 128]] = log_decay
    # The sums of log-decays reach 300, where float32's steps are 3e-5.
    assert_equals_reference(documents(T, [100]), inputs, cotangents, tolerance=1e-4)


@pytest.mark.parametrize("log_decay", [-1e-4, -0.1, -8.0])
def test_bfloat16_keeps_the_gradient_of_the_decay(log_decay):
    """At −8 that gradient is 3,000 times smaller than the terms dy·y and dx·x whose difference it is."""
    inputs, cotangents = problem(dtype="bfloat16")
    inputs[1][:] = log_decay
    assert_equals_reference(documents(T, [140]), inputs, cotangents, TOLERANCE["bfloat16"])


@pytest.mark.parametrize(
    ("batch", "length", "heads", "groups", "head_size", "state_size", "dtype"),
    [(2, 66, 2, 2, 72, 80, "float32"), (1, 128, 4, 2, 16, 128, "float16")],
)
def test_shapes_and_types(batch, length, heads, groups, head_size, state_size, dtype):
    ids = documents(length, *([20 + 45 * row] for row in range(batch)))
    inputs, cotangents = problem(batch, length, heads, groups, head_size, state_size, dtype)
    assert_equals_reference(ids, inputs, cotangents, TOLERANCE[dtype])


def test_no_gradient_crosses_a_document_boundary():
    ids = documents(T, [40, 100])
    inputs, (dy, d_final) = problem()
    _, _, *gradients, d_state = kernel(ids, inputs, (dy * (ids == 1)[..., None, None], 0 * d_final))
    assert not d_state.any()
    for gradient in map(np.asarray, gradients):
        assert gradient[ids == 1].any()
        assert not gradient[ids != 1].any()


@pytest.mark.reference
@pytest.mark.older_jax
def test_upstream_vectors():
    path = Path(os.environ.get("OXJAX_TEST_DATA", "")) / "reference" / "op_ssd.safetensors"
    if "OXJAX_TEST_DATA" not in os.environ or not path.exists():
        pytest.skip("OXJAX_TEST_DATA must name a folder that holds reference/op_ssd.safetensors")
    data = load_file(path)

    @with_gradients
    def run(ids, x, dt, a, b, c, state):
        return mosaic.ssd(x * dt[..., None], a * dt, b, c, ids, state, interpret=True)

    names = "x", "dt", "A", "B", "C", "state"
    inputs, ids = [data[f"in.{name}"] for name in names], data["in.segment_ids"]
    y, state, *gradients = run(0 * ids, inputs, (data["cot.y"], data["cot.state"]))
    assert_all_close(["y", "state"], [y, state], [data["out.y"], data["out.state"]], 2e-5)
    assert_all_close(names, gradients, [data[f"grad.{name}"] for name in names], 1e-4)

    x, dt, a, b, c, state = inputs
    packed, _ = mosaic.ssd(x * dt[..., None], a * dt, b, c, ids, 0 * state, interpret=True)
    assert_all_close(["y_packed"], [packed], [data["out.y_packed"]], 2e-5)


@pytest.mark.parametrize(
    ("changes", "interpret", "message"),
    [
        ({}, False, "x is float32"),
        ({"state_size": 129}, True, "at most 128, not 129"),
        ({"heads": 3, "groups": 2}, True, "must divide"),
        ({"length": T - 1}, True, "Shapes disagree: segment_ids"),
    ],
)
def test_refuses_what_it_cannot_take(changes, interpret, message):
    *inputs, state = problem(**changes)[0]
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: mosaic.ssd(*inputs, documents(T, []), state, interpret=interpret))

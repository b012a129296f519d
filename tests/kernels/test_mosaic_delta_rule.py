"""The delta rule's kernels equal the reference under the race-detecting interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.cases import Case
from tests.helpers import exhaustive
from tests.kernels.mosaic_helpers import TOLERANCE, assert_kernel_equals_reference, documents, needs_mosaic, normal

pytestmark = [needs_mosaic, pytest.mark.slow]

# Repeated keys amplify rounding, and A_log's gradient is one number: a sum of thousands of terms that mostly cancel.
ILL_CONDITIONED = {"float32": TOLERANCE["float32"], "bfloat16": 2**-5, "float16": 2**-8}
T = 130
SIZES = {"B": 1, "T": T, "H": 1, "K": 64, "V": 64}
CASE, BFLOAT16 = (Case("delta_rule", dtype, SIZES) for dtype in ("float32", "bfloat16"))


@pytest.mark.parametrize("starts", [[1, 2, 63, 64, 65, 129], *map(exhaustive, ([], [63, 127], [64, 128]))], ids=str)
def test_documents(starts):
    assert_kernel_equals_reference(CASE, documents(T, starts) + 5)


@pytest.mark.parametrize("case", [CASE, BFLOAT16], ids=lambda case: case.dtype)
@pytest.mark.parametrize("erase", [1, 1.5])
def test_strong_decays_and_then_one_key_repeated_with_none(case, erase):
    arrays = {name: np.array(x) for name, x in case.inputs[1].items()}
    arrays["g"][:] = -np.random.default_rng(0).choice([0, 1e-6, 0.1, 30, 100, np.inf], arrays["g"].shape)
    arrays["k"][:, 64:], arrays["g"][:, 64:], arrays["erase"][:, 64:] = arrays["k"][:, 0], 0, erase
    assert_kernel_equals_reference(case, documents(T, []), ILL_CONDITIONED[case.dtype], **arrays)


@pytest.mark.older_jax
def test_bfloat16_keeps_the_gradient_of_a_strong_decay():
    """It is 3,000 times smaller than the terms q ⊙ dq and k ⊙ dk, whose difference it is."""
    assert_kernel_equals_reference(BFLOAT16, g=np.full((1, T, 1, 64), -8, np.float32))


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        ("float32", {"T": 20, "H": 2, "K": 16, "V": 24}),
        exhaustive("float32", {"B": 2, "T": 66, "H": 2, "K": 72, "V": 128}),
        exhaustive("float16", {"T": 70, "K": 128}),
    ],
    ids=str,
)
def test_shapes_and_types_with_the_gate_inside(dtype, sizes):
    case = Case("delta_rule", dtype, SIZES | sizes, {"gate": True})
    f = case.inputs[1]["g"].at[:, 3].set(-jnp.inf).at[:, 5].set(100).at[:, 7].set(-20)  # Padding, and both extremes.
    assert_kernel_equals_reference(case, tolerance=ILL_CONDITIONED[dtype], g=f)


def test_no_gradient_crosses_a_document_boundary():
    ids, (_, arrays, (do, d_final)) = documents(T, [40, 100]), CASE.inputs
    _, gradients = CASE.program("pallas_interpret", ids, arrays, [do * (ids == 1)[..., None, None], 0 * d_final])
    assert not gradients.pop("state").any()
    for name, gradient in gradients.items():
        assert gradient[ids == 1].any(), name
        assert not gradient[ids != 1].any(), name


@pytest.mark.parametrize(
    ("sizes", "implementation", "message"),
    [({}, "pallas", "q is float32"), ({"V": 129}, "pallas_interpret", "up to 128, not 64 and 129")],
)
def test_refuses_what_it_cannot_take(sizes, implementation, message):
    case = Case("delta_rule", "float32", SIZES | sizes)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: case.forward(implementation, *case.draw(jax.random.key(0))))


def test_refuses_a_state_of_another_shape():
    with pytest.raises(ValueError, match="Shapes disagree: state"):
        CASE.forward("pallas_interpret", CASE.inputs[0], CASE.inputs[1] | {"state": normal(0, 1, 1, 64, 32)})


@pytest.mark.parametrize(
    ("dtype", "sizes"), [("float32", {"T": 70, "K": 16}), exhaustive("bfloat16", {"T": 64, "H": 2, "K": 128})], ids=str
)
@pytest.mark.older_jax
def test_the_gates_are_formed_inside_and_skip_padding(dtype, sizes):
    case = Case("gated_delta_rule", dtype, {"B": 1, "H": 1} | sizes, {"erase_limit": 2.0})
    logits = case.inputs[1]["logits"].at[:, 3].set(200).at[:, 8].set(-200)
    assert_kernel_equals_reference(case, tolerance=ILL_CONDITIONED[dtype], logits=logits)

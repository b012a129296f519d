"""The smaller kernels, and Mamba-3 on SSD's, equal their references under the race-detecting interpreter."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from kernels_pallas import aot, cases
from kernels_pallas.cases import Case
from kernels_pallas.dispatch import MeshAxes
from kernels_pallas.residual_norm import residual_norm
from tests.helpers import assert_close, exhaustive
from tests.kernels.mosaic_helpers import assert_kernel_equals_reference, documents, needs_mosaic

pytestmark = [needs_mosaic, pytest.mark.slow]

NORM = {"eps": 1e-2, "kept": "float32"}


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [("float32", {"B": 1, "T": 19, "E": 6, "N": 4}), exhaustive("bfloat16", {"B": 2, "T": 17, "E": 70, "N": 20})],
    ids=str,
)
@pytest.mark.older_jax
def test_selective_scan(dtype, sizes):
    case = Case("selective_scan", dtype, sizes)
    ids = documents(sizes["T"], *([7, 8, 9, 16], [1, 15])[: sizes["B"]])
    assert_kernel_equals_reference(case, ids, dt=case.inputs[1]["dt"].at[:, 4].set(300).at[:, 11].set(0))


@pytest.mark.parametrize(("rank", "dtype"), [(1, "float32"), exhaustive(4, "float32"), (2, "bfloat16")])
def test_mamba3(rank, dtype):
    length = 132 // rank
    case = Case("mamba3", dtype, {"B": 1, "T": length, "H": 1, "R": rank, "P": 16, "N": 64})
    strong = case.inputs[1]["log_decay"].at[:, 5].set(-100)
    ids = documents(length, [64 // rank - 1, 64 // rank, 128 // rank + 1])
    assert_kernel_equals_reference(case, ids, 1e-4 if dtype == "float32" else None, log_decay=strong)


GROUPED = Case("grouped_matmul", "float32", {"M": 150, "E": 4, "I": 72, "O": 16})


@pytest.mark.parametrize("sizes", [[63, 1, 1, 85], [0, 64, 0, 64], [0, 0, 0, 0], [150, 0, 0, 0]], ids=str)
@pytest.mark.older_jax
def test_grouped_matmul(sizes):
    assert_kernel_equals_reference(GROUPED, np.int32(sizes))


def test_grouped_matmul_with_wide_tiles_and_groups_summed_in_shares():
    case = Case("grouped_matmul", "bfloat16", {"M": 2048, "E": 2, "I": 128, "O": 192})
    assert_kernel_equals_reference(case, np.int32([1, 2000]))


@pytest.mark.parametrize(
    ("dtype", "sizes", "options"),
    [
        ("float32", {"B": 2, "T": 36, "H": 1, "K": 128, "W": 4}, {"lengths": [0.5, None], "bias": False}),
        exhaustive("float32", {"B": 1, "T": 32, "H": 3, "K": 24, "W": 3}, {"lengths": [1.0]}),
        ("bfloat16", {"B": 16, "T": 18, "H": 1, "K": 64, "W": 4}, {}),
        exhaustive("bfloat16", {"B": 8, "T": 16, "H": 2, "K": 128, "W": 4}, {"lengths": [1.0]}),
        exhaustive("float16", {"B": 8, "T": 1, "H": 1, "K": 70, "W": 1}, {}),
    ],
    ids=str,
)
@pytest.mark.older_jax
def test_short_conv(dtype, sizes, options):
    at = np.arange(sizes["T"])
    starts = [np.isin(at, ([15, 16, 31, 32, 33], [14, 30], [])[row % 3]) for row in range(sizes["B"])]
    positions = (at - np.maximum.accumulate(at * np.array(starts), axis=1)).astype(np.int32)
    assert_kernel_equals_reference(Case("short_conv", dtype, sizes, options), positions)


@pytest.mark.parametrize(
    ("dtype", "kept", "sources", "width"),
    [("float32", "float32", 3, 72), ("bfloat16", "float32", 1, 1100), exhaustive("bfloat16", "bfloat16", 8, 576)],
)
@pytest.mark.older_jax
def test_residual_norm(dtype, kept, sources, width):
    sizes = {"B": 1, "T": 5, "S": sources, "D": width}
    assert_kernel_equals_reference(Case("residual_norm", dtype, sizes, {"eps": 1e-2, "kept": kept}))


@pytest.mark.parametrize(
    ("operation", "dtype", "sizes"),
    [
        ("residual_mix", "float32", {"S": 2, "Q": 3, "D": 72}),
        ("residual_norm", "float32", {"S": 1, "D": 72}),
        exhaustive("residual_norm", "bfloat16", {"S": 0, "D": 1100}),
        exhaustive("residual_mix", "bfloat16", {"S": 3, "Q": 2, "D": 1100}),
    ],
    ids=str,
)
@pytest.mark.older_jax
def test_the_two_phases_of_attention_residuals(operation, dtype, sizes):
    options = {"eps": 1e-2, "kept": dtype, "mixture": dtype}
    assert_kernel_equals_reference(Case(operation, dtype, {"B": 1, "T": 5} | sizes, options))


@pytest.mark.parametrize("sources", [0, 1])
def test_a_sound_second_phase_passes_its_trial_at_a_models_epsilon(sources):
    options = {"eps": 1e-6, "kept": "bfloat16", "mixture": "bfloat16"}
    case = Case("residual_norm", "bfloat16", {"B": 1, "T": 32, "S": sources, "D": 576}, options)
    assert max(case.errors("pallas_interpret").values()) < cases.TOLERANCE["bfloat16"] / 4


@pytest.mark.parametrize(("dtype", "size"), [("float32", 24), exhaustive("bfloat16", 128)])
@pytest.mark.older_jax
def test_gated_norm(dtype, size):
    case = Case("gated_norm", dtype, {"B": 1, "T": 5, "H": 2, "K": size}, {"eps": 1e-2})
    assert_kernel_equals_reference(case, gate=case.inputs[1]["gate"].at[:, 1].set(200).at[:, 2].set(-200))


@pytest.mark.parametrize(
    ("dtype", "vocab_size", "columns"),
    [
        ("float32", 150, 200),
        ("float32", 8192, 8192 + 128),
        ("bfloat16", 2 * 8192 + 2, 2 * 8192 + 128),
        ("float32", 5 * 8192, 5 * 8192),
    ],
    ids=["one strip", "padding beyond one strip", "kept in shared memory", "read twice"],
)
@pytest.mark.older_jax
def test_cross_entropy(dtype, vocab_size, columns):
    """The targets repeat and include the last token, a logit is huge, and the padding is larger still."""
    case = Case("cross_entropy", dtype, {"B": 2, "V": columns, "S": 3}, {"vocab_size": vocab_size, "z_loss": 0.01})
    logits = case.inputs[1]["logits"].at[1, 100].set(500).at[:, vocab_size:].set(1000)
    assert_kernel_equals_reference(case, np.int32([[7, vocab_size - 1, 7], [0, 100, 1]]), logits=logits)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("short_conv", "float32", {"B": 1, "T": 4, "H": 1, "K": 4, "W": 9}), "at most 8 taps, not 9"),
        (
            Case("residual_norm", "float32", {"B": 1, "T": 1, "S": 11, "D": 1000}, NORM),
            "no room for 11 sources of width 1000",
        ),
        (GROUPED, "x is float32"),
    ],
)
def test_refuses_what_it_cannot_take(case, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: case.forward("pallas", *case.draw(jax.random.key(0))))


def test_a_norm_on_devices_that_split_heads_sums_only_the_weights_gradients():
    _, arrays, (dy, *_) = Case("residual_norm", "float32", {"B": 2, "T": 3, "S": 2, "D": 8}, NORM).inputs

    def gradients(implementation):
        def loss(a):
            sources, axes = (a["source_0"], a["source_1"]), MeshAxes(("rows",), ("heads",))
            settings = {"eps": 1e-2, "dtype": "float32", "implementation": implementation, "axes": axes}
            return (residual_norm(sources, a["probe"], a["weight"], **settings)[0] * dy).sum()

        return jax.jit(jax.grad(loss)).lower(arrays).compile()

    with jax.set_mesh(jax.make_mesh((2, 2), ("rows", "heads"), (AxisType.Auto,) * 2)):
        kernel = gradients("pallas_interpret")
        assert_close(kernel(arrays), gradients("reference")(arrays), 1e-5)
    summed = {shape for c in aot.collectives(kernel) if c.name == "all-reduce" for shape in c.shapes}
    assert summed == {(64,)}  # A weight, padded to the kernel's tile.


@pytest.mark.parametrize(("heads", "groups"), [exhaustive(12, 12), (12, 4), exhaustive(12, 1)])
def test_a_trial_checks_some_of_many_heads_with_their_own_groups(heads, groups):
    case = Case("ssd", "float32", {"B": 3, "T": 9, "H": heads, "G": groups, "P": 2, "N": 2})
    assert 0 < max(case.errors("chunked").values()) < 1e-5

"""Counting a compiled program's launches, and the time that they are estimated to take."""

import pytest

import oxjax
from kernels_pallas import hlo
from kernels_pallas.gpus import GPUS
from oxjax.tools import aot
from oxjax.tools.aot import step_seconds

PROGRAM = """HloModule step

%sliced (whole: f32[100,8], i: s32[]) -> bf16[1,8] {
  %whole = f32[100,8]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %row = f32[1,8]{1,0} dynamic-slice(%whole, %i, %i), dynamic_slice_sizes={1,8}
  ROOT %narrow = bf16[1,8]{1,0} convert(%row)
}

%inner (x: bf16[4,8]) -> bf16[4,8] {
  %x = bf16[4,8]{1,0} parameter(0)
  %start = (bf16[4,8]{1,0}, bf16[16,8]{1,0}) all-gather-start(%x), dimensions={0}
  %all = bf16[16,8]{1,0} all-gather-done(%start)
  ROOT %dot = (bf16[4,16]{1,0}, s8[4096]{0}) custom-call(%x, %all), custom_call_target="__cublas$gemm", \
backend_config={"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"],"rhs_contracting_dimensions":["1"]}}
}

%outer (y: bf16[4,8]) -> bf16[4,8] {
  %y = bf16[4,8]{1,0} parameter(0)
  %new = bf16[4,8]{1,0} custom-call(%y), custom_call_target="mosaic_gpu_v2", metadata={op_name="step/brand_new/call"}
  ROOT %loop = bf16[4,8]{1,0} while(%new), condition=%go, body=%inner, backend_config={"known_trip_count":{"n":"5"}}
}

ENTRY %main (a: f32[100,8], j: s32[]) -> bf16[4,8] {
  %a = f32[100,8]{1,0} parameter(0)
  %j = s32[] parameter(1)
  %one = bf16[1,8]{1,0} fusion(%a, %j), kind=kLoop, calls=%sliced
  ROOT %loop.1 = bf16[4,8]{1,0} while(%one), condition=%go, body=%outer, backend_config={"known_trip_count":{"n":"3"}}
}
"""


def plan_of(preset, overrides):
    config = oxjax.load_config(preset, overrides | {"kernels": "chunked", "train.micro_batch_size": 32})
    return aot.absent_gpu_plan(config, config.tokenizer.vocab_size, "h100", 1)


def kernel(name, trips, moved_bytes):
    return hlo.Launch("kernel", name, trips, moved_bytes, 0, [])


def test_launches_have_their_bytes_flops_and_trips():
    assert hlo.launches(PROGRAM) == [
        hlo.Launch("pass", "fusion", 1, 32 + 4 + 16, 16, [(1, 8)]),
        hlo.Launch("kernel", "brand_new", 3, 64 + 64, 64, [(4, 8)]),
        hlo.Launch("collective", "all-gather", 15, 256, 256, [(16, 8)]),
        hlo.Launch("product", "custom-call", 15, 64 + 256 + 128, 128, [(4, 16)], flops=2 * 4 * 16 * 8),
    ]


def test_a_kernel_that_is_not_known_by_name_is_booked_by_its_bytes():
    plan, launches = plan_of("llama_124m", {}), [kernel("brand_new", 10, 10**9)]
    for gpu in GPUS.values():
        assert 1 < step_seconds(plan, launches, gpu) / (10**10 / gpu.bytes_per_second) < 2


def test_attention_takes_its_measured_time_and_grows_with_the_sequence_length():
    launches = [kernel("attention_forward", 12 * 16, 815 * 10**6)]
    for seq_len, milliseconds in ((1024, 0.61), (2048, 4 * 0.61)):
        seconds = step_seconds(plan_of("llama_124m", {"train.seq_len": seq_len}), launches, GPUS["h100"])
        assert seconds == pytest.approx(12 * 16 * milliseconds / 1e3, rel=0.01)


@pytest.mark.parametrize(
    ("length", "steps"),
    [
        ({}, 28_820),
        ({"train.max_steps": None, "train.max_tokens": 2**19 * (300 * 6 + 700)}, 1000),  # 30% of them read bags of 6.
        ({"train.max_minutes": 1}, 30),
        ({"train.max_steps": None, "train.epochs": 1}, None),
    ],
)
def test_the_hours_cover_both_phases(length, steps):
    plan = plan_of("oleander_150m", length | {"model.num_layers": 1})
    assert aot.run_hours(plan, 2.0) == (steps and pytest.approx(2 * steps / 3600))

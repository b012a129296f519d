"""What `oxjax bench` counts as a step, and what its clock includes."""

import json
import math
from types import SimpleNamespace

import pytest

import oxjax
from oxjax.tools import bench
from oxjax.training.plan import Plan, lay_out
from tests.helpers import tiny
from tests.runs.helpers import FLAGS, SMALLEST


@pytest.fixture(autouse=True)
def no_ceiling(monkeypatch):
    monkeypatch.setattr(bench, "matmul_ceiling", lambda *_: 1e9)


def bench_of_steps(monkeypatch, *steps):
    """Runs a benchmark of two steps, in which the train step gives these metrics in turn."""
    metrics = (dict(zip(("loss", "grad_norm", "loss_scale"), step, strict=False)) for step in steps)
    monkeypatch.setattr(Plan, "compile_step", lambda _: lambda state, *_: (state, next(metrics)))
    return bench.bench(lay_out(tiny(SMALLEST | {"bench.warmup": 1, "bench.iters": 1, "tst.bag_size": 3}), 512))


@pytest.mark.slow
def test_the_loss_is_reported_and_must_be_finite(cli):
    facts = json.loads(cli("bench", *FLAGS, "--iters=1", "--warmup=0", "--json").out)
    assert facts["loss"] == pytest.approx(math.log(512), rel=0.1) and 0 < facts["grad_norm"] < 100
    assert "a step is not finite" in cli("bench", *FLAGS, "--config.optim.adamw_lr=1e38", status=2).err


@pytest.mark.parametrize("bad", [(math.nan, 1), (5, math.inf), (5, math.nan, 1), (math.nan, math.nan, 1024)])
def test_a_warm_up_step_must_be_finite_too(bad, monkeypatch):
    with pytest.raises(oxjax.UserError, match="a step is not finite"):
        bench_of_steps(monkeypatch, bad, (5, 1))


def test_a_step_that_overflows_float16_is_repeated(monkeypatch):
    facts = bench_of_steps(monkeypatch, (6, 1, 4), (5, math.inf, 4), (4, 3, 2))
    assert (facts["loss"], facts["grad_norm"], facts["iters"]) == (4, 3, 1)


def test_the_clock_includes_the_wait_for_a_batch(monkeypatch):
    clock, feed = SimpleNamespace(seconds=0), bench.feed

    def slow_feed(*arguments):
        for batch in feed(*arguments):
            assert batch.tokens.shape[-1] == 3
            clock.seconds += 2
            yield batch

    monkeypatch.setattr(bench, "feed", slow_feed)
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    facts = bench_of_steps(monkeypatch, (5, 1), (5, 1))
    assert facts["tokens_per_second"] == facts["positions_per_second"] == 4 * 32 / 2

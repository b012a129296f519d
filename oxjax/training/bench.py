"""The speed and memory of a config's real train step, on random tokens."""

import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.precision import matmul
from oxjax import runtime
from oxjax.data.batch import make_batch
from oxjax.training.plan import Plan
from oxjax.training.state import initial_state
from oxjax.training.summary import plan_facts

# NVIDIA's figures for dense 16-bit products, by the start of the device's name.
PEAK_FLOPS = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA A100": 312e12, "Tesla T4": 65e12}


def bench(plan: Plan, steps: int, warmup: int) -> dict[str, Any]:
    facts, rng = plan_facts(plan), np.random.default_rng(0)
    state = initial_state(plan.model.weights, plan.optimizer, plan.mesh, plan.config.train.seed)
    step_fn, times = plan.compile_step(), []
    for _ in range(warmup + steps):
        rows = rng.integers(facts["vocab_size"], size=(plan.rows_per_step, plan.shape[2] + 1))
        batch, started = make_batch(list(rows), plan.shape, None), time.perf_counter()
        state, _ = jax.block_until_ready(step_fn(state, batch, 1.0))
        times.append(time.perf_counter() - started)
    speed, memory = plan.tokens_per_step / statistics.median(times[warmup:]), runtime.peak_memory(plan.device)

    listed = [flops for name, flops in PEAK_FLOPS.items() if facts["device"].startswith(name)]
    listed = listed if facts["dtype"] != "float32" else []
    on_cpu = plan.device.platform == "cpu"
    sharing = 1 if on_cpu else plan.mesh.size  # Host devices share the same cores.
    peak = sharing * (listed[0] if listed else matmul_ceiling(facts["dtype"], 2048 if on_cpu else 8192))
    return facts | {
        "tokens_per_second": speed,
        "mfu": speed * facts["training_flops_per_token"] / peak,
        "peak_flops": peak,
        "peak_flops_source": "data sheet" if listed else "measured",
        "peak_memory_bytes": memory,
    }


def matmul_ceiling(dtype: str, size: int) -> float:
    """FLOP/s of the best of a few large square products."""
    x, product = jnp.ones((size, size), dtype), jax.jit(lambda x: matmul("IJ,JK->IK", x, x, dtype))
    times = []
    for _ in range(5):
        started = time.perf_counter()
        product(x).block_until_ready()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)

"""What Muon and more experts cost in `nano`, on the CPU.

python -m benchmarks.step_parts
"""

import argparse
import functools
import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import oxjax
from benchmarks.measuring import train
from oxjax.data.dataset import Example, make_batch
from oxjax.model.cache import Context
from oxjax.model.moe import MoE
from oxjax.model.params import initialise
from oxjax.runtime import devices
from oxjax.training.plan import Plan, lay_out
from oxjax.training.step import COMPILER_OPTIONS, gradients

jit = functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS["cpu"])


def nano(**overrides: int) -> Plan:
    config = oxjax.load_config("nano", {f"model.moe.{name}": value for name, value in overrides.items()})
    return lay_out(config, config.tokenizer.vocab_size)


def alternate(calls: list[Callable], rounds: int) -> list[float]:
    """The median seconds of each, after a round that compiles."""
    times = [
        [timeit.timeit(lambda c=c: jax.block_until_ready(c()), number=1) for c in calls] for _ in range(rounds + 1)
    ]
    return np.median(times[1:], axis=0).tolist()


def real_step(optimizer: str, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"optim.name": optimizer, "train.max_steps": steps + 1, "sample.max_tokens": 0, "eval.max_tokens": 1}
        records = train("nano", settings, Path(folder, "run")).records("tokens_per_second")
    return records[0]["tokens"] / statistics.median(record["tokens_per_second"] for record in records[1:])


def update(plan: Plan) -> Callable:
    """The whole optimiser: clipping, Muon, and AdamW for the rest."""
    params = initialise(plan.model.weights, 0, plan.mesh)
    grads = {name: jax.random.normal(jax.random.key(0), weight.shape) for name, weight in params.items()}
    return functools.partial(jit(plan.optimizer.update), grads, plan.optimizer.init(params), params)


def whole_model(plan: Plan) -> Callable:
    rows = np.random.default_rng(0).integers(
        plan.config.model.vocab_size, size=(plan.sequences_per_step, plan.shape[2] + 1)
    )
    both_ways = jit(lambda params, batch: gradients(plan.model, plan.objective, params, {}, batch))
    return functools.partial(
        both_ways,
        initialise(plan.model.weights, 0, plan.mesh),
        make_batch([Example(row, np.ones(len(row), np.int32)) for row in rows], plan.shape),
    )


def one_layer(plan: Plan) -> Callable:
    """The router, the experts and the shared one, on a step's tokens in one pass."""
    cfg, shape = plan.config.model, (plan.sequences_per_step, plan.shape[2])
    layer, ctx = MoE(cfg, cfg.moe), Context.of(jax.numpy.ones(shape, int))
    x = jax.random.normal(jax.random.key(0), (*shape, cfg.hidden_size), plan.model.dtype)
    declared, tree = jax.tree.flatten(layer.init({}, x, ctx)["weights"], is_leaf=lambda w: hasattr(w, "init"))
    params = tree.unflatten(w.init(jax.random.key(i + 1), w.shape) for i, w in enumerate(declared))
    both_ways = jax.grad(lambda params, x: (layer.apply({"params": params}, x, ctx) ** 2).sum(), (0, 1))
    return functools.partial(jit(both_ways), params, x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each run")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    devices.start()

    runs = [[real_step(name, args.steps) for name in ("muon", "adamw")] for _ in range(args.rounds)]
    (muon, adamw), (alone,) = np.median(runs, axis=0), alternate([update(nano())], args.steps)
    print(f"A step takes {muon:.3f} s, and {adamw:.3f} s with AdamW alone: Muon adds {1 - adamw / muon:.1%} of it.")
    print(f"The whole update by itself takes {alone:.3f} s: {alone / muon:.1%} of the step.")
    for name, make in (("one MoE layer", one_layer), ("the whole model", whole_model)):
        few, many = alternate([make(nano(experts=count)) for count in (4, 32)], args.steps)
        print(f"Forward and backward, {name}: {few:.3f} s with 4 experts, {many:.3f} s with 32: × {many / few:.2f}")


if __name__ == "__main__":
    main()

"""Optimisers, architectures and token superposition at equal time on the wall, on text that does not repeat.

    python -m benchmarks.ablation TEXT -o docs/ablation.svg

Every run is a real `oxjax train` with the same tokenizer, batch and schedule, and its programs already compiled.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import matplotlib.pyplot as plt

import oxjax
from benchmarks.measuring import train
from benchmarks.time_to_quality import DENSE, bits_per_byte, corpus_of
from oxjax.model import costs
from oxjax.runtime import devices

COMMON = {"tokenizer.vocab_size": 4096, "train.seq_len": 256, "train.batch_size": 8}
COMMON |= {"optim.muon_variant": "muon", "optim.muon_momentum": 0.8, "optim.muon_ns_steps": 5, "optim.adamw_lr": 0.02}
COMMON |= {"optim.adamw_betas": [0.9, 0.95]}
COMMON |= {"schedule.warmup_steps": 10, "schedule.stable_until": 0.6, "schedule.decay_shape": "linear"}
COMMON |= {"tst.bag_size": 1, "eval.every": 40, "eval.max_tokens": 8192, "sample.max_tokens": 0, "checkpoint.every": 0}
NANO = {"model.hidden_size": 160, "model.mamba2.heads": 5, "model.mla.heads": 3, "model.moe.width": 160}
NANO |= {"model.mla.q_latent_dim": 80, "model.mla.kv_latent_dim": 80}  # At the size of the other two.
RUNS = {
    "Dense, AdamW": (None, DENSE | {"optim.name": "adamw", "optim.adamw_lr": 0.0014}),
    "Dense, Muon": (None, DENSE),
    # At a rate that gives steps of Muon's size.
    "Dense, Moonlight": (None, DENSE | {"optim.muon_variant": "moonlight", "optim.muon_lr": 0.007}),
    "Dense, MuonEq-R": (None, DENSE | {"optim.muon_variant": "muoneq_r"}),
    "Dense, MuonEq-R, 3 iterations": (None, DENSE | {"optim.muon_variant": "muoneq_r", "optim.muon_ns_steps": 3}),
    "Dense, Muon, bags of 4": (None, DENSE | {"tst.bag_size": 4}),
    "nano at width 160, Muon": ("nano", NANO),
    "Oleander, Muon": ("oleander_nano", {}),
    "Oleander, Muon, bags of 4": ("oleander_nano", {"tst.bag_size": 4}),
}


class Result(NamedTuple):
    bits_per_byte: float  # On the whole held-out split.
    steps: int
    tokens: int
    parameters: int
    curve: list[tuple[float, float]]  # Seconds, and bits per byte on a sample of that split.


def one_run(name: str, settings: dict) -> Result:
    preset, own = RUNS[name]
    with tempfile.TemporaryDirectory() as folder:
        measured = train(preset, COMMON | own | settings, run := Path(folder, "run"))
        last = measured.records("tokens_per_second")[-1]
        if last["epoch"] > 1:
            sys.exit(f"{name} read the text {last['epoch']:.2f} times: give more of it, or less time")
        curve = [(record["seconds"], record["val_bits_per_byte"]) for record in measured.records("val_bits_per_byte")]
        parameters = costs.parameters(oxjax.load_model(run).model)
        return Result(bits_per_byte(run, corpus_of(run)), last["step"], last["tokens"], parameters, curve)


def plot(results: dict[str, list[Result]], path: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    figure, (curves, ends) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained", width_ratios=(3, 2))
    for i, (name, seeds) in enumerate(results.items()):
        for result in seeds:
            curves.plot(*zip(*result.curve, strict=True), color=f"C{i}", linewidth=1.2)
        ends.plot([result.bits_per_byte for result in seeds], [name] * len(seeds), "o-", color=f"C{i}")
    curves.set(xlabel="Seconds", ylabel="Bits per byte on a held-out sample", title="A line for each seed")
    ends.set(xlabel="Bits per byte on all held-out text", title="At the end")
    ends.invert_yaxis()
    ends.grid(axis="y", alpha=0.3)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("-o", "--output", type=Path, default=Path("ablation.svg"))
    parser.add_argument("--minutes", type=float, default=1, help="for each run")
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    devices.start()

    for name in RUNS:
        one_run(name, {"data.paths": args.text, "train.max_steps": 1})  # Fills the caches.
    results: dict[str, list[Result]] = {name: [] for name in RUNS}
    for seed in range(args.seeds):
        for name in RUNS:
            own = {"data.paths": args.text, "train.max_minutes": args.minutes, "train.seed": seed, "data.seed": seed}
            results[name].append(one_run(name, own))
            print(name, results[name][-1], file=sys.stderr, flush=True)

    print("| Run | Parameters | Steps | Tokens read | Bits per byte | By seed |\n|---|---|---|---|---|---|")
    for name, seeds in results.items():
        bits, steps, tokens = (statistics.mean(values) for values in zip(*(r[:3] for r in seeds), strict=True))
        each = ", ".join(f"{result.bits_per_byte:.3f}" for result in seeds)
        sizes = f"{seeds[0].parameters / 1e6:.1f} M | {steps:.0f} | {tokens / 1e3:,.0f} k"
        print(f"| {name} | {sizes} | {bits:.3f} | {each} |")
    plot(results, args.output)


if __name__ == "__main__":
    main()

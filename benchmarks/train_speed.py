"""`oxjax train` beside transformers on the CPU, in turn, on a dense and a Mamba-2 model of the same sizes.

    python -m benchmarks.train_speed [--peer-python PYTHON]

The peer needs torch and transformers. oxjax gets the shape and AdamW, and defaults for all that affects speed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

COMMON = {
    "model": {"vocab_size": 8192, "hidden_size": 384, "num_layers": 8},
    "train": {"batch_size": 4, "seq_len": 512},
    "optim": {"name": "adamw", "adamw_lr": 1e-3},
    "data": {"paths": ["random"], "val_tokens": 0},
}
SHAPES = {
    "dense": {"pattern": ["gqa+mlp"], "gqa": {"heads": 6, "kv_heads": 2, "head_dim": 64}, "mlp": {"width": 1024}},
    "mamba2": {"pattern": ["mamba2"], "mamba2": {"heads": 12, "head_dim": 64, "state_size": 64}},
}
PEERS = ("bfloat16", "float32")  # Without bfloat16 instructions, float32 is PyTorch's faster type.
SETTLED = 10  # A peer this many times slower is run only once: it takes minutes for each step, and noise cannot matter.


def json_lines(*command: object) -> list[dict]:
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"}
    )
    if done.returncode:
        sys.exit(done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


def run_oxjax(shape: str, steps: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        config, oxjax = Path(folder, "config.json"), (sys.executable, "-m", "oxjax.main")
        config.write_text(json.dumps(COMMON | {"model": COMMON["model"] | SHAPES[shape]}))
        records = json_lines(
            *oxjax, "train", config, "--workdir", Path(folder, "run"), "--max-steps", steps + 1, "--headless"
        )
        speed = statistics.median(record["tokens_per_second"] for record in records[1:] if "loss" in record)
        return {"tokens_per_second": speed, "parameters": json_lines(*oxjax, "info", config, "--json")[0]["parameters"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8, help="timed steps in each run")
    args = parser.parse_args()

    rows = []
    for shape in SHAPES:
        speeds: dict[str, list[float]] = {side: [] for side in ("oxjax", *args.peers)}
        for _ in range(args.rounds):
            ours = run_oxjax(shape, args.steps)
            speeds["oxjax"].append(ours["tokens_per_second"])
            for dtype in args.peers:
                if speeds[dtype] and ours["tokens_per_second"] > SETTLED * speeds[dtype][0]:
                    continue
                peer = json_lines(
                    args.peer_python, Path(__file__).with_name("peer.py"), shape, dtype, "--steps", args.steps
                )[-1]
                if peer["parameters"] != ours["parameters"]:
                    sys.exit(f"The {shape} models differ: {ours['parameters']:,} and {peer['parameters']:,} parameters")
                speeds[dtype].append(peer["tokens_per_second"])
            print(shape, {side: round(runs[-1]) for side, runs in speeds.items()}, file=sys.stderr, flush=True)
        median = {side: statistics.median(runs) for side, runs in speeds.items()}
        peers = (f"{median[dtype]:,.0f} | {median['oxjax'] / median[dtype]:.2f}" for dtype in args.peers)
        rows.append(f"| {shape} | {median['oxjax']:,.0f} | {' | '.join(peers)} |")
    print("| tokens/s | oxjax |" + "".join(f" transformers, {dtype} | ratio |" for dtype in args.peers))
    print("|---" * (2 + 2 * len(args.peers)) + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()

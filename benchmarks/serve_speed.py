"""Greedy decoding on the CPU, in turn: transformers' `generate`, `oxjax.generate`, and the server with 1 and 8 clients.

    python -m benchmarks.serve_speed [--peer-python PYTHON]

The peer needs torch and transformers. Each time covers a whole call, the prompt included. The first round compiles and
is not counted.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import oxjax
from benchmarks.served import served

PROMPT = "The history of the printing press begins in the fifteenth century, when a goldsmith in Mainz"
CLIENTS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"

    model, texts = oxjax.load_model(args.model, dtype=args.dtype), set()
    command = [
        args.peer_python,
        Path(__file__).with_name("serve_peer.py"),
        args.model,
        args.dtype,
        str(args.tokens),
        PROMPT,
    ]
    with (
        served(args.model, "--dtype", args.dtype, "--context", 4096) as server,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer,
    ):

        def by_peer() -> float:
            print(file=peer.stdin, flush=True)
            result = json.loads(peer.stdout.readline() or sys.exit("The peer failed"))
            if result["tokens"] != args.tokens:
                sys.exit("The text ended early: lower --tokens")
            texts.add(result["text"])
            return args.tokens / result["seconds"]

        def in_process() -> str:
            return oxjax.generate(model, PROMPT, max_tokens=args.tokens, temperature=0, context=4096)

        def over_http() -> str:
            _, raw = server.post("/v1/completions", {"prompt": PROMPT, "max_tokens": args.tokens, "temperature": 0})
            return json.loads(raw)["choices"][0]["text"]

        def speed(write: Callable[[], str], callers: int) -> float:
            with ThreadPoolExecutor(callers) as pool:
                start = time.perf_counter()
                texts.update(pool.map(lambda _: write(), range(callers)))
                return callers * args.tokens / (time.perf_counter() - start)

        sides = {
            "transformers": by_peer,
            "`oxjax.generate`": lambda: speed(in_process, 1),
            "server, 1 client": lambda: speed(over_http, 1),
            f"server, {CLIENTS} clients": lambda: speed(over_http, CLIENTS),
        }
        rounds = []
        for _ in range(1 + args.rounds):
            rounds.append([side() for side in sides.values()])
            print(dict(zip(sides, (round(x, 1) for x in rounds[-1]), strict=True)), file=sys.stderr, flush=True)

    medians = [statistics.median(speeds) for speeds in zip(*rounds[1:], strict=True)]
    print(f"| {args.dtype} | tokens/s | × transformers | × one client |\n|---|---|---|---|")
    for side, median in zip(sides, medians, strict=True):
        print(f"| {side} | {median:.1f} | {median / medians[0]:.2f} | {median / medians[2]:.2f} |")
    print("\nAll wrote the same text." if len(texts) == 1 else f"\nThe texts differ: {texts}")


if __name__ == "__main__":
    main()

"""How long `oxjax train` takes to reach its first step, once the caches of tokens and programs are warm.

python -m benchmarks.second_start [--config nano] [--starts 5]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.measuring import OXJAX


def start(config: str) -> tuple[float, float]:
    """Seconds from the start of the process until the first step begins, and until its line is printed."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        command, started = [*OXJAX, f"--config={config}", "--workdir", f"{folder}/run", "--headless"], time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            line, seconds = process.stdout.readline(), time.monotonic() - started
            process.kill()
        if not line:
            errors.seek(0)
            sys.exit(errors.read())
    record = json.loads(line)
    return seconds - record["tokens"] / record["tokens_per_second"], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--config", default="nano")
    parser.add_argument("--starts", type=int, default=5)
    args = parser.parse_args()
    start(args.config)  # Fills the caches.
    times = [start(args.config) for _ in range(args.starts)]
    for what, seconds in zip(("begins", "is printed"), zip(*times, strict=True), strict=True):
        spread = f"{min(seconds):.1f} to {max(seconds):.1f} s in {len(seconds)} starts"
        print(f"The first step {what} after {statistics.median(seconds):.1f} s ({spread})")


if __name__ == "__main__":
    main()

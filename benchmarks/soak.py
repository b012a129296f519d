"""Kills a real training run again and again, and compares its end with that of a run that was left alone.

python -m benchmarks.soak --kills 50 -- tests/tiny.py --data book.txt --max-steps 1000
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from oxjax.files import CHECKPOINT_RECORD, saved_steps
from oxjax.storage.checkpoint import UNFINISHED

TIMES = ("it/s", "tokens_per_second", "positions_per_second")
MOMENTS = ("save", "step", "start", "save", "step")  # In turn. The last kill comes as the run is ending.


def outcome(run: Path) -> dict[str, object]:
    """All that must be the same: the records but for their speeds, the state's checksums and the exported weights."""
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    final = run / "checkpoints" / str(saved_steps(run / "checkpoints")[-1])
    return {
        "metrics": [{key: x for key, x in record.items() if key not in TIMES} for record in records],
        "state": json.loads((final / CHECKPOINT_RECORD).read_text())["checksums"],
        "weights": [path.read_bytes() for path in sorted(run.glob("export/*.safetensors"))],
    }


def kill(command: list[str], run: Path, moment: str, step: int, rng: random.Random, startup: float) -> str:
    """At a random time in the start-up, or soon after `step`, or in the first save after it. Says where it landed."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        if moment == "start":
            time.sleep(rng.uniform(0, startup))
        else:
            next((None for line in process.stdout if json.loads(line)["step"] >= step), None)
            while moment == "save" and process.poll() is None and not any(run.glob(f"checkpoints/*{UNFINISHED}")):
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.2 if moment == "end" else 0.03))
        process.kill()
    if process.returncode not in (0, -signal.SIGKILL):
        raise RuntimeError(f"the run ended by itself, with status {process.returncode}: {' '.join(command)}")
    in_save = moment != "start" and any(run.glob(f"checkpoints/*{UNFINISHED}"))
    return "too late" if process.returncode == 0 else "in a save" if in_save else moment.replace("save", "step")


def soak(arguments: list[str], kills: int, seed: int, folder: Path) -> tuple[Counter[str], list[str]]:
    """Gives where the kills landed, and what differs at the end."""
    calm, rough, rng = folder / "calm", folder / "rough", random.Random(seed)
    command = [sys.executable, "-m", "oxjax.main", "train", *arguments, "--headless", "--workdir"]
    started = time.monotonic()
    with subprocess.Popen([*command, str(calm)], stdout=subprocess.PIPE) as process:
        lines = [(time.monotonic() - started, json.loads(line)["step"]) for line in process.stdout or ()]
    if process.returncode:
        sys.exit(process.returncode)
    (startup, _), (_, total) = lines[0], lines[-1]
    plan = list(zip(MOMENTS * kills, sorted(rng.randrange(1, total * 3 // 4) for _ in range(kills - 1)), strict=False))
    landed = Counter(kill([*command, str(rough)], rough, *when, rng, startup) for when in [*plan, ("end", total)])
    subprocess.run([*command, str(rough)], check=True, stdout=subprocess.DEVNULL)
    want, got = outcome(calm), outcome(rough)
    return landed, [name for name in want if not want[name] or got[name] != want[name]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("arguments", nargs="+", help="of `oxjax train`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        landed, different = soak(args.arguments, args.kills, args.seed, Path(folder))
    print(f"Kills: {', '.join(f'{count} {where}' for where, count in landed.items())}")
    if different:
        sys.exit(f"These differ from the uninterrupted run's: {', '.join(different)}")
    print("The metrics, the state and the weights equal the uninterrupted run's, bit for bit")


if __name__ == "__main__":
    main()

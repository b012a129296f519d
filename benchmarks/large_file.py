"""Starting and resuming on a huge sparse token file beside a small one, and the loader's speed on the huge one.

    python -m benchmarks.large_file [--gigabytes 40]

A start is timed from the command to its first step, with the compiled step in the cache. The loader reads the same
batches twice, and the second pass, from cached pages, is timed.
"""

import argparse
import contextlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.measuring import OXJAX, measure

VOCABULARY, SMALL = 512, 4_000_000
FLAGS = ("pico", "--seq-len=128", f"--config.tokenizer.vocab_size={VOCABULARY}", "--val-tokens=1000", "--headless")


def write_tokens(path: Path, size: int) -> Path:
    with path.open("wb") as file:
        file.write(np.random.default_rng(0).integers(VOCABULARY, size=SMALL // 4, dtype="<u4").tobytes())
        file.truncate(size)
    return path


def loader_speed(path: Path, seq_len: int, tokens: int = 20_000_000) -> float:
    import oxjax
    from oxjax.data.corpus import prepare_corpus
    from oxjax.data.loader import training_batches

    config = oxjax.load_config("pico", {"data.paths": [path], "train.seq_len": seq_len})
    rows, steps = prepare_corpus(config).train, tokens // (32 * seq_len)
    for _ in range(2):
        start = time.perf_counter()
        with contextlib.closing(training_batches(rows, config.data, (32, seq_len))) as batches:
            delivered = sum(batch.tokens.size for batch in itertools.islice(batches, steps))
    return delivered / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"4 MB": SMALL, f"{args.gigabytes} GB": args.gigabytes * 10**9}
        paths = {name: write_tokens(Path(folder, f"{size}.bin"), size) for name, size in sizes.items()}
        measure(*OXJAX, "train", *FLAGS, "-d", paths["4 MB"], "--workdir", Path(folder, "warm"), "--max-steps", 1)
        runs: dict[str, list] = {name: [] for name in paths}
        for i, (name, path) in itertools.product(range(args.rounds), paths.items()):
            command = (*OXJAX, "train", *FLAGS, "-d", path, "--workdir", Path(folder, f"{name} {i}"))
            start, resume = (measure(*command, "--max-steps", steps) for steps in (20, 40))
            runs[name].append([x for run in (start, resume) for x in (run.first_line_seconds, run.peak_megabytes)])
        print("| File | Start, s | Peak MB | Resume, s | Peak MB |\n" + "|---" * 5 + "|")
        for name, rounds in runs.items():
            medians = map(statistics.median, zip(*rounds, strict=True))
            print("| {} | {:.1f} | {:,.0f} | {:.1f} | {:,.0f} |".format(name, *medians))
        for seq_len in (512, 1024):
            print(f"Loader, 32 rows of {seq_len}: {loader_speed(path, seq_len) / 1e6:.1f} million tokens a second")


if __name__ == "__main__":
    main()

"""`oxjax preprocess` beside the bare tokenizer and `datasets.map`, on JSON Lines of distinct documents.

    python -m benchmarks.preprocess_speed TEXT_FOLDER [--megabytes 100 1000] [--tokenizer NAME]

A document is a serial number and some runs of lines drawn from the text. oxjax is timed as a whole command, from an
empty cache to the manifest. The others are spared their start. Of the bare tokenizer only the batch calls count.
`datasets` loads the file and maps it, in the faster of one process with threads and a process for each core.
"""

import argparse
import itertools
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.measuring import OXJAX, measure

BATCH = 1000


def write_documents(text: Path, path: Path, size: float) -> None:
    lines = [x for file in sorted(text.glob("*.txt")) for x in file.read_text("utf-8", "ignore").splitlines(True)]
    rng = random.Random(0)
    with path.open("wb") as file:
        for number in itertools.takewhile(lambda _: file.tell() < size, itertools.count()):
            starts = [rng.randrange(len(lines)) for _ in range(rng.randint(2, 18))]
            document = f"{number}\n" + "".join("".join(lines[start : start + 6]) for start in starts)
            file.write(json.dumps({"text": document}, ensure_ascii=False).encode() + b"\n")


def library_call(folder: Path, threads: int) -> tuple[Callable, Callable]:
    """The library's fastest call for a batch, and how to get a document's ids from its result."""
    if (folder / "tokenizer.model").exists():
        import sentencepiece

        model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
        return lambda texts: model.encode(texts, return_type="numpy", num_threads=threads), lambda ids: ids
    import tokenizers

    model = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda texts: model.encode_batch_fast(texts, add_special_tokens=False), lambda encoding: encoding.ids


def run_peer(peer: str, path: Path, folder: Path) -> None:
    """Prints its tokens, its seconds, and how many of those went on loading."""
    cores, seconds, loading, tokens = os.cpu_count(), 0.0, 0.0, 0
    encode, ids_of = library_call(folder, 1 if peer == "processes" else cores)
    if peer == "bare":
        with path.open("rb") as file:
            while texts := [json.loads(line)["text"] for line in itertools.islice(file, BATCH)]:
                start = time.perf_counter()
                encoded = encode(texts)
                seconds += time.perf_counter() - start
                tokens += sum(map(len, encoded)) + len(texts)  # With an end-of-text token for each.
    else:
        import datasets
        import pyarrow.compute

        start = time.perf_counter()
        rows = datasets.Dataset.from_json(str(path))
        loading = time.perf_counter() - start
        rows = rows.map(
            lambda batch: {"input_ids": [ids_of(one) for one in encode(batch["text"])]},
            batched=True, batch_size=BATCH, remove_columns="text", num_proc=cores if peer == "processes" else None,
        )  # fmt: skip
        seconds = time.perf_counter() - start
        tokens = pyarrow.compute.sum(pyarrow.compute.list_value_length(rows.data["input_ids"])).as_py() + len(rows)
    print(tokens, seconds, loading)


def compare(text: Path, megabytes: float, tokenizer: str, maps: list[str], scratch: Path) -> tuple[str, str]:
    """A row of the table, and the faster way to map."""
    path, shards = scratch / "documents.jsonl", scratch / "shards"
    write_documents(text, path, megabytes * 1e6)
    ours = measure(*OXJAX, "preprocess", path, "--tokenizer", tokenizer, "-o", shards, XDG_CACHE_HOME=scratch / "cache")
    tokens = json.loads((shards / "manifest.json").read_text())["counts"]["kept"]["tokens"]
    seconds, loading = {}, {}
    for peer in ("bare", *maps):
        done = measure(
            sys.executable, "-m", __spec__.name, path, "--peer", peer, "--tokenizer", shards,
            HF_DATASETS_CACHE=scratch / peer, TOKENIZERS_PARALLELISM=peer != "processes",
        ).output.split()  # fmt: skip
        if int(done[0]) != tokens:
            sys.exit(f"{peer} gave {int(done[0]):,} tokens, and oxjax {tokens:,}")
        seconds[peer], loading[peer] = map(float, done[1:])
    best = min(maps, key=seconds.get)
    ratios = (f"{s / ours.seconds:.2f}" for s in (seconds["bare"], seconds[best], seconds[best] - loading[best]))
    cells = f"{megabytes:,.0f} | {ours.seconds:.1f} | {ours.peak_megabytes:,.0f} | {megabytes / ours.seconds:.1f}"
    return f"| {cells} | {' | '.join(ratios)} |", best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a folder of .txt files")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizer", help="a file, Hub id or gpt2 (default: oxjax's own, trained on the text)")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        return run_peer(args.peer, args.text, Path(args.tokenizer))
    print("| MB | Seconds | Peak MB | MB/s | × bare tokenizer | × `datasets` load and map | × its map alone |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        if args.tokenizer:  # A copy on disk, so that no download is timed.
            from oxjax.tokenizer import Tokenizer

            Tokenizer.load(args.tokenizer).save(Path(folder))
        else:
            measure(*OXJAX, "train-tokenizer", args.text, "-o", folder)
        maps = ["threads", "processes"]
        for megabytes in args.megabytes:
            with tempfile.TemporaryDirectory() as scratch:
                row, best = compare(args.text, megabytes, folder, maps, Path(scratch))
            maps = [best]  # The first size settles it.
            print(row, flush=True)


if __name__ == "__main__":
    main()

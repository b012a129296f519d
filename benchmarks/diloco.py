"""Two DiLoCo workers against synchronous training with twice the batch: the validation loss, and the bytes exchanged.

    python benchmarks/diloco.py [--data FOLDER] [--only synchronous|diloco] [--config.NAME VALUE ...]

Both sides start from the same weights, and read the same rows in the same number of steps. A worker's bytes are all the
files that it sent and received. Synchronous training is counted, not measured: in an all-reduce between two machines
each sends one float32 gradient's worth and receives as much, at every step.
"""

import argparse
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ml_collections import ConfigDict

from oxjax import default_config

WORKERS = 2


def get_config() -> ConfigDict:
    """Of one worker."""
    config = default_config()
    config.tokenizer.vocab_size = 1024
    config.model.update(hidden_size=64, num_layers=2, pattern=("gqa+mlp",))
    config.model.gqa.update(heads=2, kv_heads=2, head_dim=32)
    config.model.mlp.width = 192
    config.train.update(seq_len=64, batch_size=4, max_steps=2000, dtype="float32")
    config.optim.update(muon_variant="muon", muon_lr=0.01, muon_momentum=0.95, adamw_lr=0.006, adamw_betas=(0.9, 0.95))
    config.schedule.update(warmup_steps=20, stable_until=0.5, decay_shape="linear")
    config.eval.update(every=0, max_tokens=None)
    config.sample.max_tokens = 0
    config.checkpoint.every = 0
    config.log.every = 100
    config.diloco.update(n_workers=WORKERS, min_workers=WORKERS, poll_s=0.2)
    return config


def train(workdir: Path, *flags: object) -> dict:
    """The last value of each metric."""
    from measuring import OXJAX, measure  # The command loads this file as its config, from another folder.

    lines = measure(*OXJAX, "train", __file__, "--workdir", workdir, "--headless", *flags).output.splitlines()
    return {name: value for record in map(json.loads, lines) for name, value in record.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    books = Path(os.environ["OXJAX_TEST_DATA"], "corpus", "books") if "OXJAX_TEST_DATA" in os.environ else None
    parser.add_argument("--data", default=books, required=not books, help="default: $OXJAX_TEST_DATA/corpus/books")
    parser.add_argument("--batch-size", type=int, default=get_config().train.batch_size, help="of one worker")
    parser.add_argument("--only", choices=("synchronous", "diloco"))
    args, flags = parser.parse_known_args()
    flags += ["--data", args.data]

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(WORKERS) as pool:
        folder, results = Path(scratch), {}
        if args.only != "diloco":
            alone = results["synchronous"] = train(folder / "0", *flags, "--batch-size", WORKERS * args.batch_size)
        if args.only != "synchronous":
            flags += ["--batch-size", args.batch_size, "--config.diloco.enabled=true"]
            flags += [f"--config.diloco.local_dir={folder / 'store'}"]
            folders = [folder / f"worker {k}" for k in range(WORKERS)]
            workers = pool.map(lambda k: train(folders[k], *flags, f"--config.diloco.worker_id={k}"), range(WORKERS))
            results |= {f"worker {k}": result for k, result in enumerate(workers)}
        gradient = next(folder.glob("*/export/model.safetensors"))
        with gradient.open("rb") as file:
            gradient_bytes = gradient.stat().st_size - 8 - int.from_bytes(file.read(8), "little")

    print(f"{gradient_bytes // 4:,} parameters")
    for name, result in results.items():
        synchronous = 2 * gradient_bytes * result["step"]
        size = result["bytes_sent"] + result["bytes_received"] if "round" in result else synchronous
        line = f"{name:<12} {result['tokens']:,} tokens, validation loss {result['val_loss']:.4f}"
        if "round" in result and not args.only:
            line += f" ({result['val_loss'] / alone['val_loss'] - 1:+.2%})"
        print(f"{line}, {size / 1e6:,.1f} MB" + f" ({synchronous / size:.0f} times fewer)" * ("round" in result))


if __name__ == "__main__":
    main()

"""The share of a real run for which its checkpoints hold up the loop: python -m benchmarks.checkpoint_cost nano"""

import argparse
import tempfile
import time
from collections import defaultdict
from typing import Any

import oxjax
from oxjax.storage.checkpoint import Writer
from oxjax.training.loop import Loop

seconds: dict[str, list[float]] = defaultdict(list)


def timed(owner: type, name: str) -> None:
    method = getattr(owner, name)

    def wrapper(*args: Any) -> Any:
        started = time.perf_counter()
        result = method(*args)
        seconds[name].append(time.perf_counter() - started)
        return result

    setattr(owner, name, wrapper)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    for owner, name in ((Loop, "advance"), (Loop, "save"), (Writer, "_follow")):
        timed(owner, name)
    with tempfile.TemporaryDirectory() as folder:
        result = oxjax.train(oxjax.load_config(parser.parse_args().config, {"workdir": folder}))
    loop, held, behind = (sum(seconds[name]) for name in ("advance", "save", "_follow"))
    print(f"{result.step} steps in {loop:.1f} s, with {len(seconds['save'])} checkpoints")
    print(f"The loop waited {held:.2f} s ({held / loop:.2%}); writing went on for {behind:.2f} s ({behind / loop:.2%})")


if __name__ == "__main__":
    main()

"""Follows docs/first-model.md as it is written, from a wheel in an empty folder.

    python3 -m tests.manual.first_model [FOLDER]

The page's `python3` is the Python that runs this. FOLDER keeps the result. The text is the books of $OXJAX_TEST_DATA,
or without those the docs.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from tests.manual.pages import ROOT, Running, Servers, blocks


def follow(folder):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PIP_CONSTRAINT": (ROOT / ".ci/constraints.txt").as_uri(),
        "PIP_QUIET": "1",
        "XDG_CACHE_HOME": str(folder / ".cache"),
        "HF_HOME": str(folder / ".cache/huggingface"),
    }
    here = {"cwd": folder, "env": env}
    Running([sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT], **here).finish()
    data = os.environ.get("OXJAX_TEST_DATA")
    texts, pictures = Path(data, "corpus/books") if data else ROOT / "docs", shutil.ignore_patterns("*.png", "*.svg")
    shutil.copytree(texts, folder / "texts", ignore=pictures, dirs_exist_ok=True)

    activation, printed = "", []

    def shell(command, *arguments):
        print(f"\n$ {command}", *arguments, flush=True)
        return ["bash", "-ec", f"{activation}exec {command}", "bash", *arguments]

    with Servers() as servers:
        for block in blocks(ROOT / "docs/first-model.md"):
            if block.is_python:
                printed.append(Running(shell('python -c "$1"', servers.addressed(block.text)), **here).finish())
                continue
            for command in block.commands():
                if command.startswith(". "):
                    activation += command + "\n"
                elif command.startswith("oxjax serve"):
                    servers.start(shell(command + ' "$@"'), **here)
                else:
                    process = Running(shell(command), **here)
                    if interrupt := "Ctrl-C" in command:
                        process.until(r"Step \d+/")
                    output = process.finish(interrupt)
                    printed += [output] * command.startswith("oxjax")
    return printed


def check(folder, printed):
    stopped, resumed, _, generated, _, in_transformers, served = printed
    explained = "DeprecationWarning: deprecated\n"  # The OpenAI client's, of its own method.
    assert not re.search("Warning|Traceback", "".join(printed).replace(explained, ""))
    step = re.search(r"The same command will continue from step ([\d,]+)", stopped)[1]
    assert re.search(rf"resuming at step {step}\b", resumed) and "Finished at step" in resumed

    records = [json.loads(line) for line in (folder / "runs/first/metrics.jsonl").read_text().splitlines()]
    steps, losses = zip(*((record["step"], record["loss"]) for record in records if "loss" in record), strict=True)
    assert list(steps) == sorted(set(steps)) and losses[-1] < losses[0] - 1
    assert "<svg" in (folder / "runs/first/report.html").read_text("utf-8")
    for output in (generated, in_transformers, served):
        assert re.search(r"^It was\s*\S", output, re.MULTILINE), output
    assert list(folder.glob(".venv/lib/*/site-packages/oxjax/py.typed"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        place = Path(sys.argv[1] if sys.argv[1:] else scratch).resolve()
        place.mkdir(exist_ok=True)
        check(place, follow(place))
    print("\ndocs/first-model.md works as it is written.")

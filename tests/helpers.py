import dataclasses
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors

ROOT = Path(__file__).parents[1]
TINY = ROOT / "tests" / "tiny.py"


def shared(*parts):
    if "OXJAX_TEST_DATA" not in os.environ:
        pytest.skip("OXJAX_TEST_DATA is not set: it names the folder that holds configs/ and corpus/")
    return Path(os.environ["OXJAX_TEST_DATA"], *parts)


class Vectors(dict):
    """One file of inputs and results computed by upstream code. A set in OXJAX_TEST_DATA wins over the repository's."""

    def __init__(self, name):
        folder = Path(os.environ.get("OXJAX_TEST_DATA", ROOT / "tests"), "reference")
        folder = folder if folder.is_dir() else ROOT / "tests" / "reference"
        with safetensors.safe_open(folder / f"{name}.safetensors", "np") as file:
            super().__init__({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
            self.config = json.loads(file.metadata()["config"])

    def under(self, prefix):
        return {key.removeprefix(prefix): x for key, x in self.items() if key.startswith(prefix)}


def assert_close(got, want, tolerance, name=""):
    """The largest error, as a share of the largest expected value. Compares trees leaf by leaf."""
    if isinstance(want, dict | tuple | list):
        assert len(got) == len(want), name
        for key in want if isinstance(want, dict) else range(len(want)):
            assert_close(got[key], want[key], tolerance, f"{name}/{key}")
        return
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape, name
    error, size = np.abs(got - want).max(), np.abs(want).max()
    assert error <= tolerance * size, f"{name}: off by {error:.3g} in {size:.3g}, beyond {tolerance:g}"


def segments(*rows):
    """Segment ids from each row's document lengths."""
    return np.array([np.repeat(np.arange(1, len(row) + 1), row) for row in rows], np.int32)


def random_params(weights, seed=0):
    """Off their initial values, so that a norm weight of 1 or a bias of 0 hides nothing."""
    rng = np.random.default_rng(seed)

    def draw(shape):
        return rng.normal(0, shape[-1] ** -0.5, shape) if len(shape) > 1 else rng.normal(0.7, 0.3, shape)

    return {name: draw(w.shape).astype(np.float32) for name, w in weights.items()}


def prose(sentences, seed=0):
    rng = random.Random(seed)
    nouns = ["cat", "river", "baker", "storm", "café", "violin", "harbour", "comet", "garden", "lantern"]
    verbs = ["follows", "paints", "wakes", "carries", "outlasts", "greets"]
    return "".join(f"The {rng.choice(nouns)} {rng.choice(verbs)} the {rng.choice(nouns)}.\n" for _ in range(sentences))


def tiny(overrides=None, **model):
    import oxjax

    config = oxjax.load_config(TINY, overrides)
    return dataclasses.replace(config, model=dataclasses.replace(config.model, **model))


def command(*args):
    return [sys.executable, "-m", "oxjax.main", *map(str, args)]


def oxjax_cli(*args, status=0, stdin="", env=None):
    """Runs the real command line in a new process."""
    done = subprocess.run(
        command(*args), input=stdin, capture_output=True, encoding="utf-8", cwd=ROOT, timeout=400,
        env=os.environ | (env or {}),
    )  # fmt: skip
    assert done.returncode == status, done.stderr
    return done


def records(run, key):
    lines = (Path(run) / "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if key in record]


def exhaustive(*values):
    """A case of a parametrised test that is left to `.ci/run --all`."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def batch_of(sequences, shape, delimiter=None):
    from oxjax.data.dataset import Example, make_batch

    def example(tokens):
        return Example(tokens, np.append(1, np.asarray(tokens[:-1]) == delimiter).cumsum(dtype=np.int32))

    return make_batch(list(map(example, sequences)), shape)

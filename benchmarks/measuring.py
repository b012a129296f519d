"""Runs a command, and measures it from outside."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

OXJAX = (sys.executable, "-m", "oxjax.main")


class Measured(NamedTuple):
    seconds: float
    peak_megabytes: float  # Resident, of its largest process.
    lines: list[tuple[float, str]]  # Of standard output, each with the seconds at which it came.

    @property
    def first_line_seconds(self) -> float:
        return self.lines[0][0]

    @property
    def output(self) -> str:
        return "".join(line for _, line in self.lines)

    def records(self, key: str) -> list[dict]:
        """The lines of JSON that have `key`, each with its "seconds" added."""
        return [record | {"seconds": at} for at, line in self.lines if key in (record := json.loads(line))]


def measure(*command: object, **environment: object) -> Measured:
    start, env = time.perf_counter(), os.environ | {name: str(value) for name, value in environment.items()}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=errors, text=True, env=env) as process,
    ):
        lines = [(time.perf_counter() - start, line) for line in process.stdout]
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(errors.read())
    unit = 1 if sys.platform == "darwin" else 1024
    return Measured(time.perf_counter() - start, usage.ru_maxrss * unit / 1e6, lines)


def defaults_in(folder: Path) -> Path:
    """Writes a config file that changes nothing."""
    path = folder / "defaults.py"
    path.write_text("from oxjax import default_config as get_config\n")
    return path


def train(preset: str | None, settings: dict, workdir: Path, **environment: object) -> Measured:
    """A real `oxjax train` on the CPU, of a preset or else of the defaults."""
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    command = (*OXJAX, "train", preset or defaults_in(workdir.parent), *flags, "--workdir", workdir, "--headless")
    return measure(*command, JAX_PLATFORMS="cpu", **environment)

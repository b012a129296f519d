"""Runs a command, and measures it from outside."""

import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

OXJAX = (sys.executable, "-m", "oxjax.main")


class Measured(NamedTuple):
    seconds: float
    first_line_seconds: float  # Until it wrote a line to standard output.
    peak_megabytes: float  # Resident, of its largest process.
    output: str


def measure(*command: object, **environment: object) -> Measured:
    start, env = time.perf_counter(), os.environ | {name: str(value) for name, value in environment.items()}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=errors, text=True, env=env) as process,
    ):
        first = process.stdout.readline()
        first_seconds, rest = time.perf_counter() - start, process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(errors.read())
    unit = 1 if sys.platform == "darwin" else 1024
    return Measured(time.perf_counter() - start, first_seconds, usage.ru_maxrss * unit / 1e6, first + rest)

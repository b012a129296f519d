"""The parts of `gpu.py` that no command of oxjax does. Each runs in its own process, and prints its figures as JSON."""

import collections
import contextlib
import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from kernels_pallas import aot
from kernels_pallas.cases import Case
from oxjax.runtime import devices

PROFILE_ROWS = 50


def report(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


def machine() -> None:
    devices.start()
    jax.device_put(0).block_until_ready()
    report(platform=jax.default_backend(), device=jax.devices()[0].device_kind, **devices.versions())


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Announces a phase before it starts, so that a slow compilation can be told from a kernel that hangs."""
    print(f"Starting: {name}", file=sys.stderr, flush=True)
    started = time.perf_counter()
    yield
    report(**{f"{name}_s": round(time.perf_counter() - started, 1)})


def kernel(fields: str, implementation: str, instructions: str | None = None) -> None:
    """Checks and times one implementation of one case, as it is written for the GPU `instructions` if that is given."""
    devices.start()
    case = Case(**json.loads(fields))
    with aot.target(instructions) if instructions else contextlib.nullcontext():
        with phase("inputs"):
            inputs = jax.block_until_ready(case.inputs)
        with phase("compile"):
            compiled = case.program.lower(implementation, *inputs).compile()
        with phase("first_run"):
            jax.block_until_ready(compiled(*inputs))
        with phase("reference"):
            report(error=max(case.errors(implementation).values()))
        with phase("timing"):
            report(repeats=case.repeats(implementation), ms=1e3 * case.seconds(implementation))


def kernel_times(profile: jax.profiler.ProfileData) -> list[tuple[str, int, float]]:
    """Returns each kernel's name, calls and milliseconds, longest first. XLA's numbered copies count as one kernel."""
    if gpus := [plane for plane in profile.planes if plane.name.startswith("/device:GPU")]:
        # The other lines of a GPU show the same time again, by operation and by module.
        events = [e for plane in gpus for line in plane.lines if line.name.startswith("Stream") for e in line.events]
    else:
        events = [e for plane in profile.planes for line in plane.lines for e in line.events]
        events = [e for e in events if "hlo_op" in dict(e.stats) and not e.name.startswith(("while", "cond", "call"))]
    calls, nanoseconds = collections.Counter(), collections.Counter()
    for event in events:
        name = re.sub(r"([._]+\d+)+$", "", event.name)[:100]
        calls[name] += 1
        nanoseconds[name] += event.duration_ns
    return [(name, calls[name], total / 1e6) for name, total in nanoseconds.most_common()]


def profile(folder: str) -> None:
    (file,) = Path(folder).rglob("*.xplane.pb")
    times = kernel_times(jax.profiler.ProfileData.from_file(str(file)))
    if not times:
        sys.exit("The profile holds no kernel: is CUPTI installed?")
    report(launches=sum(row[1] for row in times), kernel_ms=sum(row[2] for row in times), profile=times[:PROFILE_ROWS])


if __name__ == "__main__":
    {"machine": machine, "kernel": kernel, "profile": profile}[sys.argv[1]](*sys.argv[2:])

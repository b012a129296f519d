"""The processes of one run: how each learns its place, and starting several on this machine."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from oxjax.errors import UserError

VARIABLES = ("OXJAX_COORDINATOR", "OXJAX_NUM_PROCESSES", "OXJAX_PROCESS_ID")
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, name)]
GRACE_SECONDS = 10  # After one process has failed, for the others to say why and leave.


class Place(NamedTuple):
    coordinator: str  # HOST:PORT of process 0.
    processes: int
    rank: int

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> Self | None:
        address, count, index = values = [environment.get(name, "") for name in VARIABLES]
        if not any(values):
            return None
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and count.isdecimal() and index.isdecimal() and int(index) < int(count)):
            given = ", ".join(f"{name}={value!r}" for name, value in zip(VARIABLES, values, strict=True))
            raise UserError(f"{given} must be process 0's HOST:PORT, a count, and an index below the count")
        return cls(address, int(count), int(index))

    @property
    def on_loopback(self) -> bool:
        return self.coordinator.startswith(("127.", "localhost:", "[::1]"))


def run_locally(count: int, arguments: Sequence[str]) -> int:
    """Runs `oxjax ARGUMENTS` as `count` processes, each with one of the GPUs if there are any. Gives the status."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = []
    for index in range(count):
        place = dict(zip(VARIABLES, (address, str(count), str(index)), strict=True))
        environment = os.environ | place | {"JAX_LOCAL_DEVICE_IDS": str(index), "PYTHONPATH": os.pathsep.join(sys.path)}
        processes.append(subprocess.Popen([sys.executable, "-P", "-m", "oxjax.main", *arguments], env=environment))

    def pass_on(*_: object) -> None:
        for process in processes:
            process.terminate()

    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, pass_on)
    failure, deadline = 0, float("inf")
    while None in (statuses := [process.poll() for process in processes]) and time.monotonic() < deadline:
        if not failure and (failure := next(filter(None, statuses), 0)):
            deadline = time.monotonic() + GRACE_SECONDS
        time.sleep(0.1)
    for process in processes:
        process.kill()
        process.wait()
    failure = failure or next(filter(None, statuses), 0)
    return 128 - failure if failure < 0 else failure

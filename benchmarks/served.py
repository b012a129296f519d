"""Starts `oxjax serve` on a free port of the loopback interface, and talks to it."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measuring import OXJAX

PATIENCE = 120  # Seconds of silence that count as a hang.


@dataclass
class Served:
    process: subprocess.Popen
    port: int
    log: Path

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def post(self, path: str, body: object) -> tuple[int, bytes]:
        """A dictionary is sent as JSON, bytes as they are, and an iterator in chunks."""
        with contextlib.closing(self.connect()) as connection:
            connection.request("POST", path, json.dumps(body) if isinstance(body, dict) else body)
            response = connection.getresponse()
            return response.status, response.read()

    def megabytes(self) -> float:
        """Resident now."""
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.process.pid)])) * 1024 / 1e6


@contextlib.contextmanager
def served(model: object, *flags: object) -> Iterator[Served]:
    command = [*OXJAX, "serve", str(model), "--host", "127.0.0.1", "--port", "0", *map(str, flags)]
    environment = {name: value for name, value in os.environ.items() if name != "OXJAX_API_KEY"}
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log, env=environment) as process:
        try:
            while not (ready := re.search(r"127\.0\.0\.1:(\d+)/v1", text := Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"the server did not start: {text}")
                time.sleep(0.1)
            yield Served(process, int(ready[1]), Path(log.name))
        finally:
            process.kill()

"""The fenced examples of a Markdown page, and the processes that they start. Needs only the standard library."""

import contextlib
import re
import signal
import subprocess
import textwrap
import threading
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^ *```(sh|bash|python)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
PATIENCE = 900  # Seconds, after which a process is taken to hang.


class Block(NamedTuple):
    is_python: bool
    text: str

    def commands(self):
        lines = map(str.strip, self.text.replace("\\\n", " ").splitlines())
        return [line for line in lines if line and not line.startswith("#")]


def blocks(page):
    return [Block(kind == "python", textwrap.dedent(text)) for kind, text in FENCE.findall(page.read_text("utf-8"))]


class Running:
    """A process whose output is shown and kept."""

    def __init__(self, words, **settings):
        self.output = ""
        self._process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8",
            # A shell's background job ignores Ctrl-C, and so would its children.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **settings,
        )  # fmt: skip
        self._watchdog = threading.Timer(PATIENCE, self._process.kill)
        self._watchdog.daemon = True
        self._watchdog.start()

    def _lines(self):
        for line in self._process.stdout:
            print(line, end="", flush=True)
            self.output += line
            yield line

    def until(self, pattern):
        match = next(filter(None, (re.search(pattern, line) for line in self._lines())), None)
        assert match, f"{self._process.args} ended without printing {pattern}"
        return match

    def finish(self, interrupt=False):
        if interrupt:
            self._process.send_signal(signal.SIGINT)
        with self._process:
            list(self._lines())
        self._watchdog.cancel()
        assert self._process.returncode == 0, f"{self._process.args} ended with status {self._process.returncode}"
        return self.output


class Servers(contextlib.ExitStack):
    """A page's `oxjax serve` gets a free port in place of 8080, and lasts until the page ends."""

    port = None

    def start(self, words, **settings):
        server = Running([*words, "--port=0"], **settings)
        self.callback(server.finish, interrupt=True)
        self.port = server.until(r"Serving .* at http://127\.0\.0\.1:(\d+)")[1]

    def addressed(self, text):
        assert self.port or ":8080" not in text, "the page has started no server"
        return text.replace(":8080", f":{self.port}")

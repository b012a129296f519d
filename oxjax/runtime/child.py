"""Calls functions in a second process, so that a compiler's abort, a CUDA fault or a hang costs only that call."""

import contextlib
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from oxjax.errors import first_line

T = TypeVar("T")
START_SECONDS = 180


class Failure(Exception):
    """The call raised, its process died, or its time ran out."""


class CannotStart(Failure):
    """The process could not be set up, so no call was made."""


class Child:
    """Its process starts at the first call, runs `setup`, and serves until a call fails. The next call starts another.

    `multiprocessing` would either fork a process that holds CUDA, or run the user's own script a second time. A
    `loky` worker would outlive a killed parent while a call hangs, and would not report what a crash printed.
    """

    def __init__(self, environment: dict[str, str], setup: Callable[[], object]) -> None:
        self._environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
        self._setup = setup
        self._process: subprocess.Popen[bytes] | None = None
        self._cannot_start = ""

    def call(self, function: Callable[..., T], *args: Any, seconds: float) -> T:
        """Returns `function(*args)`, or raises `Failure`. The function, its arguments and its result are pickled."""
        if not self._process and not self._cannot_start:
            self._start()
        if self._cannot_start:
            raise CannotStart(self._cannot_start)
        assert self._process and self._process.stdin
        with contextlib.suppress(OSError):  # If it has died, the reply says how.
            pickle.dump(pickle.dumps((function, args)), self._process.stdin)  # Twice, so that `_relay` imports nothing.
            self._process.stdin.flush()
        value: Any
        try:
            returned, value = self._replies.get(timeout=seconds) or (False, self._cause_of_death(self._process))
        except queue.Empty:
            returned, value = False, f"no result in {seconds:g} s"
        if not returned:
            self.close()  # After a fault, CUDA fails every call in the process.
            raise Failure(value)
        return value

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired, OSError):  # A stuck driver can outlast a kill.
                process.wait(30)
                assert process.stdin
                process.stdin.close()
            self._errors.close()

    def _start(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-P", "-m", __name__]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._errors, env=self._environment)
        self._replies = _relay(self._process.stdout, at_end=lambda replies: replies.put(None))
        try:
            self.call(self._setup, seconds=START_SECONDS)
        except Failure as failure:
            self._cannot_start = str(failure)

    def _cause_of_death(self, process: "subprocess.Popen[bytes]") -> str:
        status = process.wait()
        self._errors.seek(0)
        text = self._errors.read().decode(errors="replace")
        fatal = re.findall(
            r"^(?:F\d{4} .*?\] |(?=LLVM ERROR|Fatal Python|\w*Error: |terminate called))(.*)", text, re.M
        )
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"crashed ({how})" + (f": {fatal[-1].strip()[:240]}" if fatal else "")


def _relay(stream: Any, at_end: Callable[[queue.SimpleQueue], None]) -> queue.SimpleQueue:
    """Returns a queue that a thread fills with the pickles that arrive on `stream`."""
    messages: queue.SimpleQueue = queue.SimpleQueue()

    def read() -> None:
        with stream, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                messages.put(pickle.load(stream))
        at_end(messages)

    threading.Thread(target=read, daemon=True).start()
    return messages


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print must not mix with the replies.
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The pipe closes however the parent ends, and a call that hangs must not keep the GPU after that.
    calls = _relay(sys.stdin.buffer, at_end=lambda _: os._exit(1))
    while True:
        try:
            function, args = pickle.loads(calls.get())
            reply = True, function(*args)
        except Exception as error:
            reply = False, f"{type(error).__name__}: {first_line(error)}"
        replies.write(pickle.dumps(reply))
        replies.flush()


if __name__ == "__main__":
    _serve()

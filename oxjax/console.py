"""Messages and progress on standard error, and text that cannot take over a terminal."""

import contextlib
import errno
import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any, Self

PLAIN_SECONDS = 10  # Between progress lines where there is no terminal.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spells out escape sequences and other control characters, but keeps newlines and tabs."""
    return CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def output(text: str) -> bool:
    """Prints a result. If its reader has gone, it tells so, and sends all further output nowhere."""
    try:
        print(text, flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        discard(sys.stdout.fileno())
        return False
    return True


def discard(descriptor: int) -> None:
    """Whatever is written there from now on goes nowhere."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class _Handler(logging.Handler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # Writes above a progress bar without breaking it.

        text = ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        with contextlib.suppress(OSError):  # A run whose terminal has gone must still save.
            tqdm.write(json.dumps({"message": text}) if self.as_json else printable(text), file=sys.stderr)


@contextlib.contextmanager
def messages(as_json: bool = False) -> Iterator[None]:
    """Shows oxjax's log, unless the logger "oxjax" already has a handler."""
    logger = logging.getLogger("oxjax")
    if logger.handlers:
        yield
        return
    handler, level, propagate = _Handler(as_json), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextlib.contextmanager
def muted(mute: bool) -> Iterator[None]:
    """For a process whose messages would only repeat another's."""
    logger = logging.getLogger("oxjax")
    level = logger.level
    logger.setLevel(logging.ERROR if mute else level)
    try:
        yield
    finally:
        logger.setLevel(level)


def shows_bars() -> bool:
    """On a terminal or in a notebook, unless the caller has silenced the log, taken it over or asked for JSON."""
    logger = logging.getLogger("oxjax")
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    ours = any(isinstance(handler, _Handler) and not handler.as_json for handler in logger.handlers)
    return ours and logger.isEnabledFor(logging.INFO) and (sys.stderr.isatty() or hasattr(shell, "kernel"))


def move_bar(bar: Any, done: int, total: int) -> None:
    """A time limit moves the total, which a notebook's widget would not follow."""
    if total != bar.total and hasattr(bar, "container"):
        bar.container.children[1].max = total
    bar.total = total
    bar.update(done - bar.n)


class Meter:
    """Shows how many bytes of text have been read: as a progress bar, or else now and then in the log."""

    def __init__(self, label: str) -> None:
        from tqdm.auto import tqdm

        self._log, self._label, self._size, self._shown = logging.getLogger("oxjax"), label, 0, 0
        self._start = self._last_line = time.monotonic()
        self._bar = tqdm(desc=label, unit="B", unit_scale=True, leave=False, delay=0.5, disable=not shows_bars())

    def add(self, size: int) -> None:
        self._size += size
        if self._size - self._shown < 1 << 20:
            return
        self._bar.update(self._size - self._shown)
        self._shown, now = self._size, time.monotonic()
        if self._bar.disable and now - self._last_line >= PLAIN_SECONDS:
            self._last_line, megabytes = now, self._size / 1e6
            self._log.info("%s %s MB, at %.1f MB/s", self._label, f"{megabytes:,.0f}", megabytes / (now - self._start))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

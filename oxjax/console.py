"""Messages on standard error, and text that cannot take over a terminal."""

import contextlib
import json
import logging
import re
import sys
from collections.abc import Iterator

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spells out escape sequences and other control characters, but keeps newlines and tabs."""
    return CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _Handler(logging.Handler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # Writes above a progress bar without breaking it.

        text = ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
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

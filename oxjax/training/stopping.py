"""SIGTERM, a hang-up and Ctrl-C as requests to stop at the next step."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from oxjax.launching import STOP_SIGNALS


@contextlib.contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yields the signals that have come. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    ours = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {n: signal.signal(n, note) for n in ours if signal.getsignal(n) not in (signal.SIG_IGN, None)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

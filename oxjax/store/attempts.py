"""One try at a call into `huggingface_hub`, which left alone would wait for ever, retry by its own rules and log
signed addresses.

A try has a thread of its own, so that its caller can walk away. The hooks and filters act in those threads only.
"""

import logging
import threading
from collections.abc import Callable
from typing import Any

from oxjax.store.base import Cancelled

LOGGERS = ("utils._http", "file_download", "hf_api", "_commit_api", "lfs")


class Passing(Exception):
    """A failure that another try may not meet. `wait` is the pause in seconds that the server asked for."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


class _Attempt(threading.Thread):
    def __init__(self, call: Callable[[], Any], timeout: float) -> None:
        super().__init__(daemon=True)
        self.call, self.timeout = call, timeout
        self.unanswered = self.abandoned = False
        self.result: Any = None
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            self.result = self.call()
        except Exception as error:
            self.error = error


def attempt(call: Callable[[], Any], timeout: float, cancel: threading.Event) -> Any:
    """`timeout` bounds each silence of the server, not the whole call, so a large file may take as long as it needs."""
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars

    if not are_progress_bars_disabled():
        disable_progress_bars()  # For good: the switch is global, and other tries may be under way.
    for name in ("httpx2", *(f"huggingface_hub.{module}" for module in LOGGERS)):
        logging.getLogger(name).addFilter(_elsewhere)
    thread = _Attempt(call, timeout)
    _hook()
    thread.start()
    try:
        while thread.is_alive():
            if cancel.is_set():
                raise Cancelled
            thread.join(0.1)
            _hook()  # The library replaces its client when a connection is refused.
    finally:
        thread.abandoned = True
    if thread.error:
        raise thread.error
    return thread.result


def _hook() -> None:
    from huggingface_hub import get_session

    hooks = get_session().event_hooks
    for kind, hook in (("request", _on_request), ("response", _on_response)):
        if hook not in hooks[kind]:
            hooks[kind] = [*(other for other in hooks[kind] if other is not hook), hook]


def _elsewhere(_: logging.LogRecord) -> bool:
    return not isinstance(threading.current_thread(), _Attempt)


def _on_request(request: Any) -> None:
    if isinstance(thread := threading.current_thread(), _Attempt):
        if thread.abandoned:
            raise Cancelled
        if thread.unanswered:  # So this is the library's own retry.
            raise Passing("the connection failed or timed out")
        thread.unanswered = True
        request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), thread.timeout)


def _on_response(response: Any) -> None:
    from huggingface_hub.utils import parse_ratelimit_headers

    if isinstance(thread := threading.current_thread(), _Attempt):
        thread.unanswered = False
        if response.status_code in (408, 429) or response.status_code >= 500:
            limit, after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
            reset = limit.reset_in_seconds if limit and limit.remaining == 0 else 0
            raise Passing(f"HTTP {response.status_code}", max(reset, int(after) if after.isdecimal() else 0))

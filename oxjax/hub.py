"""The one way to the Hugging Face Hub, or to whatever HF_ENDPOINT names: cached downloads, and a client that retries.

By default `huggingface_hub` waits for ever, retries only some calls, and logs signed URLs. During a `HubClient.call`,
hooks on its HTTP client set a timeout and raise `TransientError`, so that one retry policy covers every request.
Xet, the default transport for large files, has an HTTP client of its own, which `_XetSession` holds to the same rules.
All other users of the library in this process are left alone.
"""

import contextlib
import functools
import json
import logging
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from oxjax.errors import Cancelled, Changed, Missing, Unreachable, UserError, first_line

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 120.0  # Seconds between attempts, doubling from one to the other.
LOG_IN = "set HF_TOKEN to a token with write access, or run `hf auth login`"
NOISY_MODULES = ("utils._http", "file_download", "hf_api", "_commit_api", "lfs")
QUOTA = re.compile(r"storage|quota", re.IGNORECASE)  # A full account gets a 403, as a wrong token does.
XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3})")  # hf_xet reports a status only in its message.
T = TypeVar("T")
log = logging.getLogger(__name__)
_active_client: ContextVar["HubClient | None"] = ContextVar("hub_client", default=None)


def download(name: str, patterns: Sequence[str]) -> Path:
    """Fetches the matching files of `owner/name[@revision]` into the Hub's cache, which also serves offline.

    Returns the snapshot's folder, whose name is its commit. Any failure raises `Unreachable` with its cause.
    """
    from huggingface_hub import snapshot_download

    repo, _, revision = name.partition("@")
    with _downloading(progress_bar=False):
        return Path(snapshot_download(repo, revision=revision or None, allow_patterns=list(patterns)))


def download_into(snapshot: Path, name: str, file: str) -> bool:
    """Adds a large file to a snapshot that `download` returned. Returns whether the repository has the file."""
    from huggingface_hub import errors, hf_hub_download

    with _downloading(progress_bar=sys.stderr.isatty()):
        try:
            hf_hub_download(name.partition("@")[0], file, revision=snapshot.name)
        except errors.RemoteEntryNotFoundError:
            return False
    return True


@contextlib.contextmanager
def _downloading(progress_bar: bool) -> Iterator[None]:
    from huggingface_hub.utils import disable_progress_bars

    try:
        with contextlib.nullcontext() if progress_bar else disable_progress_bars():
            yield
    except Exception as error:  # It may come from the Hub, its HTTP client or the disk.
        raise Unreachable(first_line(error)) from None


def require_token(token: str | None = None, purpose: str = "uploading to the Hub") -> str:
    """Returns the given token, or else HF_TOKEN or the stored login. The Hub is not asked whether it is valid."""
    if found := _find_token(token):
        return found
    raise UserError(f"{purpose} needs a token, and there is none: {LOG_IN}")


def _find_token(token: str | None) -> str | None:
    from huggingface_hub import get_token

    token = (token or "").strip() or get_token()
    if token and not (token.isascii() and token.isprintable()):
        raise UserError(f"the Hub token holds characters that no token has: {LOG_IN}")
    return token


class TransientError(Exception):
    """A failure that another attempt may not meet."""


class HubClient:
    """Calls the Hub's API for one repository.

    An attempt fails when the server is silent for `timeout` seconds, so a large file may take as long as it needs.
    A call that keeps failing raises `Unreachable` after `retry_timeout` seconds. Once `cancel` is set, the next request
    or pause raises `Cancelled`.
    """

    def __init__(
        self,
        repo: str,
        token: str | None = None,
        *,
        retry_timeout: float = 300,
        timeout: float = 120,
        cancel: threading.Event | None = None,
    ) -> None:
        from huggingface_hub import HfApi
        from huggingface_hub.utils import validate_repo_id

        try:
            validate_repo_id(repo)
        except ValueError:
            raise UserError(f"{repo!r} cannot name a Hub repository: write it as owner/name") from None
        self.repo, self.name = repo, f"the Hub repository {repo}"
        self.retry_timeout, self.timeout = retry_timeout, timeout
        self.cancel = cancel or threading.Event()
        self.token = _find_token(token)
        self.api = HfApi(os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, token=self.token or False)
        self.rate_limited_until = 0.0  # A rate limit outlasts the call that met it.
        self.rate_limit = ""  # The answer that announced it.

    def call(self, action: str, function: Callable[..., T], *arguments: Any) -> T:
        """Runs `function` with exponential backoff. `action` completes the message "could not ... the repository"."""
        import tenacity

        backoff = tenacity.wait_exponential(FIRST_PAUSE, max=LONGEST_PAUSE) + tenacity.wait_random(0, FIRST_PAUSE / 4)
        deadline = math.inf

        def wait(state: tenacity.RetryCallState) -> float:
            nonlocal deadline  # It counts from the first failure, which may come late in a long upload.
            now = time.monotonic()
            deadline = min(deadline, now + self.retry_timeout)
            return max(0, min(backoff(state), deadline - now), self.rate_limited_until - now)

        def warn(state: Any) -> None:
            if state.attempt_number.bit_count() == 1 or state.upcoming_sleep > LONGEST_PAUSE:  # Attempts 1, 2, 4, 8...
                cause, pause = state.outcome.exception(), state.upcoming_sleep
                log.warning("could not %s %s (%s); trying again in %.0f s", action, self.name, cause, pause)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(TransientError),
            wait=wait,
            stop=lambda _: max(time.monotonic(), self.rate_limited_until) >= deadline,
            before_sleep=warn,
            sleep=self.sleep,
            reraise=True,
        )
        try:
            return retrying(self._attempt, action, lambda: function(*arguments))
        except TransientError as error:
            advice = "try again later" if str(error).startswith("HTTP") else "check the connection, or try again later"
            raise Unreachable(f"could not {action} {self.name} ({error}): {advice}") from None

    def sleep(self, seconds: float) -> None:
        if self.cancel.wait(seconds):
            raise Cancelled

    def _attempt(self, action: str, function: Callable[[], T]) -> T:
        if time.monotonic() < self.rate_limited_until:
            raise TransientError(self.rate_limit)
        _install_hooks()
        previous = _active_client.set(self)
        try:
            return function()
        except Exception as error:  # It may come from the Hub, its HTTP client, Xet or the disk.
            raise self._classify(error, action) from None
        finally:
            _active_client.reset(previous)

    def _classify(self, error: Exception, action: str) -> Exception:
        """Turns the library's error into one of ours, with a message that holds no token and no signed URL."""
        from huggingface_hub import errors

        could_not = f"could not {action} {self.name}"
        causes: list[BaseException] = [error]
        while causes[-1].__cause__:
            causes.append(causes[-1].__cause__)
        for cause in causes:
            if isinstance(cause, TransientError | Cancelled | UserError):
                return cause
            if isinstance(cause, errors.OfflineModeIsEnabled):
                return Unreachable(f"{could_not}, since HF_HUB_OFFLINE is set: unset it")
            if isinstance(cause, errors.HfHubHTTPError):
                status, answer = cause.response.status_code, self.describe(cause.response)
            elif match := XET_STATUS.search(str(cause)):
                status, answer = int(match[1]), f"HTTP {match[1]}"
            else:
                continue
            if status == 412 or (isinstance(cause, errors.RevisionNotFoundError) and action != "read"):
                return Changed(f"{could_not}, since another writer changed it first: try again")
            if status == 409 or _is_transient(status):  # 409 means that another commit is in progress.
                return TransientError(answer)
            if status == 403 and QUOTA.search(answer):
                advice = "free some space on the Hub, or upgrade the plan"
                return UserError(f"{could_not}, since the account's storage quota is used up ({answer}): {advice}")
            if status == 404 or (status == 401 and not self.token):
                hidden = "the token may not see it" if self.token else f"it is private: {LOG_IN}"
                return Missing(f"{could_not} ({answer}): either it does not exist, so check the name, or {hidden}")
            if status in (401, 403):
                return UserError(f"{could_not}, since the token was refused ({answer}): {LOG_IN}")
            return UserError(f"{could_not}: {answer if cause is error else self._quoted(error)}")
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            return error  # This machine's disk has failed.
        if type(error) is ValueError:  # One of the library's own checks has failed.
            return UserError(f"{could_not}: {self._quoted(error)}")
        return TransientError(self._quoted(str(error) or type(error).__name__))

    def describe(self, response: Any) -> str:
        """Returns the status of a failed request, and the Hub's reason if it gives one."""
        reason = response.headers.get("X-Error-Message")
        with contextlib.suppress(Exception):  # The body may be a proxy's page, or be cut off.
            body = json.loads(response.read())
            reason = body.get("error") or body.get("message") or body["errors"][0]["message"]
        return f"HTTP {response.status_code}" + (f", {self._quoted(reason)}" if reason else "")

    def _quoted(self, text: object) -> str:
        text = " ".join(str(text).split())
        return first_line(Exception(text.replace(self.token, "…") if self.token else text))


class _XetSession:
    """Stands in for the library's shared Xet session during a call. It neither retries nor waits beyond the timeout."""

    def __init__(self, client: HubClient) -> None:
        from hf_xet import XetConfig, XetSession
        from huggingface_hub import constants

        settings: dict[str, Any] = {"client.retry_max_attempts": 0}
        if constants.HF_HUB_DISABLE_TELEMETRY:
            settings["telemetry.enabled"] = False
        self._client, self._session = client, XetSession(config=XetConfig().with_config(settings))

    def new_upload_commit(self, **options: Any) -> contextlib.AbstractContextManager[Any]:
        """Asks for the Xet token here, since hf_xet would drop the reason for a refusal, such as a full quota."""
        from huggingface_hub import get_session
        from huggingface_hub.utils import hf_raise_for_status

        response = get_session().get(options["token_refresh_url"], headers=options["token_refresh_headers"])
        hf_raise_for_status(response)
        grant = response.json()
        options |= {"endpoint": grant["casUrl"], "token": grant["accessToken"], "token_expiry_unix_secs": grant["exp"]}
        return self._watched(self._session.new_upload_commit(**options))

    def new_file_download_group(self, **options: Any) -> contextlib.AbstractContextManager[Any]:
        return self._watched(self._session.new_file_download_group(**options))

    @contextlib.contextmanager
    def _watched(self, transfer: Any) -> Iterator[Any]:
        """Aborts a transfer that is cancelled or stalls. hf_xet's own timeout would also end one that is just slow."""
        client, done, failures = self._client, threading.Event(), list[Exception]()

        def watch() -> None:
            before, deadline = None, 0.0
            while not failures and not done.wait(0.1):
                report = transfer.progress()
                if (moved := report.total_bytes_completed + report.total_transfer_bytes_completed) != before:
                    before, deadline = moved, time.monotonic() + client.timeout
                if client.cancel.is_set():
                    failures.append(Cancelled())
                elif time.monotonic() > deadline:
                    failures.append(TransientError("the connection failed: timed out"))
            if failures:
                self._session.sigint_abort()

        threading.Thread(target=watch, daemon=True).start()
        try:
            with transfer:
                yield transfer
        except BaseException as error:  # An abort looks like Ctrl-C.
            raise failures[0] if failures else error from None
        finally:
            done.set()


def _install_hooks() -> None:
    """Adds to the library's HTTP client and does not replace it, since the user may have configured that."""
    from huggingface_hub import get_session
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars

    if not are_progress_bars_disabled():
        disable_progress_bars()  # They stay off: the switch is global, and other threads may be in a call.
    for name in ("httpx2", *(f"huggingface_hub.{module}" for module in NOISY_MODULES)):
        logging.getLogger(name).addFilter(_is_outside_a_call)
    _hook_xet()
    hooks = get_session().event_hooks
    for kind, hook in (("request", _on_request), ("response", _on_response)):
        hooks[kind] = [*(other for other in hooks[kind] if other is not hook), hook]


@functools.cache
def _hook_xet() -> None:
    from huggingface_hub.utils import _xet

    shared = _xet.get_xet_session
    _xet.get_xet_session = lambda: _XetSession(client) if (client := _active_client.get()) else shared()


def _is_transient(status: int) -> bool:
    return status in (408, 429) or status >= 500


def _is_outside_a_call(_: logging.LogRecord) -> bool:
    return _active_client.get() is None


def _on_request(request: Any) -> None:
    if client := _active_client.get():
        if client.cancel.is_set():
            raise Cancelled
        request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), client.timeout)
        request.extensions["trace"] = _on_connection_event


def _on_connection_event(event: str, details: dict[str, Any]) -> None:
    """Reports a failed connection before the library can retry it, which it would do on a new client with no hooks.

    Two failures pass: the library resumes a broken download, and an upload that is cut off may still get an answer.
    """
    error = details.get("exception")
    if isinstance(error, Exception) and "response_body" not in event and type(error).__name__ != "WriteError":
        raise TransientError(f"the connection failed: {first_line(error)}")


def _on_response(response: Any) -> None:
    from huggingface_hub.utils import parse_ratelimit_headers

    client = _active_client.get()
    if client and _is_transient(response.status_code):
        limit, retry_after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
        reset = limit.reset_in_seconds if limit and limit.remaining == 0 else 0
        pause = max(reset, int(retry_after) if retry_after.isdecimal() else 0)
        client.rate_limited_until = max(client.rate_limited_until, time.monotonic() + pause)
        client.rate_limit = client.describe(response)
        raise TransientError(client.rate_limit)

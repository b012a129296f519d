"""A store in a model repository of the Hugging Face Hub, or of whatever HF_ENDPOINT names.

One try at a call into `huggingface_hub`, which left alone would wait for ever, retry by its own rules and log
signed addresses.

A try has a thread of its own, so that its caller can walk away. The hooks and filters act in those threads only.
"""

import itertools
import logging
import os
import random
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from oxjax.errors import UserError, first_line
from oxjax.storage.store import Cancelled, Changed, Contents, Entry, Missing, Store, Unreachable, View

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


T = TypeVar("T")
log = logging.getLogger(__name__)
LOG_IN = "set HF_TOKEN to a token with write access, or run `hf auth login`"
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 120.0  # Seconds between tries, doubling from one to the other.


def require_token(token: str | None = None, purpose: str = "uploading to the Hub") -> str:
    """The given token, or else HF_TOKEN's or the stored login's. Whether the Hub takes it is `create`'s to find."""
    if found := _find_token(token):
        return found
    raise UserError(f"{purpose} needs a token, and there is none: {LOG_IN}")


def _find_token(token: str | None) -> str | None:
    from huggingface_hub import get_token

    token = (token or "").strip() or get_token()
    if token and not (token.isascii() and token.isprintable()):
        raise UserError(f"the Hub token holds characters that no token has: {LOG_IN}")
    return token


class HubStore(Store):
    """A call that keeps failing raises `Unreachable` after `patience` seconds, and `Cancelled` once `cancel` is set.

    `timeout` is how long the server may stay silent before a try counts as failed.
    """

    def __init__(
        self,
        repo: str,
        token: str | None = None,
        *,
        patience: float = 300,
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
        self.patience, self.timeout, self.cancel = patience, timeout, cancel or threading.Event()
        self._token = _find_token(token)
        self._api = HfApi(os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, token=self._token or False)
        self._not_before = 0.0  # A rate limit outlasts the call that met it.

    def create(self, private: bool = True) -> None:
        require_token(self._token)
        url = self._call("create", lambda: self._api.create_repo(self.repo, private=private, exist_ok=True))
        if "/" not in self.repo:  # The Hub has put it under the token's owner.
            self.repo = url.repo_id
        self._call("write to", lambda: self._api.auth_check(self.repo, write=True))
        if self._call("read", lambda: self._api.model_info(self.repo)).private != private:
            log.warning("%s already exists and stays %s", self.repo, "public" if private else "private")

    def view(self) -> View:
        info = self._call("read", lambda: self._api.model_info(self.repo, revision="main", files_metadata=True))
        files = {file.rfilename: Entry(file.size or 0, file.blob_id or "") for file in info.siblings or []}
        return View(self, info.sha or "", files)

    def fetch(self, view: View, name: str, scratch: Path) -> Path:
        def download() -> Any:  # With `local_dir`, nothing goes to the cache.
            return self._api.hf_hub_download(self.repo, name, revision=view.revision, local_dir=scratch)

        return Path(self._call(f"download {name} from", download))

    def squash(self) -> None:
        self._call("squash", lambda: self._api.super_squash_history(self.repo))

    def _commit(self, add: Contents, delete: list[str], message: str, parent: View | None) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        mark, tries = uuid.uuid4().hex, 0  # By the mark, a commit whose answer was lost is found in the history.

        def upload(name: str) -> Any:
            addition = CommitOperationAdd(name, add[name])
            self._api.preupload_lfs_files(self.repo, [addition], free_memory=False)
            return addition

        def landed() -> bool:
            return any(mark in commit.message for commit in self._api.list_repo_commits(self.repo))

        def send(base: View | None) -> None:
            nonlocal tries
            tries += 1
            if tries > 1 and landed():
                return
            deletions = [
                CommitOperationDelete(name) for name in (base.under(*delete) if base else []) if name not in add
            ]
            self._api.create_commit(
                self.repo,
                [*deletions, *additions],
                commit_message=message,
                commit_description=f"oxjax {mark}",
                parent_commit=base.revision if base else None,
            )

        # One at a time, so that a failure repeats one file, and no pool of threads can hold up the program's exit.
        additions = [self._call(f"upload {name} to", upload, name) for name in add]
        while True:
            try:  # The Hub refuses to delete what is not there, so deleting needs a revision to go by.
                return self._call("commit to", send, parent or (self.view() if delete else None))
            except Changed:
                if tries > 1 and self._call("read", landed):  # The first try was slow, and beat the second.
                    return
                if parent:
                    raise
                tries = min(tries - 1, 1)
                self._pause(random.uniform(0, FIRST_PAUSE))

    def _call(self, doing: str, function: Callable[..., T], *arguments: Any) -> T:
        started, cause = time.monotonic(), "it has asked for a pause"
        deadline, pause = started + self.patience, FIRST_PAUSE
        for tries in itertools.count():
            wait = self._not_before - time.monotonic()
            if tries:
                wait = max(wait, min(pause * random.uniform(1, 1.25), deadline - time.monotonic()))
                pause = min(2 * pause, LONGEST_PAUSE)
            if (tries or wait > 0) and (time.monotonic() >= deadline or self._not_before > deadline):
                break
            if tries and (tries & (tries - 1) == 0 or wait > LONGEST_PAUSE):
                log.warning("could not %s %s (%s); trying again in %.0f s", doing, self.name, cause, wait)
            self._pause(wait)
            try:
                return attempt(lambda: function(*arguments), self.timeout, self.cancel)
            except Cancelled:
                raise
            except Exception as error:  # Of the Hub, its HTTP client, Xet or the disk.
                failure = self._explain(error, doing)
            if not isinstance(failure, Passing):
                raise failure
            if not tries:  # A long upload that breaks has not used up any patience yet.
                deadline = time.monotonic() + self.patience
            cause, self._not_before = str(failure), max(self._not_before, time.monotonic() + failure.wait)
        raise Unreachable(f"could not {doing} {self.name} ({cause}): check the connection, or try again later")

    def _pause(self, seconds: float) -> None:
        if self.cancel.wait(max(0, seconds)):
            raise Cancelled

    def _explain(self, error: BaseException, doing: str) -> Exception:
        from huggingface_hub import errors

        def quoted(text: object) -> str:
            text = " ".join(str(text).split())
            return first_line(Exception(text.replace(self._token, "…") if self._token else text))

        chain, could_not = [error], f"could not {doing} {self.name}"
        while cause := chain[-1].__cause__:
            chain.append(cause)
        for link in chain:
            if isinstance(link, Passing):
                return link
            if isinstance(link, errors.OfflineModeIsEnabled):
                return Unreachable(f"{could_not}, since HF_HUB_OFFLINE is set: unset it")
            if not isinstance(link, errors.HfHubHTTPError):
                continue
            status = link.response.status_code
            said = f"HTTP {status}" + (f", {quoted(link.server_message)}" if link.server_message else "")
            if status == 412 or (isinstance(link, errors.RevisionNotFoundError) and doing != "read"):
                return Changed(f"{could_not}, since another writer changed it first: try again")
            if status == 409:  # Another commit is in progress.
                return Passing(said)
            if status == 404 or (status == 401 and not self._token):
                hidden = "the token may not see it" if self._token else f"it is private: {LOG_IN}"
                return Missing(f"{could_not} ({said}): either it does not exist, so check the name, or {hidden}")
            if status in (401, 403):
                return UserError(f"{could_not}, since the token was refused ({said}): {LOG_IN}")
            return UserError(f"{could_not}: {said if link is error else quoted(error)}")
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            return error  # Of this machine's disk.
        if type(error) is ValueError:  # The library's own checks.
            return UserError(f"{could_not}: {quoted(error)}")
        return Passing(quoted(str(error) or type(error).__name__))

"""oxjax's exceptions, and helpers for their messages."""

import difflib
import importlib
import re
from collections.abc import Collection, Iterable
from typing import Any


class UserError(ValueError):
    """Its message is one line that names the cause and the fix. The command line prints it and exits with 2."""


class Stopped(KeyboardInterrupt):
    """A signal has ended training, after a checkpoint. Unless it is caught, it ends the program too."""

    def __init__(self, step: int) -> None:
        super().__init__(f"stopped, and the run will continue from step {step}")
        self.step = step

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of a traceback, since nothing has gone wrong."""
        return [f"Stopped. The same call will continue from step {self.step:,}"]


class Missing(UserError):
    """The store answered, and has no such repository or file."""


class Unreachable(UserError):
    """The store did not answer within the retry timeout. A commit may or may not have landed."""


class Changed(UserError):
    """The store has moved on from this view: take another."""


class Cancelled(Exception):
    """The caller stopped waiting. A commit that was already on its way may still land."""


def closest(word: str, known: Iterable[str]) -> str | None:
    """Returns the known name of which `word` may be a misspelling. difflib's own cutoff takes dropout for router."""
    return next(iter(difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.75)), None)


def closest_key(name: str, known: Collection[str]) -> str | None:
    """Returns the dotted names that `name` may stand for: the same in another section, or a misspelt one in its own."""
    section, dot, last = name.rpartition(".")
    beside = {key.removeprefix(section + dot).partition(".")[0] for key in known if key.startswith(section + dot)}
    elsewhere = " or ".join(key for key in known if key.rpartition(".")[2] == last)
    close = closest(last, beside)
    if not beside:  # The section is misspelt too.
        return elsewhere or closest(name, known)
    return elsewhere or (close and section + dot + close)


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns the closest known name, or else all of them, as the end of an error message."""
    known = list(known)
    close = closest(word, known)
    return f"did you mean {close}?" if close else f"choose from {', '.join(known)}"


def first_line(error: BaseException) -> str:
    """Shortens a library's error so that it can be quoted. URLs are left out, since they may be signed."""
    line = (str(error).strip() or type(error).__name__).splitlines()[0]
    return re.sub(r"\w+://[^\s'\"]+", "…", line)[:240].rstrip(". ")


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs oxjax's extra `{extra}`, which is not installed ({error})") from None


def is_out_of_memory(error: BaseException) -> bool:
    words = re.search("RESOURCE_EXHAUSTED|Out of memory|bad_alloc", str(error))
    return isinstance(error, MemoryError) or (type(error).__name__ == "JaxRuntimeError" and bool(words))

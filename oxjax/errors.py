"""The one exception for mistakes that a user can put right."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Its message is one line that names the cause and the fix. The command line prints it and exits with 2."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    known = list(known)
    close = difflib.get_close_matches(word, known, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"

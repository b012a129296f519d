"""From tokens to text, as they come."""

import codecs
from collections.abc import Sequence

from oxjax.tokenizer import Tokenizer


class Transcript:
    """Holds back half a character, and whatever may yet become a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = ()) -> None:
        self._tokenizer, self._stop, self._held = tokenizer, stop, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.stopped = False

    def add(self, token: int | None, last: bool = False) -> str:
        """The text that is now certain. A special token has none."""
        silent = token is None or not self._tokenizer.byte_counts[token]
        text = self._held + self._decoder.decode(b"" if silent else self._tokenizer.spellings[token or 0], last)
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped = True
            return text[: min(found)]
        unsure = (i for i in range(len(text)) if not last and any(stop.startswith(text[i:]) for stop in self._stop))
        end = next(unsure, len(text))
        self._held = text[end:]
        return text[:end]

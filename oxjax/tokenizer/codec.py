"""What each kind of tokenizer supplies."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

MODEL_FILE, JSON_FILE, SETTINGS_FILE = "tokenizer.model", "tokenizer.json", "tokenizer_config.json"


class Codec(Protocol):
    vocab_size: int
    special: dict[str, int]  # Tokens that stand for no text, by name.
    content: bytes  # Defines it: a SentencePiece model, or a tokenizer.json.

    def encode(self, texts: Sequence[str], special: bool) -> list[np.ndarray]:
        """Uses all cores, adds no token of its own, and may be called from several threads."""

    def spellings(self) -> list[bytes]:
        """The bytes that each id adds to a text."""

    def files(self) -> dict[str, bytes]:
        """Always with a tokenizer.json."""


def added_token(name: str, token: int, special: bool = True) -> dict[str, Any]:
    """An entry of a tokenizer.json's `added_tokens`."""
    return {"id": token, "content": name, "special": special} | dict.fromkeys(
        ("single_word", "lstrip", "rstrip", "normalized"), False
    )


def merges(ranks: dict[str, Any]) -> list[tuple[str, str]]:
    """BPE's merges from its tokens' ranks: every way to join two tokens into a third, the lowest-ranked first."""
    splits = ((token[:i], token[i:]) for token in ranks for i in range(1, len(token)))
    pairs = [(left, right) for left, right in splits if left in ranks and right in ranks]
    return sorted(pairs, key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]], ranks[pair[1]]))

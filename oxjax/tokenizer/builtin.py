"""Vocabularies that need no file: plain bytes, and those that splintr carries. Each is also a tokenizer.json."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from oxjax import files
from oxjax.errors import import_extra
from oxjax.tokenizer.codec import merges
from oxjax.tokenizer.hf import ALPHABET, JsonModel, byte_level

FORMAT_VERSION = 1  # Of the cached conversions.
PATTERNS = {"cl100k_base": "CL100K_BASE_PATTERN", "o200k_base": "O200K_BASE_PATTERN", "llama3": "LLAMA3_PATTERN"}
DEEPSEEK_SPLITS = (  # Digits; Han and kana; then words, punctuation and spaces. splintr does not expose these.
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)


class Bytes(JsonModel):
    """A byte's id is its value."""

    eos_token = "<|endoftext|>"

    def __init__(self) -> None:
        super().__init__(byte_level({letter: i for i, letter in enumerate(ALPHABET)}, [], {self.eos_token: 256}))

    def encode(self, texts: Sequence[str], special: bool) -> list[np.ndarray]:
        return super().encode(texts, True) if special else [np.frombuffer(text.encode(), np.uint8) for text in texts]


class Splintr(JsonModel):
    """splintr encodes. A saved copy is an ordinary tokenizer.json, which loads without it."""

    def __init__(self, name: str) -> None:
        splintr = import_extra("splintr", "splintr", f"the tokenizer {name}")
        self._fast = splintr.Tokenizer.from_pretrained(name)
        path = files.cache_dir("tokenizers") / f"{name}-{splintr.__version__}-{FORMAT_VERSION}.json"
        if not path.exists():  # This takes seconds.
            # In the regular expressions of `tokenizers`, $ also matches at the end of each line.
            splits = [getattr(splintr, PATTERNS[name]).replace("$", r"\z")] if name in PATTERNS else DEEPSEEK_SPLITS
            files.write_bytes(path, json.dumps(self._convert(splits, ignore_merges=name in PATTERNS)).encode())
        super().__init__(json.loads(path.read_bytes()))
        self.eos_token = self._added[self._fast.eos_token_id]

    def _convert(self, splits: Sequence[str], ignore_merges: bool) -> dict[str, Any]:
        special, ranks = dict(sorted(self._fast.special_tokens().items())), {}
        free = sorted(set(range(self._fast.vocab_size)) - set(special.values()))
        for token in free:
            with contextlib.suppress(ValueError):  # An unassigned id.
                ranks["".join(ALPHABET[byte] for byte in self._fast.decode_token_bytes(token))] = token
        unassigned = {f"<|unassigned {token}|>": token for token in sorted(set(free) - set(ranks.values()))}
        return byte_level(ranks | unassigned, splits, special, merges=merges(ranks), ignore_merges=ignore_merges)

    def encode(self, texts: Sequence[str], special: bool) -> list[np.ndarray]:
        flat, offsets = self._fast.encode_batch_flat(texts)  # This always recognises special tokens.
        ids, ends = np.frombuffer(flat, "<u4"), np.frombuffer(offsets, "<u8").astype(np.int64)
        encoded = np.split(ids, ends[1:-1]) if texts else []
        if not special:
            found = np.flatnonzero(np.isin(ids, list(self.special.values()), kind="table"))
            for i in set(ends.searchsorted(found, "right") - 1):
                encoded[i] = np.array(self._fast.encode_ordinary(texts[i]), np.uint32)
        return encoded

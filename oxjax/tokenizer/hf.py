"""Any tokenizer.json, through `tokenizers`, and training byte-level BPE."""

import array
import functools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import tokenizers

from oxjax.errors import UserError
from oxjax.tokenizer.codec import JSON_FILE, added_token

LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Byte-level vocabularies write a visible byte as its Latin-1 character, and the others from U+0100 on.
_HIDDEN = [*range(33), *range(127, 161), 173]
ALPHABET = [chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in range(256)]


def byte_level(vocab: dict[str, int], splits: Sequence[str], special: dict[str, int], **model: Any) -> dict[str, Any]:
    """The tokenizer.json of a byte-level BPE that first splits a text by each of the patterns `splits`."""
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    steps = [{"type": "Split", "pattern": {"Regex": x}, "behavior": "Isolated", "invert": False} for x in splits]
    return {
        "version": "1.0",
        "added_tokens": [added_token(name, special[name]) for name in sorted(special, key=special.__getitem__)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, as_bytes]},
        "model": {"type": "BPE", "vocab": vocab | special, "merges": [], **model},
        "decoder": as_bytes,
    }


class JsonModel:
    def __init__(self, spec: dict[str, Any]) -> None:
        # These would cut, pad or wrap each document, or make its ids random.
        spec = spec | {"truncation": None, "padding": None, "post_processor": None}
        spec["model"] = {key: value for key, value in spec["model"].items() if key != "dropout"}
        self.content = json.dumps(spec, ensure_ascii=False).encode()
        vocab, added = spec["model"]["vocab"], spec.get("added_tokens") or []
        self._added = {token["id"]: token["content"] for token in added}
        self.special = {token["content"]: token["id"] for token in added if token["special"]}
        self.vocab_size = 1 + max([*self._added, *(vocab.values() if isinstance(vocab, dict) else [len(vocab) - 1])])
        self._byte_level = '"ByteLevel"' in json.dumps([spec.get("pre_tokenizer"), spec.get("decoder")])
        self._engine = functools.cache(self._new_engine)

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int, special: Sequence[str], nfkc: bool) -> Self:
        """The special tokens get the last ids."""
        if vocab_size < 256 + len(special):
            raise UserError(f"tokenizer.vocab_size={vocab_size} has no room for 256 bytes and the special tokens")
        spec = byte_level({}, [LLAMA3_SPLIT], {}) | {"normalizer": {"type": "NFKC"} if nfkc else None}
        engine = tokenizers.Tokenizer.from_str(json.dumps(spec))
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size - len(special),
            min_frequency=2,
            max_token_length=30,
            initial_alphabet=ALPHABET,
            show_progress=False,
        )
        engine.train_from_iterator(texts, trainer)
        if taken := [name for name in special if engine.token_to_id(name) is not None]:
            raise UserError(f"tokenizer.special_tokens has {taken[0]!r}, which is ordinary text: write it as <|name|>")
        engine.add_special_tokens(list(special))
        return cls(json.loads(engine.to_str()))

    def _new_engine(self, special: bool) -> tokenizers.Tokenizer:
        engine = tokenizers.Tokenizer.from_buffer(self.content)
        engine.encode_special_tokens = not special  # To the library, "encode" means as ordinary text.
        return engine

    def encode(self, texts: Sequence[str], special: bool) -> list[np.ndarray]:
        encoded = self._engine(special).encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.frombuffer(array.array("I", one.ids), np.uint32) for one in encoded]

    def spellings(self) -> list[bytes]:
        engine = self._engine(False)
        names = [engine.id_to_token(token) or "" for token in range(self.vocab_size)]
        if self._byte_level:
            table = {ord(letter): byte for byte, letter in enumerate(ALPHABET)}
            spelt = [name.translate(table).encode("latin-1", "replace") for name in names]
        else:  # Decoders treat the start of a text apart, so each token is decoded after another.
            first = engine.encode("a", add_special_tokens=False).ids
            start, texts = len(engine.decode(first)), engine.decode_batch([[*first, i] for i in range(len(names))])
            spelt = [
                bytes([int(name[1:-1], 16)]) if re.fullmatch("<0x[0-9A-F]{2}>", name) else text[start:].encode()
                for name, text in zip(names, texts, strict=True)
            ]
        for token, name in self._added.items():
            spelt[token] = name.encode()
        return spelt

    def files(self) -> dict[str, bytes]:
        return {JSON_FILE: self.content}

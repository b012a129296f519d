"""SentencePiece tokenizers: training a lossless one, loading one, and turning ids back into text."""

import codecs
import functools
import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import sentencepiece

from oxjax import files
from oxjax.errors import UserError

FILE_NAME = "tokenizer.model"
SPACE = "▁"  # How SentencePiece writes a space.


class Tokenizer:
    def __init__(self, model: bytes) -> None:
        self.model = model
        self.sha256 = hashlib.sha256(model).hexdigest()
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.vocab_size: int = self._processor.get_piece_size()
        self.eos_id: int = self._processor.eos_id()
        # Tokenizers from elsewhere may put a space before every text. Those trained here do not.
        self.adds_space: bool = self._processor.normalize("a").startswith(SPACE)
        ids = [self._processor.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE.encode()]
        self._literal_space = ids if not self.adds_space and all(map(self._processor.is_byte, ids)) else None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """`path` is a SentencePiece model, or a run or export folder."""
        file = Path(path).expanduser()
        file = file / FILE_NAME if file.is_dir() else file
        if not file.is_file() or not file.stat().st_size:
            raise UserError(f"the tokenizer {file} is missing or empty: give a SentencePiece model file")
        try:
            tokenizer = cls(file.read_bytes())
        except RuntimeError:
            raise UserError(f"the tokenizer {file} is not a SentencePiece model") from None
        if tokenizer.eos_id < 0:
            raise UserError(f"the tokenizer {file} has no end-of-text token to put between documents")
        return tokenizer

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """BPE that gives back any text exactly. A small corpus may yield fewer than `vocab_size` tokens."""
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            max_sentence_length=1 << 20,
            bos_id=-1,
            eos_id=1,
            num_threads=1,  # Reproducible.
            minloglevel=2,
        )
        return cls(model.getvalue())

    def save(self, folder: Path) -> None:
        files.write_bytes(folder / FILE_NAME, self.model)

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Uses all cores. Text that looks like a special token stays text."""
        encoded = self._processor.encode(list(texts))
        for i, text in enumerate(texts):
            if self._literal_space and SPACE in text:  # It would come back as a space, so spell it in bytes.
                first, *rest = self._processor.encode(text.split(SPACE))
                encoded[i] = first + [token for part in rest for token in self._literal_space + part]
        return encoded

    def decode(self, ids: Iterable[int]) -> str:
        text = "".join(self.stream(ids))
        return text.removeprefix(" ") if self.adds_space else text

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """The text that `ids` add to what came before, in pieces that never split a character."""
        pieces = codecs.iterdecode((self._token_bytes[token] for token in ids), "utf-8", errors="replace")
        return iter(pieces)

    @functools.cached_property
    def byte_counts(self) -> np.ndarray:
        """The bytes of text that each id stands for: 0 for special tokens."""
        return np.array([len(token) for token in self._token_bytes])

    @functools.cached_property
    def _token_bytes(self) -> list[bytes]:
        def spell(token: int) -> bytes:
            piece = self._processor.id_to_piece(token)
            if self._processor.is_byte(token):
                return bytes([int(piece[1:-1], 16)])
            special = self._processor.is_control(token) or self._processor.is_unknown(token)
            return b"" if special else piece.replace(SPACE, " ").encode()

        return [spell(token) for token in range(self.vocab_size)]

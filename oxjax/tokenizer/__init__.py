"""One interface to every kind of tokenizer."""

import codecs
import functools
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from oxjax import files
from oxjax.config.schema import TokenizerConfig
from oxjax.tokenizer import load as loading
from oxjax.tokenizer.codec import JSON_FILE, MODEL_FILE, SETTINGS_FILE, Codec
from oxjax.tokenizer.hf import JsonModel
from oxjax.tokenizer.sentencepiece import SentencePiece

FILE_NAMES = (MODEL_FILE, JSON_FILE, SETTINGS_FILE)


@dataclass(frozen=True, eq=False)
class Tokenizer:
    codec: Codec
    roles: dict[str, str]  # Special tokens, as transformers names them: "eos_token", and maybe others.
    chat_template: str | None = None

    @classmethod
    def load(cls, name: str | os.PathLike[str]) -> Self:
        """A file, a folder (such as a run or an export), a Hub id or a built-in name."""
        return cls(*loading.read(os.fspath(name)))

    @classmethod
    def train(cls, texts: Iterable[str], cfg: TokenizerConfig) -> Self:
        """Without `nfkc` it gives back any text exactly. A small corpus may yield fewer than `vocab_size` tokens."""
        train = SentencePiece.train if cfg.kind == "sentencepiece" else JsonModel.train
        return cls(train(texts, cfg.vocab_size, cfg.special_tokens, cfg.nfkc), {"eos_token": cfg.special_tokens[0]})

    def contents(self) -> dict[str, bytes]:
        """Its files, in the layout that `AutoTokenizer` loads."""
        settings = {
            "format_version": loading.FORMAT_VERSION,
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": self.roles["eos_token"],
            **self.roles,
            "clean_up_tokenization_spaces": False,
            "split_special_tokens": self.chat_template is None,  # transformers would split a template's tokens too.
            "chat_template": self.chat_template,
        }
        return self.codec.files() | {SETTINGS_FILE: files.as_json(settings)}

    def save(self, folder: Path) -> None:
        """The settings are written last, so a folder that has them has the rest."""
        contents = self.contents()
        folder.mkdir(parents=True, exist_ok=True)
        if MODEL_FILE not in contents:
            (folder / MODEL_FILE).unlink(missing_ok=True)
        if self.chat_template and (folder / loading.TEMPLATE_FILE).exists():
            files.write_bytes(folder / loading.TEMPLATE_FILE, self.chat_template.encode())
        for name, content in contents.items():
            files.write_bytes(folder / name, content)

    @property
    def vocab_size(self) -> int:
        return self.codec.vocab_size

    @functools.cached_property
    def eos_id(self) -> int:
        return self.codec.special[self.roles["eos_token"]]

    @functools.cached_property
    def sha256(self) -> str:
        """Of all that decides the ids of a corpus."""
        return hashlib.sha256(b"%d " % self.eos_id + self.codec.content).hexdigest()

    @functools.cached_property
    def adds_space(self) -> bool:
        """Tokenizers from elsewhere may put a space before every text. Those trained here do not."""
        return self.encode("a a") == 2 * self.encode("a")

    def encode(self, text: str, special: bool = False) -> list[int]:
        """Text that looks like a special token stays text, unless `special`."""
        return self.codec.encode([text], special)[0].tolist()

    def decode(self, ids: Iterable[int]) -> str:
        text = "".join(self.stream(ids))
        return text.removeprefix(" ") if self.adds_space else text

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """The text that `ids` add to what came before, in pieces that never split a character."""
        return iter(codecs.iterdecode((self._text[token] for token in ids), "utf-8", errors="replace"))

    @functools.cached_property
    def byte_counts(self) -> np.ndarray:
        """The bytes of text that each id stands for: 0 for special tokens."""
        return np.array([len(token) for token in self._text])

    @functools.cached_property
    def spellings(self) -> Sequence[bytes]:
        """The bytes of each id, and the name of a special one."""
        return self.codec.spellings()

    @functools.cached_property
    def _text(self) -> list[bytes]:
        special = set(self.codec.special.values())
        return [b"" if token in special else text for token, text in enumerate(self.spellings)]

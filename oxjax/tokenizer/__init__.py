"""One interface to every kind of tokenizer, and the sampling of text on which a new one is trained."""

import codecs
import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from oxjax import files
from oxjax.config.schema import TokenizerConfig
from oxjax.errors import UserError
from oxjax.tokenizer.hf import JSON_FILE, JsonModel, Splintr
from oxjax.tokenizer.load import FORMAT_VERSION, SETTINGS_FILE, TEMPLATE_FILE, Codec, read
from oxjax.tokenizer.sentencepiece import MODEL_FILE, SentencePiece

FILE_NAMES = (MODEL_FILE, JSON_FILE, SETTINGS_FILE)
CHUNK = 1 << 14  # Characters that are tokenized at a time. SentencePiece slows down on longer texts.
MAX_CHUNK = 1 << 20
WORD_GAP = re.compile(r" (?<=\S )(?=\S)")  # No token reaches from before such a space to after it.


@dataclass(frozen=True, eq=False)
class Tokenizer:
    codec: Codec
    roles: dict[str, str]  # Special tokens, as transformers names them: "eos_token", and maybe others.
    chat_template: str | None = None

    @classmethod
    def load(cls, name: str | os.PathLike[str]) -> Self:
        """Loads a file, a folder (such as a run or an export), a Hub id or a built-in name."""
        return cls(*read(os.fspath(name)))

    @classmethod
    def train(cls, texts: Iterable[str], cfg: TokenizerConfig) -> Self:
        """Trains a tokenizer, which is lossless without `nfkc`. Little text may yield fewer tokens than asked for."""
        train = SentencePiece.train if cfg.kind == "sentencepiece" else JsonModel.train
        return cls(train(texts, cfg.vocab_size, cfg.special_tokens, cfg.nfkc), {"eos_token": cfg.special_tokens[0]})

    def contents(self) -> dict[str, bytes]:
        """Returns the tokenizer's files, in the layout that `AutoTokenizer` loads."""
        settings = {
            "format_version": FORMAT_VERSION,
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": self.roles["eos_token"],
            **self.roles,
            "clean_up_tokenization_spaces": False,
            "split_special_tokens": self.chat_template is None,  # transformers would split a template's tokens too.
            "chat_template": self.chat_template,
        }
        return self.codec.files() | {SETTINGS_FILE: files.as_json(settings)}

    def save(self, folder: Path) -> None:
        """Writes the settings last, so that a folder that has them has the rest."""
        contents = self.contents()
        folder.mkdir(parents=True, exist_ok=True)
        if MODEL_FILE not in contents:
            (folder / MODEL_FILE).unlink(missing_ok=True)
        if self.chat_template and (folder / TEMPLATE_FILE).exists():
            files.write_bytes(folder / TEMPLATE_FILE, self.chat_template.encode())
        for name, content in contents.items():
            files.write_bytes(folder / name, content)

    def with_template(self, template: str | None) -> Self:
        """Sets the chat template, if one is given as Jinja or as the path of a file."""
        if template and "{" not in template:
            path = Path(template).expanduser()
            if not path.is_file():
                raise UserError(f"tokenizer.chat_template={template!r} is neither Jinja nor a file that exists")
            template = path.read_text("utf-8-sig", "replace")
        return replace(self, chat_template=template) if template else self

    @property
    def vocab_size(self) -> int:
        return self.codec.vocab_size

    @functools.cached_property
    def eos_id(self) -> int:
        return self.codec.special[self.roles["eos_token"]]

    @functools.cached_property
    def sha256(self) -> str:
        """This hash covers all that decides the ids of a corpus."""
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
        """Yields the text that `ids` add to what came before, in pieces that never split a character."""
        return iter(codecs.iterdecode((self._text[token] for token in ids), "utf-8", errors="replace"))

    @functools.cached_property
    def byte_counts(self) -> np.ndarray:
        """Each id stands for this many bytes of text, and a special token for none."""
        return np.array([len(token) for token in self._text])

    @functools.cached_property
    def spellings(self) -> Sequence[bytes]:
        """Each id is spelt by its bytes, and a special token by its name."""
        return self.codec.spellings()

    @functools.cached_property
    def _text(self) -> list[bytes]:
        special = set(self.codec.special.values())
        return [b"" if token in special else text for token, text in enumerate(self.spellings)]


def fitted(tokenizer: Tokenizer, size: int) -> Tokenizer:
    """Fits a tokenizer to an embedding, by dropping special tokens that splintr adds after a vocabulary's own."""
    if tokenizer.vocab_size <= size:
        return tokenizer
    if isinstance(tokenizer.codec, Splintr) and tokenizer.eos_id < size:
        spec = json.loads(tokenizer.codec.content)
        vocab = spec["model"]["vocab"]
        if all(x in tokenizer.codec.special or x.startswith("<|unassigned ") for x in vocab if vocab[x] >= size):
            spec["model"]["vocab"] = {name: token for name, token in vocab.items() if token < size}
            spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] < size]
            return replace(tokenizer, codec=JsonModel(spec))
    raise UserError(f"the tokenizer has {tokenizer.vocab_size} tokens, and the model only {size}")


def chunks(text: str | Iterator[str]) -> Iterator[str]:
    """Cuts a long text between words. The cuts do not depend on the parts in which the text arrives."""
    rest = ""
    for part in itertools.chain([text] if isinstance(text, str) else text, [None]):
        rest += part or ""
        start = 0
        while len(rest) - start > (CHUNK if part is None else MAX_CHUNK):
            gap = WORD_GAP.search(rest, start + CHUNK, start + MAX_CHUNK)
            stop = gap.start() if gap else start + MAX_CHUNK
            if stop >= len(rest):
                break
            yield rest[start:stop]
            start = stop
        rest = rest[start:]
    yield rest


def sample_evenly(texts: Iterable[bytes], budget: float, tail: Callable[[int], int]) -> list[str]:
    """Takes up to `budget` bytes from all over `texts`, in one pass, but nothing of the last `tail(total)` bytes."""
    taken: list[tuple[int, bytes]] = []  # Every `stride`-th text, with its offset.
    stride = 1
    total = held = 0
    for count, text in enumerate(texts):
        if count % stride == 0:
            taken.append((total, text))
            held += len(text)
            if held > 2 * budget and len(taken) > 1:
                taken = taken[::2]
                stride *= 2
                held = sum(len(kept) for _, kept in taken)
        total += len(text)
    stop = total - tail(total)
    usable = [text[: min(stop - offset, int(budget))] for offset, text in taken if offset < stop]
    share = budget / max(1, sum(map(len, usable)))
    sample, room = [], 0.0
    for text in usable:
        room += share * len(text)
        if room >= len(text):
            sample.append(text)
            room -= len(text)
    return [text.decode(errors="ignore") for text in sample or usable[:1]]

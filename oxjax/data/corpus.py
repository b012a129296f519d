"""From `data.paths` to a tokenizer and one stream of tokens, split into training and held-out rows."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oxjax.config.schema import Config
from oxjax.data import cache
from oxjax.data.sources import Source, find_sources
from oxjax.data.text import TextFile
from oxjax.data.tokens import TokenFile, TokenStream
from oxjax.errors import UserError
from oxjax.tokenizer import Tokenizer

RANDOM = "random"  # In place of the data paths: dummy tokens.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rows:
    """Windows of `seq_len` + 1 tokens that overlap by one, so that each token after the first is a target once."""

    stream: TokenStream
    start: int
    stop: int
    seq_len: int

    def __len__(self) -> int:
        """The last row may be short."""
        return max(0, -(-(self.stop - self.start - 1) // self.seq_len))

    def __getitem__(self, row: int) -> np.ndarray:
        if not 0 <= row < len(self):
            raise IndexError(row)
        first = self.start + row * self.seq_len
        return self.stream.read(first, min(first + self.seq_len + 1, self.stop))

    @property
    def tokens(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer | None  # Token files may come without one.
    vocab_size: int
    train: Rows
    held_out: Rows


def vocab_size_of(config: Config, tokenizer: Tokenizer | None) -> int:
    size = config.model.vocab_size or (tokenizer.vocab_size if tokenizer else config.tokenizer.vocab_size)
    if tokenizer and size < tokenizer.vocab_size:
        raise UserError(
            f"model.vocab_size={size} is less than the tokenizer's {tokenizer.vocab_size}: raise or unset it"
        )
    return size


def open_stream(sources: Sequence[Source], tokenizer: Tokenizer | None, vocab_size: int) -> TokenStream:
    token_files: list[TokenFile] = []
    for _, group in itertools.groupby(sources, type):
        alike = list(group)
        token_files += [source for source in alike if isinstance(source, TokenFile)]
        if texts := [source for source in alike if isinstance(source, TextFile)]:
            if tokenizer is None:
                raise UserError(
                    f"{texts[0].path} is text, beside token ids from an unknown tokenizer: give --tokenizer"
                )
            token_files += cache.tokenized(texts, tokenizer)
    return TokenStream(token_files, tokenizer.vocab_size if tokenizer else vocab_size)


def prepare_corpus(config: Config, tokenizer: Tokenizer | None = None) -> Corpus:
    """`tokenizer` is that of the run to be resumed or started from, if any."""
    if config.tokenizer.path:
        tokenizer = Tokenizer.load(config.tokenizer.path)
    sources: list[Source]
    if config.data.paths == (RANDOM,):
        sources = [cache.random_tokens(tokenizer.vocab_size if tokenizer else vocab_size_of(config, None))]
    else:
        sources = find_sources(config.data.paths)
    train = config.train
    texts = [source for source in sources if isinstance(source, TextFile)]
    needed = train.batch_size * train.grad_accum * train.seq_len + 1
    advice = f"a step takes {needed:,} tokens: give more data, or lower --batch-size or --seq-len"
    if len(texts) == len(sources) and (size := sum(text.size for text in texts)) < needed:
        raise UserError(f"too little text: {size:,} bytes, and {advice}")

    if tokenizer is None and len(texts) == len(sources):
        wanted = config.tokenizer.vocab_size
        tokenizer = cache.trained_tokenizer(texts, wanted)
        if tokenizer.vocab_size < wanted:
            log.info("The text yields a vocabulary of only %s tokens", f"{tokenizer.vocab_size:,}")
    vocab_size = vocab_size_of(config, tokenizer)
    stream = open_stream(sources, tokenizer, vocab_size)

    held_out = config.data.val_tokens
    held_out = (
        max(2 * bool(config.data.val_fraction), min(round(len(stream) * config.data.val_fraction), 10_000_000))
        if held_out is None
        else held_out
    )
    split = len(stream) - held_out
    if split < needed:
        raise UserError(f"too little text: {len(stream):,} tokens, less {held_out:,} held out, and {advice}")
    whole_rows = (split - 1) // train.seq_len * train.seq_len + 1
    rows = Rows(stream, 0, whole_rows, train.seq_len), Rows(stream, split, len(stream), train.seq_len)
    return Corpus(tokenizer, vocab_size, *rows)

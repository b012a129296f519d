"""From a config to a tokenizer and rows of tokens, for training and for validation."""

import hashlib
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

from oxjax.config.schema import Config, DataConfig
from oxjax.data.dataset import ConcatDataset, TokenDataset
from oxjax.data.preprocess import SETTINGS, Job, Preprocessor
from oxjax.data.shards import VALIDATION, Shards, TokenFile, TokenStream, is_prepared
from oxjax.data.sources import Input, Source, training_sources, validation_source
from oxjax.data.vocabulary import choose_tokenizer
from oxjax.errors import UserError
from oxjax.tokenizer import Tokenizer

MOST_HELD_OUT = 10_000_000  # Tokens, by `val_fraction`.
Stored = TokenFile | Shards
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenizedSource:
    """A source as one stream."""

    name: str
    parts: Sequence[Stored]
    stream: TokenStream
    delimiter: int | None

    @classmethod
    def of(cls, name: str, parts: Sequence[Stored], vocab_size: int, delimiter: int | None = None) -> Self:
        files = [file for part in parts for file in (part.token_files() if isinstance(part, Shards) else [part])]
        return cls(name, parts, TokenStream(files, vocab_size), delimiter)

    def dataset(self, seq_len: int) -> TokenDataset:
        lengths = {part.manifest["row_length"] if isinstance(part, Shards) else None for part in self.parts}
        packed_length = lengths.pop() if lengths in ({seq_len}, {seq_len + 1}) else None
        return TokenDataset(self.stream, 0, len(self.stream), seq_len, self.delimiter, packed_length)


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer | None  # Token ids may come without one.
    vocab_size: int
    sources: Sequence[TokenizedSource]  # One for each part of `train`.
    validation: TokenizedSource | None  # None if `held_out` is the end of the sources.
    train: ConcatDataset
    held_out: ConcatDataset

    @property
    def fingerprint(self) -> str:
        """Of the tokens, by which a position in them and a validation loss are known to mean the same."""
        streams = [source.stream.fingerprint for source in filter(None, [*self.sources, self.validation])]
        return hashlib.sha256("".join(streams).encode()).hexdigest()

    def require_step(self, rows: int) -> None:
        for source, part in zip(self.sources, self.train.parts, strict=True):
            if not len(part) or len(self.train) < rows:
                held_out = f", less {self.held_out.num_tokens:,} held out" if not self.validation else ""
                raise UserError(
                    f"too little text: {len(source.stream):,} tokens in {source.name}{held_out}, and a step takes "
                    f"{rows:,} rows of {part.seq_len:,}: give more data, or lower --batch-size or --seq-len"
                )


def vocab_size_of(config: Config, tokenizer: Tokenizer | None) -> int:
    size = config.model.vocab_size or (tokenizer.vocab_size if tokenizer else config.tokenizer.vocab_size)
    if tokenizer and size < tokenizer.vocab_size:
        raise UserError(
            f"model.vocab_size={size} is less than the tokenizer's {tokenizer.vocab_size}: raise or unset it"
        )
    return size


def prepare_corpus(config: Config, tokenizer: Tokenizer | None = None) -> Corpus:
    """`tokenizer` is that of the run to be resumed or started from, if any."""
    corpus = prepare_share(config, tokenizer, Job())
    assert corpus, "a machine on its own makes every shard"
    return corpus


def prepare_share(config: Config, tokenizer: Tokenizer | None, job: Job) -> Corpus | None:
    """None while other machines have shards left to make."""
    cfg, sources = config.data, training_sources(config.data)
    validation = validation_source(cfg, sources)
    apart = validation.inputs if validation else []
    _name_idle_settings(cfg, [*apart, *(one for source in sources for one in source.inputs)])
    tokenizer = choose_tokenizer(config, sources, validation, tokenizer)
    vocab_size, root = vocab_size_of(config, tokenizer), _prepared_folder(cfg, [*sources, *filter(None, [validation])])
    work = Preprocessor(cfg, tokenizer, tokenizer.vocab_size if tokenizer else vocab_size, job)
    found = _tokenize(sources, apart, root, work)
    own = _tokenize([validation] if validation else [], [], root and root / VALIDATION, work)
    if found is None or own is None:
        return None

    train, held_out = ([source.dataset(config.train.seq_len) for source in some] for some in (found, own))
    if not own:
        total = sum(part.num_tokens for part in train)
        by_fraction = max(2 * bool(cfg.val_fraction), min(round(total * cfg.val_fraction), MOST_HELD_OUT))
        wanted = by_fraction if cfg.val_tokens is None else cfg.val_tokens
        splits = [part.split(round(wanted * part.num_tokens / max(1, total))) for part in train]
        train, held_out = [split[0] for split in splits], [split[1] for split in splits]
    rows = ConcatDataset([part.full_sequences(cfg.max_train_rows) for part in train]), ConcatDataset(held_out)
    return Corpus(tokenizer, vocab_size, found, own[0] if own else None, *rows)


def read_whole(source: Source, cfg: DataConfig, tokenizer: Tokenizer | None, vocab_size: int) -> TokenizedSource:
    """With nothing held out."""
    _name_idle_settings(cfg, source.inputs)
    work = Preprocessor(cfg, tokenizer, tokenizer.vocab_size if tokenizer else vocab_size, Job())
    found = _tokenize([source], [], None, work)
    assert found, "a machine on its own makes every shard"
    return found[0]


def _tokenize(
    sources: Sequence[Source], held_out: Sequence[Input], root: Path | None, work: Preprocessor
) -> list[TokenizedSource] | None:
    """Neighbouring inputs of a source are preprocessed together: into `root`, or if there are more, below it."""
    groups = [
        (i, raw, list(items))
        for i, source in enumerate(sources)
        for raw, items in itertools.groupby(source.items, lambda item: isinstance(item, Input))
    ]
    count = sum(raw for _, raw, _ in groups)
    below = [root / f"source-{n + 1:0{len(str(count))}}" for n in range(count)] if root and count > 1 else []
    if root and below and any(is_prepared(path) for path in {root, *root.glob("source-*")} - set(below)):
        raise UserError(f"{root} holds shards of another number of sources: delete it, or name another folder")
    folders = itertools.chain(below, itertools.repeat(root))
    stored: list[list[Any]] = [[] if source.items else [TokenFile.random(work.vocab_size)] for source in sources]
    for i, raw, items in groups:
        stored[i] += [work.run(cast(list[Input], items), held_out, next(folders))] if raw else items
        for item in items:
            if isinstance(item, Shards):
                item.require_fit(work.tokenizer, work.job.verify)
    if any(part is None for parts in stored for part in parts):
        return None
    delimiter = work.eos_id if work.cfg.doc_masking else None
    return [
        TokenizedSource.of(source.name, parts, work.vocab_size, delimiter)
        for source, parts in zip(sources, stored, strict=True)
    ]


def _prepared_folder(cfg: DataConfig, sources: Sequence[Source]) -> Path | None:
    """Not if it is the data itself, as when krill has prepared it."""
    if not cfg.prepared or not any(source.inputs for source in sources):
        return None
    folder = Path(cfg.prepared).expanduser()
    read = {Path(path).expanduser() for path in cfg.paths}
    stored = (item for source in sources for item in source.items if not isinstance(item, Input))
    read |= {item.path if isinstance(item, Shards) else item.path.parent for item in stored}
    if folder.resolve() in {path.resolve() for path in read}:
        log.warning("%s holds the data itself, so the shards go to the cache", folder)
        return None
    return folder


def _name_idle_settings(cfg: DataConfig, inputs: Sequence[Input]) -> None:
    kinds, default = {one.kind for one in inputs}, DataConfig()
    needs: dict[str, object] = dict.fromkeys((*SETTINGS, "min_tokens", "prepared"), kinds)
    needs |= {"separator": "text" in kinds, "column": kinds - {"text"}, "streaming": "dataset" in kinds}
    if idle := [name for name, met in needs.items() if not met and getattr(cfg, name) != getattr(default, name)]:
        log.warning("No effect on this kind of data: %s", ", ".join(f"data.{name}" for name in idle))

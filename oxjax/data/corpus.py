"""Prepares what a config trains on: it chooses or trains the tokenizer, preprocesses, and splits off validation."""

import functools
import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from oxjax import console, files
from oxjax.config.schema import Config, DataConfig
from oxjax.data.dataset import ConcatDataset, TokenDataset
from oxjax.data.preprocess import RECIPE_FIELDS, Job, Preprocessor, documents
from oxjax.data.shards import VALIDATION, Shards, TokenFile, TokenStream, is_prepared
from oxjax.data.sources import Input, Source, cache_key, content_hash, training_sources, validation_source
from oxjax.errors import UserError
from oxjax.tokenizer import Tokenizer, chunks, fitted, sample_evenly
from oxjax.tokenizer.hf import Splintr
from oxjax.tokenizer.load import SETTINGS_FILE

MAX_HELD_OUT = 10_000_000  # The most tokens that `val_fraction` takes.
TOKENIZER_CACHE_VERSION = 1
BYTES_PER_TOKEN = 8  # About twice the usual figure.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenizedSource:
    name: str
    parts: Sequence[TokenFile | Shards]
    stream: TokenStream
    delimiter: int | None

    @classmethod
    def of(cls, name: str, parts: Sequence[TokenFile | Shards], vocab_size: int, delimiter: int | None = None) -> Self:
        stream = TokenStream([file for part in parts for file in part.token_files()], vocab_size)
        return cls(name, parts, stream, delimiter)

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
        """A resumed run checks this hash of the tokens, so that its position and its losses keep their meaning."""
        streams = [source.stream.fingerprint for source in filter(None, [*self.sources, self.validation])]
        return hashlib.sha256("".join(streams).encode()).hexdigest()

    def require_step(self, sequences: int) -> None:
        for source, part in zip(self.sources, self.train.parts, strict=True):
            if not len(part) or len(self.train) < sequences:
                held_out = "" if self.validation else f", less {self.held_out.num_tokens:,} held out"
                raise UserError(
                    f"too little text: {len(source.stream):,} tokens in {source.name}{held_out}, and a step takes "
                    f"{sequences:,} sequences of {part.seq_len:,}: give more data, or lower --batch-size or --seq-len"
                )


def named_tokenizer(config: Config) -> Tokenizer:
    """Loads `tokenizer.path`. splintr has added special tokens over time, for which an embedding may have no rows."""
    tokenizer, size = Tokenizer.load(config.tokenizer.path or ""), config.model.vocab_size
    return fitted(tokenizer, size) if size and isinstance(tokenizer.codec, Splintr) else tokenizer


def vocab_size_of(config: Config, tokenizer: Tokenizer | None) -> int:
    size = config.model.vocab_size or (tokenizer or config.tokenizer).vocab_size
    if tokenizer and size < tokenizer.vocab_size:
        raise UserError(
            f"model.vocab_size={size} is less than the tokenizer's {tokenizer.vocab_size}: raise or unset it"
        )
    return size


def prepare_corpus(config: Config, tokenizer: Tokenizer | None = None) -> Corpus:
    """Prepares all the data. `tokenizer` is that of the run to be resumed or started from, if any."""
    return cast(Corpus, prepare_share(config, tokenizer, Job()))


def prepare_share(config: Config, tokenizer: Tokenizer | None, job: Job) -> Corpus | None:
    """Does one machine's share of the preprocessing, and returns None while others have shards left to make."""
    cfg = config.data
    sources = training_sources(cfg)
    validation = validation_source(cfg, sources)
    val_sources = [validation] if validation else []
    _warn_of_unused_settings(cfg, sources + val_sources)
    tokenizer = _choose_tokenizer(config, sources, validation, tokenizer)
    vocab_size = vocab_size_of(config, tokenizer)
    root = _prepared_folder(cfg, sources + val_sources)
    preprocessor = Preprocessor(cfg, tokenizer, tokenizer.vocab_size if tokenizer else vocab_size, job)
    tokenized = _tokenize(sources, validation.inputs if validation else [], root, preprocessor)
    val_tokenized = _tokenize(val_sources, [], root / VALIDATION if root else None, preprocessor)
    if tokenized is None or val_tokenized is None:
        return None

    train = [source.dataset(config.train.seq_len) for source in tokenized]
    held_out = [source.dataset(config.train.seq_len) for source in val_tokenized]
    if not validation:
        total = sum(part.num_tokens for part in train)
        by_fraction = max(2, min(round(total * cfg.val_fraction), MAX_HELD_OUT)) if cfg.val_fraction else 0
        wanted = by_fraction if cfg.val_tokens is None else cfg.val_tokens
        splits = [part.split(round(wanted * part.num_tokens / max(1, total))) for part in train]
        train, held_out = [split[0] for split in splits], [split[1] for split in splits]
    datasets = ConcatDataset([part.full_sequences(cfg.max_train_rows) for part in train]), ConcatDataset(held_out)
    return Corpus(tokenizer, vocab_size, tokenized, val_tokenized[0] if validation else None, *datasets)


def read_whole(source: Source, cfg: DataConfig, tokenizer: Tokenizer | None, vocab_size: int) -> TokenizedSource:
    """Tokenizes one source, with nothing held out."""
    _warn_of_unused_settings(cfg, [source])
    preprocessor = Preprocessor(cfg, tokenizer, tokenizer.vocab_size if tokenizer else vocab_size, Job())
    return cast(list[TokenizedSource], _tokenize([source], [], None, preprocessor))[0]


def _tokenize(
    sources: Sequence[Source], validation: Sequence[Input], root: Path | None, preprocessor: Preprocessor
) -> list[TokenizedSource] | None:
    """Preprocesses each run of neighbouring inputs together: into `root`, or if there are several runs, below it."""
    groups = [
        (i, is_input, list(items))
        for i, source in enumerate(sources)
        for is_input, items in itertools.groupby(source.items, lambda item: isinstance(item, Input))
    ]
    count = sum(is_input for _, is_input, _ in groups)
    below = [root / f"source-{n + 1:0{len(str(count))}}" for n in range(count)] if root and count > 1 else []
    if root and below and any(is_prepared(path) for path in {root, *root.glob("source-*")} - set(below)):
        raise UserError(f"{root} holds shards of another number of sources: delete it, or name another folder")
    folders = itertools.chain(below, itertools.repeat(root))
    vocab_size = preprocessor.vocab_size
    parts: list[list[Any]] = [[] if source.items else [TokenFile.random(vocab_size)] for source in sources]
    for i, is_input, items in groups:
        parts[i] += [preprocessor.run(cast(list[Input], items), validation, next(folders))] if is_input else items
        for item in items:
            if isinstance(item, Shards):
                item.check(preprocessor.tokenizer, preprocessor.job.verify)
    if any(None in some for some in parts):
        return None
    delimiter = preprocessor.eos_id if preprocessor.cfg.doc_masking else None
    return [TokenizedSource.of(source.name, parts[i], vocab_size, delimiter) for i, source in enumerate(sources)]


def _prepared_folder(cfg: DataConfig, sources: Sequence[Source]) -> Path | None:
    """Returns the folder for new shards, unless it is the data itself, as when krill has prepared it."""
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


def _warn_of_unused_settings(cfg: DataConfig, sources: Sequence[Source]) -> None:
    kinds = {one.kind for source in sources for one in source.inputs}
    used = dict.fromkeys((*RECIPE_FIELDS, "prepared"), bool(kinds))
    used |= {"separator": "text" in kinds, "column": bool(kinds - {"text"}), "streaming": "dataset" in kinds}
    if unused := [name for name in used if not used[name] and getattr(cfg, name) != getattr(DataConfig(), name)]:
        log.warning("No effect on this kind of data: %s", ", ".join(f"data.{name}" for name in unused))


def _choose_tokenizer(
    config: Config, sources: Sequence[Source], validation: Source | None, inherited: Tokenizer | None
) -> Tokenizer | None:
    """Takes the config's tokenizer, else an earlier run's or the shards', else trains one if all the data is text."""
    cfg = config.tokenizer
    name = cfg.path or ""
    path = Path(name).expanduser()
    create = cfg.create and not (path.exists() or files.is_hub_id(name) or files.is_tokenizer_name(name))
    if name and not create:
        return named_tokenizer(config).with_template(cfg.chat_template)
    of_shards = (item.tokenizer() for source in sources for item in source.items if isinstance(item, Shards))
    if not inherited and (inherited := next(filter(None, of_shards), None)):
        log.info("The shards' tokenizer of %s tokens is used, and no new one is trained", f"{inherited.vocab_size:,}")
    tokenizer = inherited or trained_tokenizer(config, sources, validation)
    if tokenizer is None:
        if create:
            raise UserError(f"the tokenizer {path} is missing, and token ids cannot train one: give --tokenizer none")
        return None
    tokenizer = tokenizer.with_template(cfg.chat_template)
    if create:
        tokenizer.save(path)
        log.info("Saved the tokenizer in %s", path)
    return tokenizer


class _NotTextError(Exception):
    """A source turned out to hold token ids."""


def trained_tokenizer(config: Config, sources: Sequence[Source], validation: Source | None) -> Tokenizer | None:
    """Trains a tokenizer on a sample of the sources, or loads it from the cache. Returns None unless all is text."""
    if not all(source.items and len(source.inputs) == len(source.items) for source in sources):
        return None
    cfg, data = replace(config.tokenizer, path=None, create=False, chat_template=None), config.data
    val_inputs = validation.inputs if validation else []
    names = (*RECIPE_FIELDS, "holds_out", "val_tokens", "val_fraction")
    settings = {name: getattr(data, name) for name in names if name != "min_tokens"}  # That filter needs a tokenizer.
    hashes = [(content_hash(source.inputs), source.weight) for source in sources]
    key = cache_key(TOKENIZER_CACHE_VERSION, asdict(cfg), settings, content_hash(val_inputs), hashes)
    folder = files.cache_dir("tokenizers") / key[:32]
    if not (folder / SETTINGS_FILE).exists():
        texts: list[str] = []
        for source in sources:
            budget = cfg.sample_bytes * source.weight / sum(other.weight for other in sources)
            try:
                texts += sample_evenly(_texts(source, data, val_inputs), budget, functools.partial(_tail_bytes, data))
            except _NotTextError:
                return None
        if not texts:
            raise UserError(f"no document is left of {sources[0].name}: all are empty, broken or filtered out")
        size = sum(len(text.encode()) for text in texts)
        log.info("Training a tokenizer of %s tokens on %s bytes of text", f"{cfg.vocab_size:,}", f"{size:,}")
        tokenizer = Tokenizer.train(texts, cfg)
        if tokenizer.vocab_size < cfg.vocab_size:
            log.info("The text yields a vocabulary of only %s tokens", f"{tokenizer.vocab_size:,}")
        tokenizer.save(folder)
    return Tokenizer.load(folder)


def _texts(source: Source, cfg: DataConfig, validation: Sequence[Input]) -> Iterator[bytes]:
    with console.Meter("Sampled") as meter:
        for text, drop_reason, _ in documents(source.inputs, cfg, None, validation):
            if isinstance(text, np.ndarray):
                raise _NotTextError
            for chunk in () if drop_reason else map(str.encode, chunks(text)):
                meter.add(len(chunk))
                yield chunk


def _tail_bytes(cfg: DataConfig, total: int) -> int:
    """Estimates the held-out end with a margin of two, as it is measured in tokens, which do not exist yet."""
    tail = 2 * cfg.val_fraction * total if cfg.val_tokens is None else BYTES_PER_TOKEN * cfg.val_tokens
    return int(min(tail, 0.9 * total)) if cfg.holds_out else 0

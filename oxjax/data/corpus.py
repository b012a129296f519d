"""Prepares what a config trains on: it chooses or trains the tokenizer, preprocesses, and splits off validation."""

import bisect
import functools
import hashlib
import itertools
import logging
import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from oxjax import console, files
from oxjax.config.schema import Config, DataConfig
from oxjax.data.dataset import ConcatDataset, TokenDataset
from oxjax.data.documents import DocumentReader
from oxjax.data.preprocess import RECIPE_FIELDS, Job, Preprocessor
from oxjax.data.shards import VALIDATION, Shards, cache_key, checksum, is_prepared
from oxjax.data.sources import Input, Snapshot, Source, training_sources, validation_source
from oxjax.data.tokens import ENDS, Delimiter, Piece, TokenFile, TokenStream
from oxjax.data.validation import complement, evenly_spread, held_out_spans, tail_span, without_training_text
from oxjax.errors import UserError
from oxjax.tokenizer import Tokenizer, chunks, fitted, sample_evenly
from oxjax.tokenizer.hf import Splintr
from oxjax.tokenizer.load import SETTINGS_FILE

MAX_HELD_OUT = 10_000_000  # The most tokens that `val_fraction` takes.
SMALL = 1 << 25  # Up to so many tokens, the data is hashed and searched before the run starts, in a second or so.
SMALL_INPUT = 20  # In sequences. It decides what an epoch holds, so a change would alter resumed runs.
TOKENIZER_CACHE_VERSION = 2
BYTES_PER_TOKEN = 8  # About twice the usual figure.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenizedSource:
    name: str
    parts: Sequence[TokenFile | Shards]
    stream: TokenStream
    inputs: Sequence[tuple[int, str]]  # Where each file's tokens begin in the stream, and its name.
    has_boundaries: bool  # Whether its documents' ends are stored, or a delimiter was seen.

    @classmethod
    def of(
        cls,
        name: str,
        parts: Sequence[TokenFile | Shards],
        vocab_size: int,
        tokenizer: Tokenizer | None = None,
        version: int = 2,
        origins: Sequence[Sequence[Input]] = (),
    ) -> Self:
        """`origins` has the inputs that each part was made from, where they are known."""
        eos = Delimiter(tokenizer.eos_id) if tokenizer else None
        candidates = [eos, *(Delimiter(token, True) for token in tokenizer.start_ids[:1])] if tokenizer and eos else []
        found: dict[Delimiter | None, Delimiter | None] = {}  # The first file of each format settles the others.
        token_files, inputs, length = [], [], 0
        for part, origin in itertools.zip_longest(parts, origins):
            starts: dict[int, int] = {}
            for file in part.token_files():
                for index, offset in file.entry.get("inputs", {0: 0}).items():
                    starts.setdefault(int(index), length + offset)
                length += file.length
                if file.length and ENDS not in file.beside:
                    if version > 1 or file.dtype.itemsize == 2:
                        file.require_width(vocab_size)
                    if file.delimiter not in found:
                        found[file.delimiter] = file.find_delimiter(candidates, vocab_size)
                    file = replace(file, delimiter=eos if version == 1 else found[file.delimiter] or eos)
                token_files.append(file)
            for index, start in starts.items():
                unnamed = f"input {index + 1} of {part.path}" if len(starts) > 1 else str(part.path)
                inputs.append((start, str(origin[index].location) if origin else unnamed))
        has_boundaries = all(x and (version > 1 or x == eos) for x in found.values())
        return cls(name, parts, TokenStream.of(token_files, vocab_size), inputs, has_boundaries)

    @property
    def row_length(self) -> int | None:
        """The length of its sequences, if all were stored already packed."""
        lengths = {piece.file.row_length for piece in self.stream.pieces}
        return lengths.pop() if len(lengths) == 1 else None

    def dataset(self, seq_len: int, doc_masking: bool = True) -> TokenDataset:
        packed_length = self.row_length if self.row_length in (seq_len, seq_len + 1) else None
        return TokenDataset(self.stream, seq_len, doc_masking, packed_length)

    def spans(self, wanted: int) -> list[tuple[int, int]]:
        return held_out_spans(self.stream, [start for start, _ in self.inputs], wanted, self.row_length)

    def ends_with_small_input(self, seq_len: int) -> bool:
        """Tells whether dropping a short last sequence could take much or all of the last of several inputs."""
        return len(self.inputs) > 1 and len(self.stream) - self.inputs[-1][0] < SMALL_INPUT * seq_len

    def warn_of_long_records(self, seq_len: int) -> None:
        lengths = np.diff(self.stream.whole_records)
        if count := int((lengths > seq_len + 1).sum()):
            log.warning(
                "%s of the %s conversations and masked records in %s do not fit in a sequence, and go on in the next "
                "without their start: --seq-len %d would hold all",
                *(f"{count:,}", f"{len(lengths):,}", self.name, lengths.max() - 1),
            )


@dataclass(frozen=True)
class Corpus:
    cfg: DataConfig
    tokenizer: Tokenizer | None  # Token ids may come without one.
    vocab_size: int
    sources: Sequence[TokenizedSource]  # One for each part of `train`.
    validation: TokenizedSource | None  # Validation data of its own.
    train: ConcatDataset[TokenDataset]
    held_out: ConcatDataset[TokenDataset]  # What each source holds out, which may be nothing, and then `validation`.
    chosen: Sequence[int]  # The sequences of `held_out` that each validation scores.

    @property
    def all_sources(self) -> list[TokenizedSource]:
        return [*self.sources, *filter(None, [self.validation])]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A resumed run checks this hash of the tokens, so that its position and its losses keep their meaning."""
        streams = [source.stream.fingerprint() for source in self.all_sources]
        if self.cfg.version > 1:  # The held-out spans depend on where the inputs begin.
            streams += [cache_key([start for start, _ in source.inputs]) for source in self.sources]
        return hashlib.sha256("".join(streams).encode()).hexdigest()

    @property
    def is_small(self) -> bool:
        return sum(len(source.stream) for source in self.all_sources) <= SMALL

    @functools.cached_property
    def checksum(self) -> Future[str]:
        """A hash of every stored byte, which the fingerprint only samples. It is computed in the background."""
        future: Future[str] = Future()

        def compute() -> None:
            try:
                parts = [part for source in self.all_sources for part in source.parts]
                bare = [part for part in parts if isinstance(part, TokenFile)]
                found = [part.checksum() for part in parts if isinstance(part, Shards)]
                found += [checksum([file.path for file in bare])] if bare else []
                for file in bare:  # This fails if the file has changed since the run began to read it.
                    file.read(0, 1, self.vocab_size)
                future.set_result(cache_key(found))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=compute, daemon=True).start()  # A short run does not wait for a huge corpus.
        return future

    @functools.cached_property
    def scored(self) -> ConcatDataset[TokenDataset]:
        """The validation data, with a loss mask over what the `chosen` sequences share with the training data."""
        if self.cfg.version == 1 or not self.chosen or not self.train.num_tokens:
            return self.held_out
        if not self.is_small:
            log.info("Searching the training data for the validation text")
        # A large corpus is searched in mid-run, when a refusal would cost more than it saves.
        return without_training_text(self.held_out, self.chosen, self.train, self.tokenizer, self._name, self.is_small)

    def _name(self, piece: Piece) -> str:
        """Returns the name of the input in which a piece of one of the sources begins."""
        source, start = next(
            (source, start)
            for source in self.all_sources
            for whole, start in zip(source.stream.pieces, source.stream.starts, strict=False)
            if whole.file is piece.file
        )
        return source.inputs[bisect.bisect_right(source.inputs, start + piece.start, key=lambda x: x[0]) - 1][1]

    def require_step(self, sequences: int) -> None:
        for source, part in zip(self.sources, self.train.parts, strict=True):
            if not len(part) or len(self.train) < sequences:
                held = sum(one.num_tokens for one in self.held_out.parts[: len(self.sources)])
                raise UserError(
                    f"too little text: {len(source.stream):,} tokens in {source.name}, less {held:,} held out, and a "
                    f"step takes {sequences:,} sequences of {part.seq_len:,}: give more data, or lower --batch-size "
                    "or --seq-len"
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

    seq_len = config.train.seq_len
    whole = [source.dataset(seq_len, cfg.doc_masking) for source in tokenized]
    spans = _held_out(cfg, sources, tokenized, whole)
    train = [x.select(complement(some, x.num_tokens)) for x, some in zip(whole, spans, strict=True)]
    held_out = [x.select(some) for x, some in zip(whole, spans, strict=True)]
    for source in val_tokenized:
        held_out.append(source.dataset(seq_len, cfg.doc_masking))
        if cfg.version > 1 and (config.eval.max_tokens or math.inf) <= MAX_HELD_OUT < len(source.stream):
            held_out[-1] = held_out[-1].select(source.spans(MAX_HELD_OUT))  # This bounds the masks of `scored`.
    for i, source in enumerate(tokenized):
        if cfg.version == 1 or cfg.max_train_rows or not source.ends_with_small_input(seq_len):
            train[i] = train[i].full_sequences(cfg.max_train_rows)
    datasets = ConcatDataset(train), ConcatDataset(held_out)
    chosen = evenly_spread(datasets[1], config.eval.max_tokens)
    corpus = Corpus(cfg, tokenizer, vocab_size, tokenized, val_tokenized[0] if validation else None, *datasets, chosen)
    for source in corpus.all_sources:
        source.warn_of_long_records(seq_len)
    corpus.fingerprint  # noqa: B018 (It checks samples of the token files.)
    if corpus.is_small:
        corpus.checksum.result()
        corpus.scored  # noqa: B018 (It refuses copies.)
    return corpus


def _holds_out_tail(cfg: DataConfig, inputs: int) -> bool:
    """`--val-tokens` on one file takes its end, as xtrain does."""
    return cfg.version == 1 or (cfg.val_tokens is not None and inputs == 1)


def _held_out(
    cfg: DataConfig, sources: Sequence[Source], tokenized: Sequence[TokenizedSource], whole: Sequence[TokenDataset]
) -> list[list[tuple[int, int]]]:
    """Returns the spans that each source holds out for validation."""
    total = sum(part.num_tokens for part in whole)
    by_fraction = max(2, min(round(total * cfg.val_fraction), MAX_HELD_OUT)) if cfg.val_fraction else 0
    wanted = by_fraction if cfg.val_tokens is None else cfg.val_tokens
    spans = []
    for source, tokens, part in zip(sources, tokenized, whole, strict=True):
        share = round(wanted * part.num_tokens / max(1, total)) if cfg.holds_out and source.holds_out else 0
        if not _holds_out_tail(cfg, sum(len(one.inputs) for one in tokenized)):
            spans.append(tokens.spans(share))
            continue
        if part.packed_length:
            share = math.ceil(share / part.seq_len) * part.packed_length
        spans.append([tail_span(part.stream, share)])
    return spans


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
    origins: list[list[Any]] = [[] for _ in sources]
    for i, is_input, items in groups:
        parts[i] += [preprocessor.run(cast(list[Input], items), validation, next(folders))] if is_input else items
        origins[i] += [items] if is_input else [()] * len(items)
        for item in items:
            if isinstance(item, Shards):
                item.check(preprocessor.tokenizer, preprocessor.job.verify)
    if any(None in some for some in parts):
        return None
    settings = vocab_size, preprocessor.tokenizer, preprocessor.cfg.version
    return [TokenizedSource.of(source.name, parts[i], *settings, origins[i]) for i, source in enumerate(sources)]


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
    used["encoding"] = bool(kinds - {"table", "dataset"})
    used["token_dtype"] = any(isinstance(x, TokenFile) and not x.offset for source in sources for x in source.items)
    used["parse_special"] |= cfg.version == 1  # That version has another default.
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
    names = (*RECIPE_FIELDS, "encoding", "version", "holds_out", "val_tokens", "val_fraction")
    settings = {name: getattr(data, name) for name in names if name != "min_tokens"}  # That filter needs a tokenizer.
    snapshots = [Snapshot(inputs) for inputs in (val_inputs, *(source.inputs for source in sources))]
    contents = [snapshot.sha256 for snapshot in snapshots], [source.weight for source in sources]
    folder = files.cache_dir("tokenizers") / cache_key(TOKENIZER_CACHE_VERSION, asdict(cfg), settings, contents)[:32]
    if not (folder / SETTINGS_FILE).exists():
        reader = DocumentReader(data, cfg.special_tokens[0] if data.version > 1 and data.parse_special else None)
        tail = functools.partial(_tail_bytes, data, sum(len(source.inputs) for source in sources))
        texts: list[str] = []
        for source in sources:
            budget = cfg.sample_bytes * source.weight / sum(other.weight for other in sources)
            try:
                texts += sample_evenly(_texts(reader, source, val_inputs), budget, tail)
            except _NotTextError:
                return None
        for snapshot in snapshots:
            snapshot.require_unchanged()
        if not texts:
            raise UserError(f"no document is left of {sources[0].name}: all are empty, broken or filtered out")
        size = sum(len(text.encode()) for text in texts)
        log.info("Training a tokenizer of %s tokens on %s bytes of text", f"{cfg.vocab_size:,}", f"{size:,}")
        tokenizer = Tokenizer.train(texts, cfg)
        if tokenizer.vocab_size < cfg.vocab_size:
            log.info("The text yields a vocabulary of only %s tokens", f"{tokenizer.vocab_size:,}")
        tokenizer.save(folder)
    return Tokenizer.load(folder)


def _texts(reader: DocumentReader, source: Source, validation: Sequence[Input]) -> Iterator[bytes]:
    with console.Meter("Sampled") as meter:
        for document in reader.documents(source.inputs, validation):
            if isinstance(document.data, np.ndarray):
                raise _NotTextError
            for chunk in () if document.drop_reason else map(str.encode, chunks(document.data)):
                meter.add(len(chunk))
                yield chunk


def _tail_bytes(cfg: DataConfig, inputs: int, total: int) -> int:
    """Estimates a held-out end with a margin of two, as it is measured in tokens, which do not exist yet."""
    tail = 2 * cfg.val_fraction * total if cfg.val_tokens is None else BYTES_PER_TOKEN * cfg.val_tokens
    return int(min(tail, 0.9 * total)) if cfg.holds_out and _holds_out_tail(cfg, inputs) else 0

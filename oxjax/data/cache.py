"""Work on text that is done once: training a tokenizer, and tokenizing into shards. Both are keyed by content."""

import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from oxjax import files
from oxjax.data.text import TextFile
from oxjax.data.tokens import TokenFile
from oxjax.errors import UserError
from oxjax.tokenizer import FILE_NAME, Tokenizer

FORMAT_VERSION = 1
SHARD_TOKENS = 1 << 28
SAMPLE_BYTES = 20_000_000  # A tokenizer learns little from more, and its trainer holds the sample in memory.
log = logging.getLogger(__name__)


def _folder(kind: str, texts: Sequence[TextFile], *settings: object) -> Path:
    key = repr((FORMAT_VERSION, settings, [text.sha256 for text in texts]))
    return files.cache_dir(kind) / hashlib.sha256(key.encode()).hexdigest()[:32]


def trained_tokenizer(texts: Sequence[TextFile], vocab_size: int) -> Tokenizer:
    folder, size = _folder("tokenizers", texts, vocab_size), sum(text.size for text in texts)
    if not (folder / FILE_NAME).exists():
        log.info("Training a tokenizer of %s tokens on %s bytes of text", f"{vocab_size:,}", f"{size:,}")
        pieces = (piece for text in texts for piece in text.pieces())
        try:
            tokenizer = Tokenizer.train(itertools.islice(pieces, 0, None, -(-size // SAMPLE_BYTES)), vocab_size)
        except RuntimeError as error:
            cause = str(error).rpartition("] ")[2].split(". ")[0]
            raise UserError(f"tokenizer.vocab_size={vocab_size} does not suit this text: {cause}") from None
        folder.mkdir(exist_ok=True)
        tokenizer.save(folder)
    return Tokenizer.load(folder)


def tokenized(texts: Sequence[TextFile], tokenizer: Tokenizer) -> list[TokenFile]:
    """The documents in order, each followed by the end-of-text token."""
    folder = _folder("tokens", texts, tokenizer.sha256)
    if shards := _read_shards(folder):
        return shards
    log.info("Tokenizing %s file%s", f"{len(texts):,}", "s" * (len(texts) > 1))
    dtype, suffix = ("<u2", ".u16.bin") if tokenizer.vocab_size <= 1 << 16 else ("<u4", ".bin")
    lengths: dict[str, int] = {}
    with files.new_folder(folder) as draft:
        total = 0
        for ids in _encode(texts, tokenizer):
            name = f"{total // SHARD_TOKENS:05}{suffix}"
            with (draft / name).open("ab") as shard:
                shard.write(np.array(ids, dtype).tobytes())
            lengths[name] = lengths.get(name, 0) + len(ids)
            total += len(ids)
        manifest = {"dtype": np.dtype(dtype).name, "tokenizer_sha256": tokenizer.sha256, "documents": len(texts)}
        files.write_json(draft / "manifest.json", FORMAT_VERSION, manifest | {"shards": lengths})
    return [TokenFile.open(folder / name) for name in lengths]


def random_tokens(vocab_size: int) -> TokenFile:
    """A million uniform ids, the same each time."""
    path = files.cache_dir("tokens") / f"random-{vocab_size}.bin"
    if not path.exists():
        files.write_bytes(path, np.random.RandomState(0).randint(vocab_size, size=1_000_000).astype("<u4").tobytes())
    return TokenFile.open(path)


def _read_shards(folder: Path) -> list[TokenFile] | None:
    if not folder.exists():
        return None
    try:
        lengths = files.read_json(folder / "manifest.json", FORMAT_VERSION)["shards"]
        shards = [TokenFile.open(folder / name) for name in lengths]
        if [shard.length for shard in shards] == list(lengths.values()):
            return shards
    except (UserError, OSError, KeyError):
        pass
    log.warning("The cached tokens in %s are damaged, and are made again", folder)
    return None


def _encode(texts: Sequence[TextFile], tokenizer: Tokenizer) -> Iterator[list[int]]:
    def pieces() -> Iterator[str | None]:
        for text in texts:
            for i, piece in enumerate(text.pieces()):
                yield piece.removeprefix(" ") if i and tokenizer.adds_space else piece
            yield None  # The document ends.

    stream = pieces()
    while batch := list(itertools.islice(stream, 256)):
        encoded = tokenizer.encode_batch([piece or "" for piece in batch])
        parts = ([tokenizer.eos_id] if piece is None else ids for piece, ids in zip(batch, encoded, strict=True))
        yield list(itertools.chain.from_iterable(parts))

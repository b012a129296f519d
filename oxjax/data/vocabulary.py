"""Which tokenizer a config means, and training one on a bounded sample of the training text."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from oxjax import console, files
from oxjax.config.schema import Config, DataConfig
from oxjax.data.preprocess import KEPT, documents, pieces, settings_of
from oxjax.data.shards import Shards
from oxjax.data.sources import Source, identity, key_of
from oxjax.errors import UserError
from oxjax.files import is_hub_id, is_tokenizer_name
from oxjax.tokenizer import SETTINGS_FILE, Tokenizer

FORMAT_VERSION = 1  # Of the cached tokenizers.
BYTES_PER_TOKEN = 8  # About twice the usual.
log = logging.getLogger(__name__)


def choose_tokenizer(
    config: Config, sources: Sequence[Source], validation: Source | None, inherited: Tokenizer | None
) -> Tokenizer | None:
    """That of the config; else that of an earlier run, or of the shards; else a new one, if all the data is text."""
    cfg, items = config.tokenizer, [item for source in sources for item in source.items]
    path = Path(cfg.path or "").expanduser()
    to_create = cfg.path and cfg.create and not (path.exists() or is_hub_id(cfg.path) or is_tokenizer_name(cfg.path))
    if cfg.path and not to_create:
        return with_template(Tokenizer.load(cfg.path), cfg.chat_template)
    carried = (item.tokenizer() for item in items if isinstance(item, Shards))
    if not inherited and (inherited := next(filter(None, carried), None)):
        log.info("The shards' tokenizer of %s tokens is used, and no new one is trained", f"{inherited.vocab_size:,}")
    tokenizer = inherited or trained_tokenizer(config, sources, validation)
    if tokenizer is None:
        if to_create:
            raise UserError(f"the tokenizer {path} is missing, and token ids cannot train one: give --tokenizer none")
        return None
    tokenizer = with_template(tokenizer, cfg.chat_template)
    if to_create:
        tokenizer.save(path)
        log.info("Saved the tokenizer in %s", path)
    return tokenizer


def with_template(tokenizer: Tokenizer, template: str | None) -> Tokenizer:
    if template and "{" not in template:
        if not (path := Path(template).expanduser()).is_file():
            raise UserError(f"tokenizer.chat_template={template!r} is neither Jinja nor a file that exists")
        template = path.read_text("utf-8-sig", "replace")
    return dataclasses.replace(tokenizer, chat_template=template) if template else tokenizer


def trained_tokenizer(config: Config, sources: Sequence[Source], validation: Source | None) -> Tokenizer | None:
    """None unless all the data is text."""
    if not all(source.items and len(source.inputs) == len(source.items) for source in sources):
        return None
    cfg, data = dataclasses.replace(config.tokenizer, path=None, create=False, chat_template=None), config.data
    held_out = validation.inputs if validation else []
    key = key_of(
        *(FORMAT_VERSION, dataclasses.asdict(cfg), settings_of(data, "holds_out", "val_tokens", "val_fraction")),
        *(identity(held_out), [(identity(source.inputs), source.weight) for source in sources]),
    )
    folder = files.cache_dir("tokenizers") / key[:32]
    if not (folder / SETTINGS_FILE).exists():
        texts: list[str] = []
        for source in sources:
            budget = cfg.sample_bytes * source.weight / sum(other.weight for other in sources)
            if (sample := _sample(source, validation, data, budget)) is None:
                return None
            texts += sample
        if not texts:
            raise UserError(f"no document is left of {sources[0].name}: all are empty, broken or filtered out")
        size = sum(len(text.encode()) for text in texts)
        log.info("Training a tokenizer of %s tokens on %s bytes of text", f"{cfg.vocab_size:,}", f"{size:,}")
        tokenizer = Tokenizer.train(texts, cfg)
        if tokenizer.vocab_size < cfg.vocab_size:
            log.info("The text yields a vocabulary of only %s tokens", f"{tokenizer.vocab_size:,}")
        tokenizer.save(folder)
    return Tokenizer.load(folder)


def _sample(source: Source, validation: Source | None, cfg: DataConfig, budget: float) -> list[str] | None:
    """Up to `budget` bytes, spread evenly, in one pass over a text of unknown length. None if it meets token ids."""
    taken: list[tuple[int, bytes]] = []  # Every `stride`-th piece, with its offset.
    stride, count, total, held = 1, 0, 0, 0
    with console.Meter("Sampled") as meter:
        for text, fate, _ in documents(source.inputs, cfg, None, validation.inputs if validation else ()):
            if isinstance(text, np.ndarray):
                return None
            for piece in map(str.encode, pieces(text) if fate == KEPT else ()):
                if count % stride == 0:
                    taken.append((total, piece))
                    if (held := held + len(piece)) > 2 * budget and len(taken) > 1:
                        taken, stride = taken[::2], 2 * stride
                        held = sum(len(kept) for _, kept in taken)
                count, total = count + 1, total + len(piece)
                meter.add(len(piece))
    stop = total - _tail_bytes(total, cfg)
    usable = [piece[: min(stop - offset, int(budget))] for offset, piece in taken if offset < stop]
    share, sample, room = budget / max(1, sum(map(len, usable))), [], 0.0
    for piece in usable:
        if (room := room + share * len(piece)) >= len(piece):
            sample.append(piece.decode(errors="ignore"))
            room -= len(piece)
    return sample or [piece.decode(errors="ignore") for piece in usable[:1]]


def _tail_bytes(total: int, cfg: DataConfig) -> int:
    """The held-out end is measured in tokens, which do not exist yet, so about twice as much is left out."""
    tail = 2 * cfg.val_fraction * total if cfg.val_tokens is None else BYTES_PER_TOKEN * cfg.val_tokens
    return int(min(tail, 0.9 * total)) if cfg.holds_out else 0

"""Reads a folder in the layout of transformers: one of oxjax's exports, or anyone's model of a stock class."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import jax.numpy as jnp
import numpy as np

from oxjax import files
from oxjax.config.fields import Count, Natural, build, convert
from oxjax.config.model import ModelConfig
from oxjax.errors import UserError
from oxjax.files import json_in
from oxjax.formats.hf_architectures import CLASSES, Stock, canonical, from_hf_config
from oxjax.model.decoder import Model
from oxjax.model.params import Params
from oxjax.model.trained import TrainedModel
from oxjax.storage.run_folder import load_tokenizer
from oxjax.storage.tensors import Tensors, folder_of
from oxjax.tokenizer import Tokenizer
from oxjax.tokenizer.codec import JSON_FILE, MODEL_FILE
from oxjax.tokenizer.load import start_ids

FORMAT_VERSION = 1
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
LONGEST_ROW = 2048  # Of a model from elsewhere, whose declared context may be far more than memory holds.
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
RECORD = {
    "seq_len": Count,
    "context": Count | None,
    "doc_masking": bool,
    "step": Natural,
    "tokenizer_sha256": str | None,
    "dtype": str | None,
}
log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Description:
    """What is known of a stored model before its weights are read."""

    path: Path
    model: ModelConfig
    seq_len: int
    context: int | None = None
    doc_masking: bool = True
    step: int = 0
    origin: Literal["run", "export", "transformers", "weights"]  # The last has no config of transformers.
    tokenizer_sha256: str | None = None  # Of an export, as is `dtype`.
    dtype: str | None = None
    vocabulary: str | None = None  # Names a tokenizer for a model from elsewhere that carries none.
    guessed: bool = False  # That name.
    tensors: Tensors | None = None  # Of bare weights, by oxjax's names, as are all below.
    parameters: int | None = None  # In the file, which may have more than oxjax's layers.
    assumed: tuple[str, ...] = ()
    refusal: str | None = None  # Why they cannot be run.

    @classmethod
    def of_foreign(cls, context: int | None, **fields: Any) -> Self:
        return cls(seq_len=min(context or LONGEST_ROW, LONGEST_ROW), context=context, **fields)

    @property
    def assumptions(self) -> list[str]:
        guess = f"the tokenizer {self.vocabulary}, by the size of the embedding: --tokenizer names another"
        return [*self.assumed, *[guess] * self.guessed]


def describe(folder: Path) -> Description:
    fields = json_in(folder)
    try:
        return _described(fields, folder)
    except UserError as error:
        raise UserError(f"{folder / CONFIG}: {str(error).removeprefix(f'{folder / CONFIG} ')}") from None


def _described(fields: dict[str, Any], folder: Path) -> Description:
    own = fields.get("model_type") == "oxjax"
    if "oxjax" not in fields and not own:
        cfg = from_hf_config(fields)
        context = fields.get("max_position_embeddings") if "gqa" in cfg.kinds else None
        context = convert(Count | None, context, "max_position_embeddings")
        return Description.of_foreign(context, path=folder, model=cfg, origin="transformers")

    record = fields.get("oxjax")
    if not isinstance(record, dict):
        raise UserError("its key oxjax must hold a JSON object")
    files.require_version(folder / CONFIG, record.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    if missing := {"model", "seq_len", "doc_masking", "step", "tokenizer_sha256"} - set(record):
        raise UserError(f"oxjax's record lacks {', '.join(sorted(missing))}")
    # transformers keeps the record as it is, and changes its own keys: when the vocabulary is resized, say.
    cfg = build(ModelConfig, record["model"], "model.")
    if own:
        cfg = dataclasses.replace(
            cfg, vocab_size=convert(Count, fields.get("vocab_size", cfg.vocab_size), "vocab_size")
        )
    elif canonical(theirs := from_hf_config(fields)) != canonical(cfg):
        cfg = theirs
    recorded = {name: convert(kind, record.get(name), name) for name, kind in RECORD.items()}
    return Description(path=folder, model=cfg, origin="export", **recorded)


def read_export(record: Description, dtype: str, on_host: bool = False) -> TrainedModel:
    folder = folder_of(record.path)
    fields, model = json_in(folder), Model(record.model, dtype)
    params = read_params(Tensors(record.path), model, CLASSES.get(fields["model_type"]), CONFIG, on_host)
    if "auto_map" in fields and record.origin != "export":
        log.warning("%s has code of its own, which is not run: it is read as a plain %s", folder, fields["model_type"])
    if record.tokenizer_sha256 and "transformers_version" not in fields:
        tokenizer = load_tokenizer(folder, record.tokenizer_sha256)
    else:  # transformers writes a tokenizer's files anew, so a hash could not tell whether it is the same.
        tokenizer = tokenizer_in(folder, model.cfg)
    return dataclasses.replace(assembled(record, model, params, tokenizer), source=folder)


def assembled(record: Description, model: Model, params: Params, tokenizer: Tokenizer | None) -> TrainedModel:
    """With the tokens that begin and end its texts, as the files beside its weights have them."""
    folder, foreign = folder_of(record.path), record.origin != "export"
    ends = (json_in(folder) | json_in(folder, GENERATION_CONFIG)).get("eos_token_id")
    return TrainedModel(
        model,
        params,
        tokenizer,
        record.seq_len,
        tokenizer is not None if foreign else record.doc_masking,
        record.step,
        foreign=foreign,
        context=record.context,
        start_ids=start_ids(folder, tokenizer.codec, tokenizer.roles) if tokenizer else (),
        stop_ids=frozenset(convert(tuple[Natural, ...], [] if ends is None else ends, f"{folder}: eos_token_id")),
    )


def read_params(tensors: Tensors, model: Model, stock: Stock | None, by: str, on_host: bool) -> Params:
    """The tensors have the names of `stock`, or else oxjax's. `by` says where the model's shapes come from."""
    names = {name: stock.name_of(name) if stock else name for name in model.weights}
    if stock and not any(name.startswith(stock.prefix) for name in tensors.shapes):  # Saved without its head class.
        names = {name: theirs.removeprefix(stock.prefix) for name, theirs in names.items()}
    # Older checkpoints also hold the rotary frequencies, which transformers too works out anew.
    spare = {name: shape for name, shape in tensors.shapes.items() if name.endswith(".rotary_emb.inv_freq")}
    if model.cfg.tie_embeddings and HEAD in tensors.shapes:  # One matrix, under either of its names or both.
        spare[HEAD] = tensors.shapes[HEAD]
        if names[EMBEDDING] not in tensors.shapes:
            names[EMBEDDING] = HEAD
        elif not np.array_equal(tensors[HEAD], tensors[names[EMBEDDING]]):
            raise UserError(f"{tensors.path} has a head unlike its embedding: set tie_word_embeddings to false")
    tensors.require(spare | {names[name]: w.shape for name, w in model.weights.items()}, by)
    place: Any = np.asarray if on_host else jnp.asarray
    return {name: place(tensors[theirs]) for name, theirs in names.items()}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (JSON_FILE, MODEL_FILE))


def tokenizer_in(folder: Path, cfg: ModelConfig) -> Tokenizer | None:
    if not has_tokenizer(folder):
        return None
    tokenizer = Tokenizer.load(folder)
    if tokenizer.vocab_size > (cfg.vocab_size or 0):
        raise UserError(f"the tokenizer in {folder} has {tokenizer.vocab_size} tokens, the model only {cfg.vocab_size}")
    return tokenizer

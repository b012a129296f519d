"""Reads a folder in the layout of transformers: one of oxjax's exports, or anyone's model of a stock class."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from oxjax import files
from oxjax.config.model import ModelConfig
from oxjax.config.values import Count, Natural, build, convert
from oxjax.errors import UserError
from oxjax.exports.stock import CLASSES, Stock, essence, from_stock, stock_name
from oxjax.exports.tensors import Tensors, folder_of
from oxjax.model import Model
from oxjax.params import Params
from oxjax.run_folder import load_tokenizer
from oxjax.tokenizer import Tokenizer
from oxjax.tokenizer.codec import JSON_FILE, MODEL_FILE
from oxjax.tokenizer.loading import start_ids
from oxjax.trained import TrainedModel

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


def json_in(folder: Path, name: str = CONFIG) -> dict[str, Any]:
    path = folder / name
    return files.parse_json(path, path.read_bytes()) if path.is_file() else {}


def describe(folder: Path) -> dict[str, Any]:
    """An export's record, with "model" as a `ModelConfig`. For a model from elsewhere, what stands in for one."""
    fields = json_in(folder)
    try:
        return _record(fields, folder / CONFIG)
    except UserError as error:
        raise UserError(f"{folder / CONFIG}: {str(error).removeprefix(f'{folder / CONFIG} ')}") from None


def _record(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    own = fields.get("model_type") == "oxjax"
    if "oxjax" not in fields and not own:
        cfg = from_stock(fields)
        context = fields.get("max_position_embeddings") if "gqa" in cfg.kinds else None
        context = convert(Count | None, context, "max_position_embeddings")
        seq_len = min(context or LONGEST_ROW, LONGEST_ROW)
        return {"model": cfg, "seq_len": seq_len, "context": context, "doc_masking": True, "step": 0}

    record = fields.get("oxjax")
    if not isinstance(record, dict):
        raise UserError("its key oxjax must hold a JSON object")
    files.require_version(path, record.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    if missing := {"model", "seq_len", "doc_masking", "step", "tokenizer_sha256"} - set(record):
        raise UserError(f"oxjax's record lacks {', '.join(sorted(missing))}")
    # transformers keeps the record as it is, and changes its own keys: when the vocabulary is resized, say.
    cfg = build(ModelConfig, record["model"], "model.")
    if own:
        cfg = dataclasses.replace(
            cfg, vocab_size=convert(Count, fields.get("vocab_size", cfg.vocab_size), "vocab_size")
        )
    elif essence(theirs := from_stock(fields)) != essence(cfg):
        cfg = theirs
    return {name: convert(kind, record.get(name), name) for name, kind in RECORD.items()} | {"model": cfg}


def read_export(path: Path, dtype: str) -> TrainedModel:
    folder = folder_of(path)
    fields, record = json_in(folder), describe(folder)
    model = Model(record["model"], dtype)
    params = read_params(Tensors(path), model, CLASSES.get(fields["model_type"]), CONFIG)
    ours = "tokenizer_sha256" in record
    if "auto_map" in fields and not ours:
        log.warning("%s has code of its own, which is not run: it is read as a plain %s", folder, fields["model_type"])
    if record.get("tokenizer_sha256") and "transformers_version" not in fields:
        tokenizer = load_tokenizer(folder, record["tokenizer_sha256"])
    else:  # transformers writes a tokenizer's files anew, so a hash could not tell whether it is the same.
        tokenizer = tokenizer_in(folder, model.cfg)
    return TrainedModel(
        model,
        params,
        tokenizer,
        record["seq_len"],
        record["doc_masking"] and (ours or tokenizer is not None),
        record["step"],
        foreign=not ours,
        context=record.get("context"),
        start_ids=start_ids(folder, tokenizer.codec, tokenizer.roles) if tokenizer else (),
        stop_ids=stop_ids(folder),
        source=folder,
    )


def stop_ids(folder: Path) -> frozenset[int]:
    ends = (json_in(folder) | json_in(folder, GENERATION_CONFIG)).get("eos_token_id")
    return frozenset(convert(tuple[Natural, ...], [] if ends is None else ends, f"{folder}: eos_token_id"))


def read_params(tensors: Tensors, model: Model, stock: Stock | None, by: str) -> Params:
    """The tensors have the names of `stock`, or else oxjax's. `by` says where the model's shapes come from."""
    names = {name: stock_name(stock, name) if stock else name for name in model.weights}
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
    return {name: jnp.asarray(tensors[theirs]) for name, theirs in names.items()}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (JSON_FILE, MODEL_FILE))


def tokenizer_in(folder: Path, cfg: ModelConfig) -> Tokenizer | None:
    if not has_tokenizer(folder):
        return None
    tokenizer = Tokenizer.load(folder)
    if tokenizer.vocab_size > (cfg.vocab_size or 0):
        raise UserError(f"the tokenizer in {folder} has {tokenizer.vocab_size} tokens, the model only {cfg.vocab_size}")
    return tokenizer

"""Writes an export: a folder in the layout of transformers, with oxjax's own record under a key of its config.

An export's tokenizer: its own files, and those that older tools look for.

For a model that no stock class of transformers holds: the source in `pytorch/`, and a config that names it.
"""

import dataclasses
import json
import logging
import os
import re
import shutil
from pathlib import Path
from typing import Any, get_args

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from oxjax import files
from oxjax.config.schema import DTYPES, ExportConfig, TokenizerFile
from oxjax.errors import UserError
from oxjax.files import as_json, json_in
from oxjax.formats import model_card
from oxjax.formats.hf import CONFIG, FORMAT_VERSION, GENERATION_CONFIG
from oxjax.formats.hf_architectures import Fields, to_hf_config, to_hf_weights
from oxjax.formats.model_card import META, History, history_of
from oxjax.formats.modeling import MODELING_FILES, modeling_config, modeling_contents
from oxjax.model.params import Params
from oxjax.model.trained import TrainedModel, require_model
from oxjax.storage.tensors import INDEX, WEIGHTS
from oxjax.tokenizer import Tokenizer
from oxjax.tokenizer.codec import JSON_FILE, SETTINGS_FILE
from oxjax.tokenizer.load import ROLES_FILE, TEMPLATE_FILE

TOKENIZER_FILES = get_args(TokenizerFile)


def tokenizer_contents(model: TrainedModel, settings: ExportConfig) -> tuple[dict[str, bytes], bool]:
    """The files that the settings ask for, and whether they hold the whole tokenizer."""
    if not model.tokenizer or not settings.write_tokenizer_files:
        return {}, False
    own = model.tokenizer.contents()
    if model.start_ids:
        spec = json.loads(own[JSON_FILE])
        own[JSON_FILE] = _json(spec | {"post_processor": _beginning(model.tokenizer, model.start_ids)})
    if not settings.tokenizer_files:
        return own, True
    every = own | _older_files(model.tokenizer, json.loads(own[JSON_FILE]))
    chosen: dict[str, bytes] = {name: every[name] for name in settings.tokenizer_files if name in every}
    return chosen, own.keys() <= chosen.keys()


def added_template(folder: Path) -> dict[str, bytes]:
    """A chat template that the user has put in an earlier export, directly or through transformers."""
    if not (path := folder / TEMPLATE_FILE).is_file():
        return {}
    ours = json_in(folder, SETTINGS_FILE).get("chat_template")
    return {} if path.read_text("utf-8", "replace") == ours else {TEMPLATE_FILE: path.read_bytes()}


def _beginning(tokenizer: Tokenizer, ids: tuple[int, ...]) -> dict[str, Any]:
    """The step of a tokenizer.json that puts `ids` before every text."""
    names = [tokenizer.spellings[token].decode(errors="replace") for token in ids]

    def text(letter: str, number: int) -> list[dict[str, Any]]:
        start = [{"SpecialToken": {"id": name, "type_id": number}} for name in names]
        return [*start, {"Sequence": {"id": letter, "type_id": number}}]

    special = {name: {"id": name, "ids": [token], "tokens": [name]} for name, token in zip(names, ids, strict=True)}
    single, pair = text("A", 0), text("A", 0) + text("B", 1)
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}


def _older_files(tokenizer: Tokenizer, spec: dict[str, Any]) -> dict[str, bytes]:
    added = {token["content"]: token["id"] for token in spec.get("added_tokens") or []}
    found = {ROLES_FILE: _json(tokenizer.roles), "added_tokens.json": _json(added)}
    if tokenizer.chat_template:
        found[TEMPLATE_FILE] = tokenizer.chat_template.encode()
    if "merges" in spec["model"] and '"ByteLevel"' in json.dumps(spec.get("decoder")):  # GPT-2's pair of files.
        merges = (pair if isinstance(pair, str) else " ".join(pair) for pair in spec["model"]["merges"])
        found["vocab.json"] = _json(spec["model"]["vocab"])
        found["merges.txt"] = "\n".join(["#version: 0.2", *merges, ""]).encode()
    return found


def _json(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, ensure_ascii=False).encode()


WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
OTHER_FILES = (CONFIG, GENERATION_CONFIG, META, model_card.CURVE_FILE, *MODELING_FILES, *TOKENIZER_FILES)
log = logging.getLogger(__name__)


def export(model: TrainedModel, folder: str | os.PathLike[str], *, dtype: str | None = None) -> Path:
    """Writes a new folder or updates an earlier export, all at once. Files that the user added to it are kept.

    The settings, `dtype` included, are those of the run or the export that the model came from.
    """
    require_model(model)
    if dtype not in (None, *DTYPES):
        raise UserError(f"dtype={dtype!r} must be one of {', '.join(DTYPES)}")
    write_export(model, Path(folder), history_of(model).with_settings({"dtype": dtype} if dtype else {}))
    return Path(folder).expanduser()


def require_replaceable(folder: Path) -> None:
    if folder.exists() and not files.is_export(folder) and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an export: choose a new or empty folder")


def write_export(model: TrainedModel, folder: Path, history: History) -> None:
    path, cfg = folder.expanduser().resolve(), model.model.cfg
    require_replaceable(folder.expanduser())
    stock = to_hf_config(cfg, model.context or model.seq_len)
    with files.new_folder(path) as draft:
        contents, ours = _small_files(model, history, stock, path), {*OTHER_FILES, model_card.FILE}
        if (path / model_card.FILE).is_file() and model_card.is_edited((path / model_card.FILE).read_bytes()):
            ours.remove(model_card.FILE)
            if contents.pop(model_card.FILE, None):
                log.warning("%s has been edited, and is kept: delete it to get a new card", folder / model_card.FILE)

        def replaced(at: str, names: list[str]) -> list[str]:
            return [name for name in names if Path(at) == path and (name in ours or WEIGHT_FILE.fullmatch(name))]

        if path.exists():
            shutil.copytree(path, draft, symlinks=True, ignore=replaced, dirs_exist_ok=True)
        for name, content in contents.items():
            files.write_bytes(draft / name, content)
        try:
            _write_weights(to_hf_weights(cfg, model.params) if stock else model.params, draft, history.settings)
        except safetensors.SafetensorError as error:
            raise UserError(f"the weights cannot be written in {path.parent}: {error}") from None


def _small_files(model: TrainedModel, history: History, stock: Fields | None, earlier: Path) -> dict[str, bytes]:
    """All but the weights. `earlier` is where an export to be replaced would be."""
    settings = history.settings
    if stock and settings.arch_name:
        log.warning("export.arch_name has no effect, since %s holds this model", stock["architectures"][0])
    tokenizer, whole = tokenizer_contents(model, settings)
    config = (stock or modeling_config(model, settings)) | _common_config(model, settings, whole)
    contents = {CONFIG: as_json(config), **tokenizer, **added_template(earlier)}
    if not stock and settings.write_modeling_files:
        contents |= modeling_contents(settings)
    if settings.write_generation_config:
        contents[GENERATION_CONFIG] = as_json(_generation_config(model, json_in(earlier, GENERATION_CONFIG)))
    if settings.write_training_meta:
        contents[META] = as_json(history.stored(model.step))
    if settings.write_readme:
        contents |= model_card.contents(model, history, config, has_tokenizer=whole)
    return contents


def _common_config(model: TrainedModel, settings: ExportConfig, whole_tokenizer: bool) -> dict[str, Any]:
    record = {
        "format_version": FORMAT_VERSION,
        "model": dataclasses.asdict(model.model.cfg),
        "seq_len": model.seq_len,
        "context": model.context,
        "doc_masking": model.doc_masking,
        "step": model.step,
        "tokenizer_sha256": model.tokenizer.sha256 if model.tokenizer and whole_tokenizer else None,
        "dtype": settings.dtype,
    }
    # With a padding id here, transformers would never train that token's embedding, and it is usually end-of-text.
    return {"dtype": settings.dtype, **_token_ids(model), "pad_token_id": None, "oxjax": record}


def _token_ids(model: TrainedModel) -> dict[str, Any]:
    """None is spelt out, or the stock classes would assume ids of their own."""
    tokenizer = model.tokenizer
    ids = {role: tokenizer.codec.special[name] for role, name in tokenizer.roles.items()} if tokenizer else {}
    ends = sorted(model.stop_ids, key=lambda token: (token != ids.get("eos_token"), token))
    return {
        "bos_token_id": ids.get("bos_token"),
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
        "pad_token_id": ids.get("pad_token", ids.get("eos_token")),
    }


def _generation_config(model: TrainedModel, earlier: dict[str, Any]) -> dict[str, Any]:
    """With the user's own settings from the `earlier` one. Rows beyond the tokenizer stand for no text."""
    rows = len(model.model.head(model.params))
    spare = list(range(model.tokenizer.vocab_size, rows)) if model.tokenizer else []
    fields = earlier | _token_ids(model) | {"suppress_tokens": spare or None}
    return {name: x for name, x in fields.items() if x is not None}


def _write_weights(params: Params, folder: Path, settings: ExportConfig) -> None:
    """Only one shard is in memory at a time."""
    dtype, shards, room = jnp.dtype(settings.dtype), list[list[str]](), 0
    for name, w in sorted(params.items()):
        if w.size * dtype.itemsize > room:
            shards.append([])
            room = settings.max_shard_bytes
        shards[-1].append(name)
        room -= w.size * dtype.itemsize

    def stored(name: str) -> np.ndarray:
        try:
            with np.errstate(over="raise"):
                return np.asarray(params[name]).astype(dtype, order="C", copy=False)
        except FloatingPointError:
            raise UserError(f"{name} has values too large for {dtype}: export in bfloat16 or float32") from None

    places: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        path = folder / (f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else WEIGHTS)
        safetensors.numpy.save_file({name: stored(name) for name in names}, path, metadata={"format": "pt"})
        shutil.copymode(folder / CONFIG, path)  # safetensors lets only the owner read it.
        files.sync(path)
        places |= dict.fromkeys(names, path.name)
    if shards[1:]:
        size = dtype.itemsize * sum(w.size for w in params.values())
        files.write_bytes(folder / INDEX, as_json({"metadata": {"total_size": size}, "weight_map": places}))

"""An export's tokenizer: its own files, and those that older tools look for."""

import json
from pathlib import Path
from typing import Any, get_args

from oxjax.config.export import ExportConfig, TokenizerFile
from oxjax.files import json_in
from oxjax.tokenizer import Tokenizer
from oxjax.tokenizer.codec import JSON_FILE, SETTINGS_FILE
from oxjax.tokenizer.loading import ROLES_FILE, TEMPLATE_FILE
from oxjax.trained import TrainedModel

FILES = get_args(TokenizerFile)


def contents(model: TrainedModel, settings: ExportConfig) -> tuple[dict[str, bytes], bool]:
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

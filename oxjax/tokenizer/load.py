"""Finds a tokenizer by its name, and reads a file or a folder in the layout of transformers."""

import itertools
import json
from pathlib import Path
from typing import Any

from oxjax import files, hub
from oxjax.errors import Unreachable, UserError, first_line
from oxjax.files import BUILT_IN_TOKENIZERS, HUB_TOKENIZERS, is_hub_id
from oxjax.tokenizer.builtin import Bytes, Splintr
from oxjax.tokenizer.codec import JSON_FILE, MODEL_FILE, SETTINGS_FILE, Codec
from oxjax.tokenizer.hf import JsonModel
from oxjax.tokenizer.sentencepiece import SentencePiece

FORMAT_VERSION = 1  # Of the tokenizer_config.json that oxjax writes.
TEMPLATE_FILE, ROLES_FILE = "chat_template.jinja", "special_tokens_map.json"
HUB_FILES = [JSON_FILE, MODEL_FILE, SETTINGS_FILE, TEMPLATE_FILE, ROLES_FILE]
USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|boundary|>", "</s>", "<eos>", "<EOS>", "[EOS]", "[SEP]")
MAX_BYTES = 1 << 28  # Far above any tokenizer, so that a data file given by mistake is refused unread.


def read(name: str) -> tuple[Codec, dict[str, str], str | None]:
    """The codec, its special tokens by role ("eos_token" always), and its chat template."""
    path = Path(name).expanduser()
    if not path.exists() and name in BUILT_IN_TOKENIZERS:
        known = Bytes() if name == "bytes" else Splintr(name)
        return known, {"eos_token": known.eos_token}, None
    if not path.exists() and is_hub_id(repository := HUB_TOKENIZERS.get(name, name)):
        path = _download(repository)
    folder = path if path.is_dir() else path.parent
    settings = _settings(folder) if path.is_dir() or path.name in (JSON_FILE, MODEL_FILE) else {}
    if path.is_dir():  # oxjax derives its tokenizer.json from the model. Other people add tokens to theirs.
        order = (MODEL_FILE, JSON_FILE) if "format_version" in settings else (JSON_FILE, MODEL_FILE)
        path = next((folder / file for file in order if (folder / file).is_file()), folder / JSON_FILE)
    codec = _codec(path)
    if path.name == MODEL_FILE and "backend" in settings and (folder / JSON_FILE).is_file():  # transformers saved it.
        codec = max(codec, _codec(folder / JSON_FILE), key=lambda one: one.vocab_size)

    named = {role: settings.get(role) for role in ("eos_token", "bos_token", "pad_token")}
    roles = {role: str(x.get("content") if isinstance(x, dict) else x) for role, x in named.items() if x}
    usual = next((token for token in USUAL_ENDS if token in codec.special), None)
    eos = roles.get("eos_token") or getattr(codec, "eos_token", None) or usual
    if eos not in codec.special:
        raise UserError(
            f"the tokenizer {path} has no end-of-text token to put between documents: name one of its special tokens "
            f"as eos_token in a {SETTINGS_FILE} beside it"
        )
    template = settings.get("chat_template")
    if isinstance(template, list):
        named_templates = {one.get("name"): one.get("template") for one in template if isinstance(one, dict)}
        template = named_templates.get("default")
    return codec, {role: x for role, x in (roles | {"eos_token": eos}).items() if x in codec.special}, template


def start_ids(folder: Path, codec: Codec, roles: dict[str, str]) -> tuple[int, ...]:
    """What transformers puts before a text with the tokenizer in `folder`. oxjax's own put nothing."""
    if not (path := folder / JSON_FILE).is_file():
        wanted = _settings(folder).get("add_bos_token") and "bos_token" in roles
        return (codec.special[roles["bos_token"]],) if wanted else ()
    wrapping = json.loads(path.read_bytes()).get("post_processor") or {}
    ids: list[int] = []
    try:
        for step in wrapping.get("processors", [wrapping]):
            for piece in itertools.takewhile(lambda piece: "SpecialToken" in piece, step.get("single", [])):
                ids += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    except (AttributeError, KeyError, TypeError):
        raise UserError(f"the tokenizer {path} has a post_processor that cannot be read") from None
    return tuple(ids)


def _settings(folder: Path) -> dict[str, Any]:
    found = (files.json_in(folder, name) for name in (ROLES_FILE, SETTINGS_FILE))
    settings = {key: x for fields in found for key, x in fields.items() if x is not None}
    files.require_version(folder / SETTINGS_FILE, settings.get("format_version", 1), FORMAT_VERSION)
    if (folder / TEMPLATE_FILE).is_file():  # It wins, as in transformers.
        settings["chat_template"] = (folder / TEMPLATE_FILE).read_text("utf-8-sig")
    return settings


def _codec(path: Path) -> Codec:
    if not path.is_file() or not path.stat().st_size:
        raise UserError(
            f"the tokenizer {path} is missing or empty: give a SentencePiece model, a {JSON_FILE}, a folder or Hub id "
            f"with one, or one of {', '.join((*HUB_TOKENIZERS, *BUILT_IN_TOKENIZERS))}"
        )
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError("it is too large")
        if path.suffix.lower() != ".json":
            return SentencePiece(path.read_bytes())
        codec = JsonModel(json.loads(path.read_bytes()))
        codec.encode(["a"], False)  # The library checks the file here.
        return codec
    except Exception as error:  # `tokenizers` raises a bare Exception.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"the tokenizer {path} is not a SentencePiece model or a {JSON_FILE}: {cause}") from None


def _download(repository: str) -> Path:
    try:
        return hub.download(repository, HUB_FILES)
    except Unreachable as error:
        raise UserError(
            f"the tokenizer {repository} is not on disk, and the Hub did not give it ({error}): give "
            "--tokenizer PATH, or --tokenizer none to train one on text"
        ) from None

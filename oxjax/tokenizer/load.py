"""Finds a tokenizer by its name, and reads a file or a folder in the layout of transformers."""

import itertools
import json
from pathlib import Path
from typing import Any

from oxjax import files, hub
from oxjax.errors import Unreachable, UserError, first_line
from oxjax.files import BUILT_IN_TOKENIZERS, HUB_TOKENIZERS, is_hub_id
from oxjax.tokenizer.hf import JSON_FILE, Bytes, JsonModel, Splintr
from oxjax.tokenizer.sentencepiece import MODEL_FILE, SentencePiece

FORMAT_VERSION = 1  # Of the tokenizer_config.json that oxjax writes.
SETTINGS_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
ROLES_FILE = "special_tokens_map.json"
HUB_FILES = [JSON_FILE, MODEL_FILE, SETTINGS_FILE, TEMPLATE_FILE, ROLES_FILE]
USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "<|boundary|>", "</s>", "<eos>", "<EOS>", "[EOS]", "[SEP]")
MAX_BYTES = 1 << 28  # Far above any tokenizer, so that a data file given by mistake is refused unread.
# Embedding sizes, from the one that just holds EOS and the ordinary tokens, to the usual padding of the whole.
SIZES = {
    "bytes": (257,),
    "gpt2": (50_257, 50_304),
    "cl100k_base": range(100_258, 100_353),
    "llama3": range(128_002, 128_513),
    "deepseek_v3": range(128_815, 129_281),
    "o200k_base": range(200_000, 200_193),
}

# A codec has `vocab_size`, `special` (its special tokens' ids by name) and `content` (the bytes that define it).
# Its `encode` takes a batch, uses all cores, adds no token and is thread-safe. Its `files` include a tokenizer.json.
Codec = JsonModel | SentencePiece


def likely_vocabulary(embedding_size: int | None) -> str | None:
    """Guesses the tokenizer of a model that carries none."""
    return next((name for name, sizes in SIZES.items() if embedding_size in sizes), None)


def read(name: str) -> tuple[Codec, dict[str, str], str | None]:
    """Returns the codec, its special tokens by role ("eos_token" always), and its chat template."""
    path = Path(name).expanduser()
    if not path.exists() and name in BUILT_IN_TOKENIZERS:
        built_in = Bytes() if name == "bytes" else Splintr(name)
        return built_in, {"eos_token": str(built_in.eos_token)}, None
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
    usual = next((token for token in USUAL_EOS if token in codec.special), None)
    eos = roles.get("eos_token") or codec.eos_token or usual
    if eos is None or eos not in codec.special:
        raise UserError(
            f"the tokenizer {path} has no EOS token to put between documents: name one of its special tokens "
            f"as eos_token in a {SETTINGS_FILE} beside it"
        )
    template = settings.get("chat_template")
    if isinstance(template, list):
        named_templates = {one.get("name"): one.get("template") for one in template if isinstance(one, dict)}
        template = named_templates.get("default")
    return codec, {role: x for role, x in (roles | {"eos_token": eos}).items() if x in codec.special}, template


def start_ids(folder: Path, codec: Codec, roles: dict[str, str]) -> tuple[int, ...]:
    """Returns the ids, such as BOS, that transformers puts before a text. oxjax's own tokenizers have none."""
    if not (path := folder / JSON_FILE).is_file():
        wanted = _settings(folder).get("add_bos_token") and "bos_token" in roles
        return (codec.special[roles["bos_token"]],) if wanted else ()
    post_processor = json.loads(path.read_bytes()).get("post_processor") or {}
    ids: list[int] = []
    try:
        for step in post_processor.get("processors", [post_processor]):
            for piece in itertools.takewhile(lambda piece: "SpecialToken" in piece, step.get("single", [])):
                ids += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    except (AttributeError, KeyError, TypeError):
        raise UserError(f"the tokenizer {path} has a post_processor that cannot be read") from None
    return tuple(ids)


def _settings(folder: Path) -> dict[str, Any]:
    found = (files.json_in(folder, name) for name in (ROLES_FILE, SETTINGS_FILE))
    settings = {key: x for fields in found for key, x in fields.items() if x is not None}
    files.require_version(folder / SETTINGS_FILE, settings.get("format_version", 1), FORMAT_VERSION)
    if (folder / TEMPLATE_FILE).is_file():  # The file overrides the setting, as in transformers.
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

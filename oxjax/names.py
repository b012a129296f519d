"""What a name for data or a tokenizer means when it is no file."""

import re
from pathlib import Path

RANDOM = "random"  # In place of the data paths: dummy tokens.
BUILT_IN_TOKENIZERS = ("bytes", "cl100k_base", "o200k_base", "llama3", "deepseek_v3")
HUB_TOKENIZERS = {"gpt2": "openai-community/gpt2"}
CONFIG_SUFFIXES = (".py", ".json", ".yaml", ".yml")
HUB_ID = re.compile(r"(?P<path>\w[\w.-]*/\w[\w.-]*)(:(?P<name>[\w.-]+))?(@(?P<revision>[\w./-]+))?", re.ASCII)
FILE_NAME = re.compile(r"\.(txt|md|jsonl?|[ct]sv|parquet|arrow|bin|gz|zst|model)$", re.IGNORECASE)
MODEL_PATH = re.compile(r"^(runs|checkpoints|configs)/|:|\.(py|ya?ml|safetensors|gguf|pth?)$", re.IGNORECASE)


def is_hub_id(name: str) -> bool:
    """`owner/name`, unless it is on disk or looks like a mistyped path."""
    return bool(HUB_ID.fullmatch(name)) and not FILE_NAME.search(name) and not Path(name.partition("/")[0]).exists()


def is_hub_model(name: str) -> bool:
    """As `is_hub_id`. What oxjax itself would write, or would take as a config, is a path even if it is missing."""
    return is_hub_id(name) and not MODEL_PATH.search(name)


def is_tokenizer_name(name: str) -> bool:
    return name in (*BUILT_IN_TOKENIZERS, *HUB_TOKENIZERS) and not Path(name).exists()

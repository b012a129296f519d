"""The settings of an export."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Literal

from oxjax.config.values import Count, Rule

DType = Literal["float32", "bfloat16", "float16"]
TokenizerFile = Literal[
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
]


def _is_json_object(text: str) -> bool:
    try:
        return json.dumps(json.loads(text), allow_nan=False).startswith("{")
    except (ValueError, RecursionError):
        return False


_CLASS_NAME = re.compile(r"(?!(None|True|False)$)[A-Z]\w{0,95}", re.ASCII)
ClassName = Annotated[str, Rule(_CLASS_NAME.fullmatch, "a class name, such as MyModelForCausalLM")]
License = Annotated[str, Rule(re.compile(r"[A-Za-z\d][\w.+-]*", re.ASCII).fullmatch, "an id, such as apache-2.0")]
Line = Annotated[str, Rule(lambda text: bool(text.strip()) and text.isprintable(), "one line of text")]
JsonObject = Annotated[str, Rule(_is_json_object, "a JSON object")]


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """The folder that a run ends with, and that `pack` writes."""

    dtype: DType = "float32"  # Of the stored weights.
    max_shard_bytes: Count = 5_000_000_000  # Weights beyond this are split over several files.
    model_name: Line | None = None  # The title of the model card. None: the name of hub.repo, or of the run folder.
    license: License | None = None  # As the Hub names it, such as "apache-2.0". None: the card names no licence.
    arch_name: ClassName | None = None  # Of the PyTorch class, where no stock class fits. None: OxjaxForCausalLM.
    auto_map: bool = True  # Point AutoModelForCausalLM to the modelling files.
    write_modeling_files: bool = True  # The PyTorch source, where no stock class fits.
    write_tokenizer_files: bool = True  # The tokenizer.
    tokenizer_files: tuple[TokenizerFile, ...] = ()  # Just these, where the tokenizer has them. Empty: the first three.
    write_generation_config: bool = True  # generation_config.json, with the ids that end a text or are never drawn.
    write_readme: bool = True  # The model card, and its loss curve.
    write_training_meta: bool = True  # training_meta.json, with the recipe and the results.
    meta_extra: JsonObject = "{}"  # A JSON object of your own, kept in training_meta.json as "extra".

"""Weights with no transformers config beside them: oxidizr's, and any whose config.json is missing."""

import math
import re
from pathlib import Path

from oxjax.errors import UserError
from oxjax.exports import oxidizr
from oxjax.exports.detection import detect
from oxjax.exports.reading import Description, assembled, read_params, tokenizer_in
from oxjax.exports.tensors import Tensors, folder_of
from oxjax.model import Model
from oxjax.trained import TrainedModel

RENAMING = {  # To oxjax's names, in this order.
    r"^(model|backbone)\.": "",
    r"^embeddings?\.": "embed_tokens.",
    r"^norm_f\.": "norm.",
    r"(?<=\d)\.(input_layernorm|norm|mamba[23]\.norm)\.": ".mixer_norm.",
    r"\.post_attention_layernorm\.": ".mlp_norm.",
    r"\.(self_attn|mamba|mamba[23]\.mixer)\.": ".mixer.",
    r"\.a_log$": ".A_log",
    r"\.moe\.(router\.)?": ".mlp.",
    r"\.shared_expert\.": ".shared_experts.",
}


def describe_bare(path: Path) -> Description:
    tensors = Tensors(path)
    stored, flaw = dict(tensors.shapes), oxidizr.flawed_kind(tensors.shapes)
    ours = "layers.0.mixer_norm.weight" in stored
    try:
        given = oxidizr.given_settings(folder_of(path))
        context, vocabulary = given.pop("context", None), given.pop("vocabulary", None)
        if any(".moe.router." in name for name in stored):
            given["moe.router"] = "softmax"
        tensors.rename({name: _renamed(name) for name in stored})
        oxidizr.convert_layers(tensors)
        cfg, assumed = detect(tensors.shapes, given, 1e-6 if ours else 1e-5)
        if "mla" in cfg.kinds and "gqa.rope_factor" in given:
            raise UserError("rope_scaling is not supported in MLA layers")
    except UserError as error:
        raise UserError(f"the model cannot be told from the weights in {path}: {error}") from None
    assumptions = [f"model.{field}={value!r}" for field, value in assumed.items()]
    if "gqa" in cfg.kinds and "gqa.heads" not in given:
        assumptions.append("that attention has no window, and turns whole heads without rotary scaling")
    return Description.of_foreign(
        context,
        path=path,
        model=oxidizr.as_mamba3(cfg, tensors.shapes) if flaw == "mamba3" else cfg,
        origin="weights",
        vocabulary=vocabulary,
        tensors=tensors,
        parameters=sum(map(math.prod, stored.values())),
        assumed=tuple(assumptions),
        refusal=flaw and f"{path} has oxidizr's {oxidizr.FLAWS[flaw]}. Train its YAML config afresh with oxjax",
    )


def _renamed(name: str) -> str:
    for theirs, ours in RENAMING.items():
        name = re.sub(theirs, ours, name)
    return name


def read_bare(record: Description, dtype: str, on_host: bool) -> TrainedModel:
    if record.refusal:
        raise UserError(record.refusal)
    assert record.tensors, "`describe_bare` gives them"
    model = Model(record.model, dtype)
    params = read_params(record.tensors, model, None, "its config.json or its other weights", on_host)
    return assembled(record, model, params, tokenizer_in(folder_of(record.path), model.cfg))

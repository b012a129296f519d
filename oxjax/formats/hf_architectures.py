"""Translates between oxjax's model config and that of a stock class of transformers.

The stock classes of transformers that oxjax writes and reads: their config keys and their tensors' names.
"""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from oxjax.config.fields import Count, build, convert, flatten
from oxjax.config.model import FEED_FORWARDS, MIXERS, GQAConfig, ModelConfig
from oxjax.errors import UserError


class Stock(NamedTuple):
    architecture: str
    block: str
    keys: dict[str, tuple[str, Any]]  # By transformers' key: oxjax's field, and what transformers assumes without it.
    fixed: dict[str, Any]  # The keys of which oxjax has only this value, which is also transformers' default.
    prefix: str  # Of every tensor but the head.
    names: dict[str, str]  # The parts of tensors' names that differ: oxjax's, then transformers'.

    def name_of(self, name: str) -> str:
        """What the class calls one of oxjax's weights."""
        if name == "lm_head.weight":
            return name
        parts = "|".join(map(re.escape, self.names))
        return self.prefix + re.sub(parts, lambda part: self.names[part[0]], f"^{name}").removeprefix("^")


def _keys(vocab_size: int, hidden_size: int, layers: int, tied: bool) -> dict[str, tuple[str, Any]]:
    return {
        "vocab_size": ("vocab_size", vocab_size),
        "hidden_size": ("hidden_size", hidden_size),
        "num_hidden_layers": ("num_layers", layers),
        "tie_word_embeddings": ("tie_embeddings", tied),
    }


def _attention_keys(width: int, kv_heads: int | None, head_dim: int | None) -> dict[str, tuple[str, Any]]:
    return {
        "rms_norm_eps": ("norm_eps", 1e-6),
        "intermediate_size": ("mlp.width", width),
        "num_attention_heads": ("gqa.heads", 32),
        "num_key_value_heads": ("gqa.kv_heads", kv_heads),
        "head_dim": ("gqa.head_dim", head_dim),
        "rope_theta": ("gqa.rope_theta", 10_000.0),
    }


_ATTENTION = {"hidden_act": "silu", "attention_bias": False}
_MAMBA = {"hidden_act": "silu", "use_bias": False, "use_conv_bias": True}
_LLAMA_NAMES = {
    ".mixer.": ".self_attn.",
    ".mixer_norm.": ".input_layernorm.",
    ".mlp_norm.": ".post_attention_layernorm.",
}
_MAMBA_NAMES = {"^embed_tokens.": "^embeddings.", "^norm.": "^norm_f.", ".mixer_norm.": ".norm."}
_MAMBA1_KEYS = {
    "layer_norm_epsilon": ("norm_eps", 1e-5),
    "expand": ("mamba1.expand", 2),
    "state_size": ("mamba1.state_size", 16),
    "time_step_rank": ("mamba1.dt_rank", "auto"),
    "conv_kernel": ("mamba1.conv_size", 4),
}
_MAMBA2_KEYS = {
    "layer_norm_epsilon": ("norm_eps", 1e-5),
    "num_heads": ("mamba2.heads", 128),
    "head_dim": ("mamba2.head_dim", 64),
    "state_size": ("mamba2.state_size", 128),
    "n_groups": ("mamba2.groups", 8),
    "conv_kernel": ("mamba2.conv_size", 4),
}
CLASSES = {  # By `model_type`.
    "llama": Stock(
        "LlamaForCausalLM",
        "gqa+mlp",
        _keys(32_000, 4096, 32, tied=False) | _attention_keys(11_008, None, None),
        _ATTENTION | {"mlp_bias": False},
        "model.",
        _LLAMA_NAMES,
    ),
    "qwen3": Stock(
        "Qwen3ForCausalLM",
        "gqa+mlp",
        _keys(151_936, 4096, 32, tied=False) | _attention_keys(22_016, 32, 128),
        _ATTENTION,
        "model.",
        _LLAMA_NAMES,
    ),
    "mamba": Stock(
        "MambaForCausalLM", "mamba1", _keys(50_280, 768, 32, True) | _MAMBA1_KEYS, _MAMBA, "backbone.", _MAMBA_NAMES
    ),
    "mamba2": Stock(
        "Mamba2ForCausalLM", "mamba2", _keys(32_768, 4096, 64, False) | _MAMBA2_KEYS, _MAMBA, "backbone.", _MAMBA_NAMES
    ),
}


T = TypeVar("T")
Fields = dict[str, Any]
EVERY_CLASS = {"quantization_config": None, "is_causal": True, "partial_rotary_factor": 1.0}  # As `Stock.fixed`.
LLAMA3_KEYS = {
    "factor": "gqa.rope_factor",
    "low_freq_factor": "gqa.rope_low_turns",
    "high_freq_factor": "gqa.rope_high_turns",
    "original_max_position_embeddings": "gqa.rope_original_len",
}
NO_LIMITS = ([0, math.inf], [0, {"__float__": "Infinity"}])  # As transformers 4 and 5 write Mamba-2's limits on Δ.


def to_hf_config(cfg: ModelConfig, seq_len: int) -> Fields | None:
    """The config of the class that holds `cfg` exactly, if one does, in keys that transformers 4 and 5 both read."""
    cfg = canonical(cfg)
    ours = dict(flatten(dataclasses.asdict(cfg)))
    for model_type, stock in CLASSES.items():
        fields: Fields = {"model_type": model_type, "architectures": [stock.architecture], **stock.fixed}
        fields |= {key: ours[field] for key, (field, _) in stock.keys.items()}
        if stock.block == "gqa+mlp":
            fields["max_position_embeddings"] = seq_len
            if cfg.gqa.rope_factor != 1:
                fields["rope_scaling"] = {"rope_type": "llama3"} | {k: ours[field] for k, field in LLAMA3_KEYS.items()}
        if model_type == "qwen3" and cfg.gqa.window:
            fields |= {"use_sliding_window": True, "sliding_window": cfg.gqa.window, "max_window_layers": 0}
        if model_type == "mamba2":
            expand, rest = divmod(cfg.mamba2.heads * cfg.mamba2.head_dim, cfg.hidden_size)
            fields |= {"expand": expand, "chunk_size": cfg.mamba2.chunk_size}
            if rest:
                continue
        if model_type == "llama" and cfg.hidden_size % cfg.gqa.heads:  # Its config class refuses this.
            continue
        if canonical(from_hf_config(fields)) == cfg:  # So no setting, however new, is lost on the way.
            return fields
    return None


def canonical(cfg: ModelConfig) -> ModelConfig:
    """One spelling for all the configs that compute the same function of their weights."""
    plain, gqa = ModelConfig(), cfg.gqa
    gqa = dataclasses.replace(gqa, rotary_dim=None) if gqa.rotary_dim == gqa.head_dim else gqa
    if gqa.rope_factor == 1:
        idle = (field.removeprefix("gqa.") for field in LLAMA3_KEYS.values())
        gqa = dataclasses.replace(gqa, **{name: getattr(GQAConfig, name) for name in idle})
    cfg = dataclasses.replace(
        cfg,
        pattern=tuple("+".join(filter(None, block)) for block in cfg.blocks),
        init_std=plain.init_std,
        residual_dtype="float32" if cfg.residual_dtype == "auto" else cfg.residual_dtype,  # It follows the precision.
        gqa=gqa,
        mamba1=dataclasses.replace(cfg.mamba1, dt_rank=cfg.mamba1.dt_rank or math.ceil(cfg.hidden_size / 16)),
        mamba2=dataclasses.replace(cfg.mamba2, chunk_size=plain.mamba2.chunk_size),
    )
    return dataclasses.replace(cfg, **{kind: getattr(plain, kind) for kind in {*MIXERS, *FEED_FORWARDS} - cfg.kinds})


def from_hf_config(fields: Fields) -> ModelConfig:
    """The model of a transformers config. Keys that the class does not read are passed over, as it does."""
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in CLASSES:
        raise UserError(f"model_type={model_type!r} is not supported: oxjax loads {', '.join(CLASSES)} and its own")
    stock = CLASSES[model_type]
    for key, only in (stock.fixed | EVERY_CLASS).items():
        if fields.get(key) not in (None, only) and (key, fields[key]) != ("hidden_act", "swish"):
            wanted = f"it can only be {only!r}" if only is not None else "use the model's unquantised weights"
            raise UserError(f"{key}={fields[key]!r:.80} is not supported: {wanted}")
    values = {field: fields.get(key, default) for key, (field, default) in stock.keys.items()}
    values["vocab_size"] = convert(Count, values["vocab_size"], "vocab_size")
    if stock.block == "gqa+mlp":
        heads = convert(Count, values["gqa.heads"], "num_attention_heads")
        implied = {"gqa.kv_heads": heads, "gqa.head_dim": convert(Count, values["hidden_size"], "hidden_size") // heads}
        values |= {field: value for field, value in implied.items() if values[field] is None} | rotary_settings(fields)
    if model_type == "qwen3":
        layers = convert(Count, values["num_layers"], "num_hidden_layers")
        values |= {"gqa.qk_norm": True, "gqa.window": _window(fields, layers)}
    if values.get("mamba1.dt_rank") == "auto":
        values["mamba1.dt_rank"] = None
    if model_type == "mamba2":
        values["mamba2.norm_eps"] = values["norm_eps"]
        if (limits := fields.get("time_step_limit")) not in (None, *NO_LIMITS):
            raise UserError(f"time_step_limit={limits!r} is not supported: oxjax's Mamba-2 does not clip its steps")
    return model_config(values | {"pattern": [stock.block]})


def model_config(values: Fields) -> ModelConfig:
    """From fields by their dotted names."""
    nested: Fields = {}
    for name, value in values.items():
        section, _, field = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[field] = value
    return build(ModelConfig, nested, "model.")


def rotary_settings(fields: Fields) -> Fields:
    """transformers 4 has `rope_theta` and `rope_scaling`, and 5 has both in `rope_parameters`."""
    key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    rope = fields.get(key) or {}
    kind = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else None
    if kind not in ("default", "llama3"):
        raise UserError(f"{key}={rope!r:.120} is not supported: the rope_type can only be default or llama3")
    scaling = LLAMA3_KEYS if kind == "llama3" else {}
    if missing := scaling.keys() - rope.keys():
        raise UserError(f"{key} lacks {', '.join(sorted(missing))}")
    known = {"rope_type", "type", "rope_theta", *scaling}
    if others := sorted(k for k, value in rope.items() if k not in known and value not in (None, EVERY_CLASS.get(k))):
        raise UserError(f"{key} has {others[0]}={rope[others[0]]!r:.80}, which is not supported")
    return {field: rope[k] for k, field in (scaling | {"rope_theta": "gqa.rope_theta"}).items() if k in rope}


def _window(fields: Fields, layers: int) -> Any:
    """Qwen3 chooses layer by layer, and oxjax for all of them."""
    window = fields.get("sliding_window", 4096) if fields.get("use_sliding_window") else None
    first = convert(int, fields.get("max_window_layers", 28), "max_window_layers") if window else layers
    kinds = fields.get("layer_types") or [
        "sliding_attention" if i >= first else "full_attention" for i in range(layers)
    ]
    if kinds == ["full_attention"] * layers:
        return None
    if kinds != ["sliding_attention"] * layers or not window:
        raise UserError("layer_types or max_window_layers is not supported: all layers or none must have the window")
    return window


def to_hf_weights(cfg: ModelConfig, tensors: Mapping[str, T]) -> dict[str, T]:
    """For a `cfg` that has a `to_hf_config`. Only the names change."""
    stock = next(stock for stock in CLASSES.values() if {stock.block} == set(canonical(cfg).pattern))
    return {stock.name_of(name): tensor for name, tensor in tensors.items()}

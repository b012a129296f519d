"""The transformers architectures that oxjax reads and writes: Llama, Qwen3, Mamba and Mamba-2.

Each is one row of `ARCHITECTURES`, which serves import and export alike. A model is exported as an architecture only if
importing that config gives the same model back, so no setting can be lost on the way.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from oxjax.config.fields import Count, Few, build, convert, flatten
from oxjax.config.model import FEED_FORWARDS, MIXERS, GQAConfig, ModelConfig
from oxjax.config.schema import ExportConfig
from oxjax.errors import UserError

T = TypeVar("T")
Fields = dict[str, Any]  # The keys of a transformers config, or oxjax's fields by their dotted names.
Keys = dict[str, tuple[str, Any]]  # For each key of transformers: oxjax's field, and transformers' default.
OWN_CLASS, SUBCLASS_MODULE = "OxjaxForCausalLM", "modeling_named"  # They hold every other model.
ALWAYS_FIXED = {"quantization_config": None, "is_causal": True, "partial_rotary_factor": 1.0}
LLAMA3_KEYS = {
    "factor": "gqa.rope_factor",
    "low_freq_factor": "gqa.rope_low_turns",
    "high_freq_factor": "gqa.rope_high_turns",
    "original_max_position_embeddings": "gqa.rope_original_len",
}
NO_LIMITS = ([0, math.inf], [0, {"__float__": "Infinity"}])  # Mamba-2's unlimited Δ in transformers 4 and 5.


@dataclass(frozen=True, kw_only=True)
class Architecture:
    class_name: str
    block: str  # Every layer is this block.
    keys: Keys
    fixed: Fields  # oxjax supports only this value of each key, which is also transformers' default.
    prefix: str  # It begins the name of every tensor but the LM head.
    renames: dict[str, str]  # Maps parts of oxjax's weight names to transformers'. ^ marks the start of a name.
    # Derives the fields that no single key gives, from the config's keys and the fields that `keys` gave.
    read: Callable[[Fields, Fields], Fields]
    # Derives the remaining keys from the model and its context length, or returns None if the class cannot hold it.
    write: Callable[[ModelConfig, int], Fields | None] = lambda cfg, context: {}

    def tensor_name(self, name: str) -> str:
        """Returns transformers' name for one of oxjax's weights."""
        if name == "lm_head.weight":
            return name
        parts = "|".join(map(re.escape, self.renames))
        return self.prefix + re.sub(parts, lambda part: self.renames[part[0]], f"^{name}").removeprefix("^")


def _read_llama(config: Fields, ours: Fields) -> Fields:
    heads = convert(Count, ours["gqa.heads"], "num_attention_heads")
    implied = {"gqa.kv_heads": heads, "gqa.head_dim": convert(Count, ours["hidden_size"], "hidden_size") // heads}
    return {field: value for field, value in implied.items() if ours[field] is None} | rope_settings(config)


def _read_qwen3(config: Fields, ours: Fields) -> Fields:
    """Qwen3 chooses the sliding window layer by layer, and oxjax for all layers at once."""
    layers = convert(Few, ours["num_layers"], "num_hidden_layers")
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    first = convert(int, config.get("max_window_layers", 28), "max_window_layers") if window else layers
    implied = ["sliding_attention" if i >= first else "full_attention" for i in range(layers)]
    kinds = config.get("layer_types") or implied
    if kinds == ["full_attention"] * layers:
        window = None
    elif kinds != ["sliding_attention"] * layers or not window:
        raise UserError("layer_types or max_window_layers is not supported: all layers or none must have the window")
    return _read_llama(config, ours) | {"gqa.qk_norm": True, "gqa.window": window}


def _read_mamba(config: Fields, ours: Fields) -> Fields:
    return {"mamba1.dt_rank": None} if ours["mamba1.dt_rank"] == "auto" else {}


def _read_mamba2(config: Fields, ours: Fields) -> Fields:
    limits = config.get("time_step_limit")
    if limits not in (None, *NO_LIMITS):
        raise UserError(f"time_step_limit={limits!r} is not supported: oxjax's Mamba-2 does not clip its steps")
    return {"mamba2.norm_eps": ours["norm_eps"]}


def _write_attention(cfg: ModelConfig, context: int) -> Fields:
    config: Fields = {"max_position_embeddings": context}
    if cfg.gqa.rope_factor != 1:
        scaling = {key: getattr(cfg.gqa, field.removeprefix("gqa.")) for key, field in LLAMA3_KEYS.items()}
        config["rope_scaling"] = {"rope_type": "llama3", **scaling}
    return config


def _write_llama(cfg: ModelConfig, context: int) -> Fields | None:
    """LlamaConfig refuses a width that the heads do not divide."""
    return None if cfg.hidden_size % cfg.gqa.heads else _write_attention(cfg, context)


def _write_qwen3(cfg: ModelConfig, context: int) -> Fields:
    window = {"use_sliding_window": True, "sliding_window": cfg.gqa.window, "max_window_layers": 0}
    return _write_attention(cfg, context) | (window if cfg.gqa.window else {})


def _write_mamba2(cfg: ModelConfig, context: int) -> Fields | None:
    expand, remainder = divmod(cfg.mamba2.heads * cfg.mamba2.head_dim, cfg.hidden_size)
    return None if remainder else {"expand": expand, "chunk_size": cfg.mamba2.chunk_size}


def _size_keys(vocab_size: int, hidden_size: int, layers: int, tied: bool) -> Keys:
    return {
        "vocab_size": ("vocab_size", vocab_size),
        "hidden_size": ("hidden_size", hidden_size),
        "num_hidden_layers": ("num_layers", layers),
        "tie_word_embeddings": ("tie_embeddings", tied),
    }


def _attention_keys(width: int, kv_heads: int | None, head_dim: int | None) -> Keys:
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
ARCHITECTURES = {  # By `model_type`.
    "llama": Architecture(
        class_name="LlamaForCausalLM",
        block="gqa+mlp",
        keys=_size_keys(32_000, 4096, 32, tied=False) | _attention_keys(11_008, None, None),
        fixed=_ATTENTION | {"mlp_bias": False},
        prefix="model.",
        renames=_LLAMA_NAMES,
        read=_read_llama,
        write=_write_llama,
    ),
    "qwen3": Architecture(
        class_name="Qwen3ForCausalLM",
        block="gqa+mlp",
        keys=_size_keys(151_936, 4096, 32, tied=False) | _attention_keys(22_016, 32, 128),
        fixed=_ATTENTION,
        prefix="model.",
        renames=_LLAMA_NAMES,
        read=_read_qwen3,
        write=_write_qwen3,
    ),
    "mamba": Architecture(
        class_name="MambaForCausalLM",
        block="mamba1",
        keys=_size_keys(50_280, 768, 32, tied=True) | _MAMBA1_KEYS,
        fixed=_MAMBA,
        prefix="backbone.",
        renames=_MAMBA_NAMES,
        read=_read_mamba,
    ),
    "mamba2": Architecture(
        class_name="Mamba2ForCausalLM",
        block="mamba2",
        keys=_size_keys(32_768, 4096, 64, tied=False) | _MAMBA2_KEYS,
        fixed=_MAMBA,
        prefix="backbone.",
        renames=_MAMBA_NAMES,
        read=_read_mamba2,
        write=_write_mamba2,
    ),
}


def from_hf_config(config: Fields) -> ModelConfig:
    """Translates a transformers config. Keys that its class does not read are ignored here too."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        supported = ", ".join(ARCHITECTURES)
        raise UserError(f"model_type={model_type!r} is not supported: oxjax loads {supported} and its own")
    architecture = ARCHITECTURES[model_type]
    if config.get("auto_map") and config.get("architectures") not in (None, [], [architecture.class_name]):
        raise UserError(
            f"architectures={config['architectures']!r:.80} is the model's own code, which oxjax does not run: if it "
            f"computes what {architecture.class_name} does, remove auto_map from a copy of the config"
        )
    for key, only in (architecture.fixed | ALWAYS_FIXED).items():
        if config.get(key) not in (None, only) and (key, config[key]) != ("hidden_act", "swish"):
            advice = f"it can only be {only!r}" if only is not None else "use the model's unquantised weights"
            raise UserError(f"{key}={config[key]!r:.80} is not supported: {advice}")
    ours = {field: config.get(key, default) for key, (field, default) in architecture.keys.items()}
    ours["vocab_size"] = convert(Count, ours["vocab_size"], "vocab_size")
    return model_config(ours | architecture.read(config, ours) | {"pattern": [architecture.block]})


def to_hf_config(cfg: ModelConfig, context: int) -> Fields | None:
    """Returns the config of the architecture that holds `cfg` exactly, if any. transformers 4 and 5 both read it."""
    cfg = canonical(cfg)
    ours = dict(flatten(dataclasses.asdict(cfg)))
    for model_type, architecture in ARCHITECTURES.items():
        derived = architecture.write(cfg, context)
        if derived is None:
            continue
        config = {"model_type": model_type, "architectures": [architecture.class_name], **architecture.fixed}
        config |= {key: ours[field] for key, (field, _) in architecture.keys.items()} | derived
        if canonical(from_hf_config(config)) == cfg:
            return config
    return None


def to_hf_weights(cfg: ModelConfig, weights: Mapping[str, T]) -> dict[str, T]:
    """Renames the weights of a model for which `to_hf_config` finds an architecture. No value changes."""
    architecture = next(one for one in ARCHITECTURES.values() if {one.block} == set(canonical(cfg).pattern))
    return {architecture.tensor_name(name): weight for name, weight in weights.items()}


def own_class_reference(settings: ExportConfig) -> str:
    """Returns `module.Class` for an export that carries its own PyTorch source."""
    return f"{SUBCLASS_MODULE}.{settings.arch_name}" if settings.arch_name else f"modeling_oxjax.{OWN_CLASS}"


def canonical(cfg: ModelConfig) -> ModelConfig:
    """Maps all configs that compute the same function of their weights to one config."""
    defaults, gqa = ModelConfig(), cfg.gqa
    gqa = dataclasses.replace(gqa, rotary_dim=None) if gqa.rotary_dim == gqa.head_dim else gqa
    if gqa.rope_factor == 1:
        unused = (field.removeprefix("gqa.") for field in LLAMA3_KEYS.values())
        gqa = dataclasses.replace(gqa, **{name: getattr(GQAConfig, name) for name in unused})
    cfg = dataclasses.replace(
        cfg,
        pattern=tuple("+".join(filter(None, block)) for block in cfg.blocks),
        init_std=defaults.init_std,
        residual_dtype="float32" if cfg.residual_dtype == "auto" else cfg.residual_dtype,  # It follows the precision.
        gqa=gqa,
        mamba1=dataclasses.replace(cfg.mamba1, dt_rank=cfg.mamba1.dt_rank or math.ceil(cfg.hidden_size / 16)),
        mamba2=dataclasses.replace(cfg.mamba2, chunk_size=defaults.mamba2.chunk_size),
    )
    return dataclasses.replace(cfg, **{kind: getattr(defaults, kind) for kind in {*MIXERS, *FEED_FORWARDS} - cfg.kinds})


def model_config(values: Fields) -> ModelConfig:
    """Builds a model config from fields with dotted names, such as `gqa.heads`."""
    nested: Fields = {}
    for name, value in values.items():
        section, _, field = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[field] = value
    return build(ModelConfig, nested, "model.")


def rope_settings(fields: Fields) -> Fields:
    """Reads RoPE's settings: `rope_theta` and `rope_scaling` in transformers 4, `rope_parameters` in 5."""
    key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    rope = fields.get(key) or {}
    kind = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else None
    if kind not in ("default", "llama3"):
        raise UserError(f"{key}={rope!r:.120} is not supported: the rope_type can only be default or llama3")
    scaling = LLAMA3_KEYS if kind == "llama3" else {}
    if missing := scaling.keys() - rope.keys():
        raise UserError(f"{key} lacks {', '.join(sorted(missing))}")
    known = {"rope_type", "type", "rope_theta", *scaling}
    if others := sorted(k for k, value in rope.items() if k not in known and value not in (None, ALWAYS_FIXED.get(k))):
        raise UserError(f"{key} has {others[0]}={rope[others[0]]!r:.80}, which is not supported")
    return {field: rope[k] for k, field in (scaling | {"rope_theta": "gqa.rope_theta"}).items() if k in rope}

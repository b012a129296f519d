"""The stock classes of transformers that oxjax writes and reads: their config keys and their tensors' names."""

import re
from typing import Any, NamedTuple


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

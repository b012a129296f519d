"""Translates the YAML of oxidizr, a Rust trainer. Its Mamba is not causal, so the papers' layers are used."""

from typing import Literal

from oxjax.compat.translation import Translation
from oxjax.config.fields import Count, Natural
from oxjax.errors import UserError

NAME = "oxidizr"
REQUIRED = {
    "model.hidden_size": "model.hidden_size",
    "model.num_layers": "model.num_layers",
    "model.vocab_size": "model.vocab_size",
    "model.max_seq_len": "train.seq_len",
    "trainer.learning_rate": "optim.adamw_lr",
    "trainer.batch_size": "train.batch_size",
}
OPTIONAL = {
    "model.dtype": ("train.dtype", "float32"),
    "trainer.gradient_accumulation": ("train.grad_accum", None),
    "trainer.num_epochs": ("train.epochs", None),
    "trainer.checkpoint_dir": ("workdir", None),
    "trainer.log_interval": ("log.every", None),
    "trainer.save_interval": ("checkpoint.every", None),
    "trainer.max_checkpoints": ("checkpoint.keep", 10),
    "trainer.load_balance_alpha": ("loss.balance", None),
}
FIXED = {
    "model.tie_embeddings": False,
    "model.norm_eps": 1e-5,
    "data.paths": ("random",),
    "data.val_tokens": 0,
    "data.doc_masking": False,
    "train.batch_per_device": True,
    "optim.name": "adamw",
    "optim.adamw_betas": (0.9, 0.999),
    "optim.adamw_wd": 0.01,
    "optim.decay_everything": True,
    "schedule.name": "constant",
    "schedule.warmup_steps": 0,
}
SSM = {"num_heads": "heads", "head_dim": "head_dim", "state_size": "state_size", "n_groups": "groups"}
# For each kind of layer, the keys under `model` that it needs, and its fields.
LAYERS = {
    "gqa": {"num_heads": "heads", "kv_heads": "kv_heads", "rope_theta": "rope_theta"},
    "mla": {"num_heads": "heads", "d_rope": "rotary_dim"}
    | {name: name for name in ("kv_latent_dim", "q_latent_dim", "rope_theta")},
    "moe": {"num_experts": "experts", "experts_per_tok": "top_k", "intermediate_size": "width"},
    "mamba2": {f"mamba2_{key}": field for key, field in (SSM | {"conv_kernel": "conv_size"}).items()},
    "mamba3": {f"mamba2_{key}": field for key, field in SSM.items()},
}
MEANINGLESS = ("trainer.group_size", "trainer.beta_kl", "trainer.distributed.backend")
KEYS = {
    *REQUIRED,
    *OPTIONAL,
    *MEANINGLESS,
    *(f"model.{key}" for keys in LAYERS.values() for key in keys),
    *(f"model.{key}" for key in ("name", "shared_expert_enabled", "mamba_layers")),
    *(f"model.mamba2_{key}" for key in ("expand", "chunk_size")),
    *(f"model.mamba3_{key}" for key in ("enabled", "complex_rope", "mimo_rank", "use_conv")),
    *(f"trainer.{key}" for key in ("max_steps", "target_device", "distributed.enabled", "distributed.gpu_ids")),
}


def translate(t: Translation) -> None:
    t.fix(FIXED)
    for key, field in REQUIRED.items():
        t.copy(key, field)
    for key, (field, default) in OPTIONAL.items():
        t.copy(key, field, default)
    t.set("train.max_steps", t.read("trainer.max_steps", Natural, 0) or None, "trainer.max_steps")
    t.set("tokenizer.vocab_size", max(512, t["model.vocab_size"] or 0), "model.vocab_size")  # If the data is text.
    if t["train.dtype"] != "auto":
        t.set("export.dtype", t["train.dtype"], "model.dtype")
    _devices(t)

    for kind in _pattern(t):
        for key, field in LAYERS.get(kind, {}).items():
            t.copy(f"model.{key}", f"model.{kind}.{field}")
        if kind in ("gqa", "mla"):
            _head_size(t, kind)
        elif kind in ("mamba2", "mamba3"):
            _state_space(t, kind)
        elif kind == "mlp":
            t.copy("model.intermediate_size", "model.mlp.width", 4 * t["model.hidden_size"])
        elif kind == "moe":
            key = "model.shared_expert_enabled"
            t.set("model.moe.shared_experts", int(t.read(key, bool, True)), key)
    t.meaningless += t.take(*MEANINGLESS)
    t.copy("model.name", "export.model_name", None)


def _devices(t: Translation) -> None:
    device = t.read("trainer.target_device", Literal["gpu", "cpu"], "gpu")
    t.set("mesh.platform", "cpu" if device == "cpu" else "auto", "trainer.target_device")
    if not t.read("trainer.distributed.enabled", bool, False):
        if not any(f"mesh.{axis}" in t.overrides for axis in ("data", "fsdp", "tensor", "expert")):
            t.set("mesh.devices", (0,), "trainer.distributed.enabled")
    elif t["mesh.platform"] != "cpu":
        t.copy("trainer.distributed.gpu_ids", "mesh.devices", None)


def _pattern(t: Translation) -> list[str]:
    """Sets the shortest pattern that gives the file's layers, and returns their kinds."""
    depth = t.values["model.num_layers"]
    chosen = t.read("model.mamba_layers", tuple[Natural, ...], ())
    t.meaningless += [f"{i} in model.mamba_layers (past the last layer)" for i in chosen if i >= depth]
    mamba = "mamba1"
    if "model.mamba2_num_heads" in t.given:
        mamba = "mamba3" if t.read("model.mamba3_enabled", bool, False) else "mamba2"
    attention = "mla+moe" if "model.kv_latent_dim" in t.given else "gqa+mlp"
    blocks = tuple(mamba if i in chosen else attention for i in range(depth))
    period = next(n for n in range(1, depth + 1) if blocks[n:] == blocks[: depth - n])
    t.set("model.pattern", blocks[:period], "model.mamba_layers")
    return list(dict.fromkeys(kind for block in blocks for kind in block.split("+")))


def _head_size(t: Translation, kind: str) -> None:
    width, heads = t["model.hidden_size"], t[f"model.{kind}.heads"]
    if width % heads and f"model.{kind}.head_dim" not in t.overrides:
        raise UserError(f"model.num_heads={heads} must divide model.hidden_size={width}")
    for field in ("head_dim", "value_dim") if kind == "mla" else ("head_dim",):
        t.set(f"model.{kind}.{field}", width // heads, "model.hidden_size", "model.num_heads")


def _state_space(t: Translation, kind: str) -> None:
    t.copy("model.mamba2_chunk_size", f"model.{kind}.chunk_size", None)
    width, heads, size = (t.values[f"model.{name}"] for name in ("hidden_size", f"{kind}.heads", f"{kind}.head_dim"))
    if (expand := t.read("model.mamba2_expand", Count, None)) and width * expand != heads * size:
        raise UserError(
            f"model.hidden_size={width} × model.mamba2_expand={expand} must equal "
            f"model.mamba2_num_heads={heads} × model.mamba2_head_dim={size}"
        )
    if kind == "mamba3":
        rotation, rank = "model.mamba3_complex_rope", "model.mamba3_mimo_rank"
        t.set("model.mamba3.rope_fraction", 0.5 if t.read(rotation, bool, True) else 0.0, rotation)
        t.set("model.mamba3.mimo_rank", t.read(rank, Natural, 0) or 1, rank)
        if t.read("model.mamba3_use_conv", bool, False):
            t.copy("model.mamba2_conv_kernel", "model.mamba3.conv_size", 4)

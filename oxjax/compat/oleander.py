"""Translates the JSON run configuration that was published with the Oleander-150M model.

Its trainer is not public, so some meanings are inferred from the keys' names and values.
"""

import json
from typing import Any, Literal

from oxjax.compat.translation import Translation
from oxjax.config.fields import Count, Natural, Text, fields_of
from oxjax.config.schema import Config
from oxjax.errors import UserError, suggest

NAME = "Oleander"
# The preset "full", which the file's keys override. Each key sets the field of the same name, or that in RENAMED.
FULL: dict[str, dict[str, Any]] = {
    "data": {"prefetch": 6, "seed": 42, "shuffle_block_rows": 192},
    "model": {"vocab_size": 32_770, "hidden_size": 576, "mlp_hidden": 1600, "max_seq_len": 1024, "norm_eps": 1e-6}
    | {"init_std": 0.02, "tie_embeddings": True, "residual_dtype": "bfloat16"},
    "model.gdn2": {"heads": 9, "head_dim": 64, "conv_size": 4, "norm_eps": 1e-5}
    | {"allow_neg_eigval": False, "gate_in_kernel": False},
    "model.gqa": {"q_heads": 9, "kv_heads": 3, "head_dim": 64, "rotary_dim": 32, "rope_theta": 1e5}
    | {"qk_norm": True, "value_residual": True},
    "train": {"micro_batch": 32, "grad_accum_steps": 16, "max_steps": 28_820, "grad_clip": 1.0, "seed": 42}
    | {"dtype": "auto"},
    "optim": {"muon_variant": "muoneq_r", "muon_lr": 0.02, "muon_momentum": 0.95, "muon_nesterov": True}
    | {"muon_ns_steps": 5, "muon_wd": 0.01, "skinny_to_adamw": False}
    | {"adamw_lr": 0.0015, "adamw_betas": (0.9, 0.95), "adamw_eps": 1e-8, "adamw_wd": 0.0},
    "schedule": {"warmup_steps": 100, "stable_until": 0.825, "decay_shape": "1-sqrt", "min_lr_ratio": 0.0},
    "tst": {"phase_fraction": 0.3, "bag_size": 6, "alog_shift_at_switch": False, "reset_opt_at_switch": False},
    "loss": {"chunk_tokens": 8192, "z_loss": 0.0},
    "compile": {"enabled": True, "precompile": True, "fallback_to_eager": True},
    "generation": {"every_n_steps": 1000, "prompt": "Once upon a time", "max_new_tokens": 64, "temperature": 0.8}
    | {"top_k": 50},
    "save": {"work_dir": None, "log_steps": 20, "eval_steps": 500, "save_steps": 500, "keep_last_n": 2}
    | {"export_dtype": "float32", "cpt_checkpoint": True, "push_steps": 500, "resume_push_steps": 500},
    "hf": {"private": True},
    "bench": {"micro_batches": (16, 32), "iters": 8, "warmup": 3, "profile": True},
}
COPIED = {f"{section}.{key}": value for section, keys in FULL.items() for key, value in keys.items()}
RENAMED = {
    "model.mlp_hidden": "model.mlp.width",
    "model.max_seq_len": "train.seq_len",
    "model.gqa.q_heads": "model.gqa.heads",
    "train.micro_batch": "train.batch_size",
    "train.grad_accum_steps": "train.grad_accum",
    "train.grad_clip": "optim.grad_clip",
    "generation.every_n_steps": "sample.every",
    "generation.prompt": "sample.prompt",
    "generation.max_new_tokens": "sample.max_tokens",
    "generation.temperature": "sample.temperature",
    "generation.top_k": "sample.top_k",
    "save.work_dir": "workdir",
    "save.log_steps": "log.every",
    "save.eval_steps": "eval.every",
    "save.save_steps": "checkpoint.every",
    "save.keep_last_n": "checkpoint.keep",
    "save.export_dtype": "export.dtype",
    "save.cpt_checkpoint": "checkpoint.cpt",
    "save.push_steps": "hub.model_every",
    "save.resume_push_steps": "hub.checkpoint_every",
    "hf.private": "hub.private",
    "bench.micro_batches": "bench.batch_sizes",
}
# Keys that are more than a copy: each one's type, and its value in the preset.
DERIVED: dict[str, tuple[Any, Any]] = {
    "model.num_groups": (Count, 7),
    "model.group_pattern": (tuple[Text, ...], ("gdn2", "gdn2", "gdn2", "gqa")),
    "model.attn_res": (bool, True),
    "data.val_rows": (Natural, 2048),
    "save.eval_batches": (Count, 64),
    "tst.enabled": (bool, True),
    "generation.enabled": (bool, True),
}
OFF_IF_NULL = ("train.grad_clip", "loss.chunk_tokens", "model.gqa.rotary_dim")
# The preset leaves these alone: the published model's name and licence are not another's.
EXPORT = {field: field for field in fields_of(Config) if field.startswith("export.write_")}
EXPORT |= {f"export.{key}": f"export.{key}" for key in ("model_name", "license", "meta_extra", "tokenizer_files")}
EXPORT |= {"model.arch_name": "export.arch_name", "hf.auto_map": "export.auto_map"}
# The keys of "diloco" are its native fields. These are the ones whose values in the preset are not the defaults.
DILOCO = {"min_workers": 2, "transport": "hub", "outer_state_rounds": 4}
DILOCO |= {"inner_steps": 500, "outer_lr": 0.7, "outer_momentum": 0.9}
DILOCO_FIELDS = [field for field in fields_of(Config) if field.startswith("diloco.")]
UPLOADS = (
    "hf.output_repo_id",
    "hf.push",
    "hf.private",
    "hf.resume_from_hub",
    "save.push_steps",
    "save.resume_push_steps",
)
KEYS = {
    *DILOCO_FIELDS,
    *UPLOADS,
    "hf.token",
    *COPIED,
    *DERIVED,
    *EXPORT,
    *("preset", "mode", "compile.mode"),
    *(f"data.{key}" for key in ("source", "dataset_repo_id", "tokenizer_id", "doc_masking")),
    *(f"data.{key}" for key in ("train_split", "val_split", "max_train_rows")),
}


def translate(t: Translation) -> None:
    t.command = t.read("mode", Literal["train", "bench"], "train")
    if (preset := t.read("preset", Text, "full")).strip().lower() != "full":
        for key in (*COPIED, *DERIVED):
            if key not in t.given and key not in t.nulls and key not in UPLOADS:
                raise UserError(f"preset={preset!r} is unknown, and {key} is left to it: give that key, or use 'full'")
    groups, group, attn_res, val_rows, eval_batches, tst, samples = (t.read(k, *how) for k, how in DERIVED.items())
    tst = tst or "tst.bag_size" in t.overrides
    switched_off = tuple(section for section, enabled in (("tst.", tst), ("generation.", samples)) if not enabled)
    for key, default in COPIED.items():
        if key in OFF_IF_NULL and key in t.nulls:
            t.set(RENAMED.get(key, key), None)
        elif not key.startswith(switched_off):
            t.copy(key, RENAMED.get(key, key), default)
    if not tst:
        t.set("tst.bag_size", 1, "tst.enabled")
    if not samples:
        t.set("sample.max_tokens", 0, "generation.enabled")

    group = [mixer.strip().lower() for mixer in group]
    for mixer in group or [""]:
        if mixer not in ("gdn2", "gqa"):
            raise UserError(f"model.group_pattern has the unknown layer {mixer!r}: {suggest(mixer, ('gdn2', 'gqa'))}")
    t.set("model.pattern", tuple(f"{mixer}+mlp" for mixer in group), "model.group_pattern")
    t.set("model.num_layers", groups * len(group), "model.num_groups", "model.group_pattern")
    t.set("model.attn_res_block", 2 * len(group) if attn_res else None, "model.attn_res")  # A block for each group.
    t.set("tokenizer.vocab_size", max(512, t["model.vocab_size"] or 0), "model.vocab_size")  # With --tokenizer none.
    t.set("train.batch_per_device", True)
    t.set("data.val_tokens", val_rows * t["train.seq_len"], "data.val_rows")
    t.set("eval.max_tokens", eval_batches * t["train.batch_size"] * t["train.seq_len"], "save.eval_batches")
    _data(t)

    _export(t)
    _hub(t)
    _diloco(t)
    t.meaningless += t.take("compile.mode")


def _export(t: Translation) -> None:
    if isinstance(extra := t.given.get("export.meta_extra"), dict):
        t.given["export.meta_extra"] = json.dumps(extra, default=str)
    for key, field in EXPORT.items():
        if t.given.get(key) == "":
            t.take(key)
        else:
            t.copy(key, field, None)


def _hub(t: Translation) -> None:
    t.unread.discard("hf.token")
    t.token = str(t.given.pop("hf.token", "")).strip() or None
    if t.read("hf.output_repo_id", str, ""):
        t.copy("hf.output_repo_id", "hub.repo")
    t.read("hf.push", bool, False)  # --push decides.
    asked = t.pushes or "hub.repo" in t.overrides
    t.set("hub.resume", t.read("hf.resume_from_hub", bool, True) and asked, "hf.resume_from_hub")
    t.waiting += [key for key in UPLOADS if key in t.given and not t.pushes]


def _diloco(t: Translation) -> None:
    t.copy("diloco.enabled", "diloco.enabled", False)
    if not t["diloco.enabled"]:  # Then the section has no effect, as the recipe says.
        t.take("diloco.")
        return
    for field in DILOCO_FIELDS:
        if t.given.get(field) == "":
            t.take(field)
        else:
            t.copy(field, field, DILOCO.get(field.removeprefix("diloco.")))


def _data(t: Translation) -> None:
    # "auto" masks where document ends can be found, which is what true does here.
    if str(t.given.get("data.doc_masking")).strip().lower() == "auto":
        t.given["data.doc_masking"] = True
    t.copy("data.doc_masking", "data.doc_masking", True)
    source = t.read("data.source", Text, "hub")
    if source.strip().lower() != "hub" and "data.paths" not in t.overrides:
        t.refusals.append(f"data.source={source!r} is unknown: give --data, or --data random for dummy tokens")
    name = t.read("data.dataset_repo_id", str, "")
    names = {"data.dataset_repo_id": name} if name else {}
    t.use_data(names, split={"data.train_split": t.read("data.train_split", Text, "train")})
    t.copy("data.tokenizer_id", "tokenizer.path", None)
    for key in ("data.val_split", "data.max_train_rows"):
        t.copy(key, key, None)

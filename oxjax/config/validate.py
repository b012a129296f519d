"""Which fields the rest of a config leaves without effect, so that setting one is never ignored in silence."""

from oxjax.config.model import FEED_FORWARDS, MIXERS
from oxjax.config.schema import Config

DECAY = ("schedule.stable_until", "schedule.decay_shape", "schedule.min_lr_ratio", "checkpoint.cpt")
NEW_TOKENIZER = tuple(f"tokenizer.{name}" for name in ("vocab_size", "kind", "special_tokens", "nfkc", "sample_bytes"))
ROPE_SCALING = tuple(f"model.gqa.rope_{name}" for name in ("original_len", "low_turns", "high_turns"))
CHUNKS = ("model.mamba2.chunk_size", "model.mamba3.chunk_size", "model.gdn2.gate_in_kernel")
SAMPLING = ("sample.every", "sample.prompt", "sample.temperature", "sample.top_k")


def why_unused(config: Config, name: str) -> str | None:
    model, optim, data, export = config.model, config.optim, config.data, config.export
    if config.init.architecture and name.startswith("model."):
        return "the architecture is that of init.path"
    for kind in {*MIXERS, *FEED_FORWARDS} - model.kinds:
        if name.startswith(f"model.{kind}.") or (kind == "moe" and name == "loss.balance"):
            return f"no layer is {kind} (see model.pattern)"
    diloco, schedule, mixers = config.diloco, config.schedule, [mixer for mixer, _ in model.blocks]
    # The fields, by the start of their names; whether they are idle; and why.
    rules: list[tuple[str | tuple[str, ...], object, str]] = [
        ("model.moe.bias_rate", model.moe.router != "sigmoid", f"model.moe.router is {model.moe.router}"),
        (ROPE_SCALING, model.gqa.rope_factor == 1, "model.gqa.rope_factor is 1"),
        ("model.gqa.rope_", model.gqa.rotary_dim == 0, "model.gqa.rotary_dim is 0"),
        ("model.gqa.value_residual", mixers.count("gqa") == 1, "only one layer is gqa"),
        (CHUNKS, config.kernels.startswith("pallas"), f"kernels is {config.kernels}"),
        (NEW_TOKENIZER, config.tokenizer.path and not config.tokenizer.create, "tokenizer.path is set"),
        (NEW_TOKENIZER, config.init.architecture, "the tokenizer is that of init.path, if it has one"),
        ("tokenizer.create", not config.tokenizer.path, "tokenizer.path is not set"),
        (("data.val_tokens", "data.val_fraction"), not data.holds_out, "validation has its own data"),
        ("data.val_fraction", data.val_tokens is not None, "data.val_tokens is set"),
        ("eval.", data.holds_out and data.val_tokens == 0, "data.val_tokens is 0"),
        ("eval.", data.holds_out and data.val_tokens is None and not data.val_fraction, "data.val_fraction is 0"),
        (("optim.muon_", "optim.skinny_"), optim.name != "muon", f"optim.name is {optim.name}"),
        ("optim.muon_nesterov", not optim.muon_momentum, "optim.muon_momentum is 0"),
        ("optim.decay_everything", not optim.adamw_wd, "optim.adamw_wd is 0"),
        (DECAY, schedule.name == "constant", "schedule.name is constant"),
        (("schedule.decay_shape", "schedule.min_lr_ratio"), schedule.stable_until == 1, "schedule.stable_until is 1"),
        ("schedule.decay_shape", schedule.min_lr_ratio == 1, "schedule.min_lr_ratio is 1"),
        ("schedule.warmup_steps", schedule.warmup_fraction is not None, "schedule.warmup_fraction is set"),
        (("tst.phase_", "tst.alog_", "tst.reset_"), config.tst.bag_size == 1, "tst.bag_size is 1"),
        (("tst.alog_", "tst.reset_"), config.tst.phase_fraction in (0, 1), "tst.phase_fraction leaves no switch"),
        ("tst.alog_", not model.kinds & {"mamba1", "mamba2", "gdn2"}, "no layer has an A_log"),
        (("init.checkpoint", "init.state", "init.architecture"), not config.init.path, "init.path is not set"),
        (("compile.precompile", "compile.fallback_"), not config.compile.enabled, "compile.enabled is false"),
        ("export.auto_map", not export.write_modeling_files, "export.write_modeling_files is false"),
        ("export.tokenizer_files", not export.write_tokenizer_files, "export.write_tokenizer_files is false"),
        ("export.meta_extra", not export.write_training_meta, "export.write_training_meta is false"),
        (("hub.private", "hub.model_every", "hub.checkpoint_every"), not config.hub.push, "hub.push is false"),
        ("hub.resume", not config.hub.repo, "hub.repo is not set"),
        (SAMPLING, not config.sample.max_tokens, "sample.max_tokens is 0"),
        ("sample.top_k", not config.sample.temperature, "sample.temperature is 0"),
        ("sample.temperature", config.sample.top_k == 1, "sample.top_k is 1"),
        ("diloco.", not diloco.enabled and name != "diloco.enabled", "diloco.enabled is false"),
        ("diloco.support_repo_id", not diloco.on_hub, "diloco.transport is local"),
        ("diloco.local_dir", diloco.on_hub, "diloco.transport is hub"),
        (("diloco.outer_nesterov", "diloco.outer_state_"), not diloco.outer_momentum, "diloco.outer_momentum is 0"),
        ("diloco.quorum_grace_s", diloco.min_workers == diloco.n_workers, "diloco.min_workers is all the workers"),
        ("diloco.outlier_factor", diloco.n_workers == 1, "diloco.n_workers is 1"),
        ("diloco.og_push_rounds", not (config.hub.push and config.hub.repo), "nothing is pushed to hub.repo"),
        ("diloco.sample_every_rounds", not config.sample.max_tokens, "sample.max_tokens is 0"),
        (("sample.every", "hub.model_every"), diloco.enabled, "DiLoCo's leader does that by rounds"),
        (("hub.checkpoint_every", "hub.resume"), diloco.enabled, "DiLoCo's workers resume from their shared store"),
    ]
    return next((reason for fields, idle, reason in rules if idle and name.startswith(fields)), None)

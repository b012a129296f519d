"""CONFIG and the flags that change it: oxjax's short forms, oxidizr's and xtrain's."""

import argparse
import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from oxjax.cli.arguments import PREFIX, only_one
from oxjax.compat import oxidizr
from oxjax.config.fields import Count, convert
from oxjax.config.schema import Config
from oxjax.config_loader import Loaded, Source
from oxjax.errors import UserError

log = logging.getLogger(__name__)


class Flag(NamedTuple):
    field: str
    metavar: str  # Empty for a switch.
    help: str


READING = {
    "--split": Flag("data.split", "NAME", "of a Hugging Face data set, such as train[:1000]"),
    "--column": Flag("data.column", "NAME", "of records (default: text, content or input_ids)"),
    "--separator": Flag("data.separator", "TEXT", "between a text file's documents: <|endoftext|>, blank-lines, ..."),
}
SHORT_FORMS = {
    "--data": Flag("data.paths", "PATH", "a file, folder, glob or Hub id, or random"),
    "--val-data": Flag("data.val_paths", "PATH", "validate on this, and hold nothing out"),
    **READING,
    "--tokenizer": Flag("tokenizer.path", "PATH", "a file, folder, Hub id or name such as gpt2; none trains one"),
    "--vocab-size": Flag("tokenizer.vocab_size", "N", "of a tokenizer that is trained, special tokens included"),
    "--from": Flag("init.path", "MODEL", "go on training this model, with its architecture and its tokenizer"),
    "--workdir": Flag("workdir", "DIR", "the run folder (default: runs/<config name>)"),
    "--max-steps": Flag("train.max_steps", "N", "the length of the run; for an oxidizr file, a limit on its epochs"),
    "--max-minutes": Flag("train.max_minutes", "M", "train for so long, with the decay fitted into it"),
    "--batch-size": Flag("train.batch_size", "N", "sequences in a step: in all, or per device for foreign configs"),
    "--seq-len": Flag("train.seq_len", "N", "tokens in a row"),
    "--grad-accum": Flag("train.grad_accum", "N", "multiplies --batch-size; the run derives its own micro-batches"),
    "--dtype": Flag("train.dtype", "TYPE", "auto, float32, bfloat16 or float16; also f32, bf16, fp16 and so on"),
}
OXIDIZR = {
    "--max-checkpoints": Flag("checkpoint.keep", "N", "the latest checkpoints to keep; 0 keeps all"),
    "--prefetch": Flag("data.prefetch", "N", "batches prepared ahead"),
    "--target-device": Flag("mesh.platform", "gpu|cpu", "gpu falls back to the CPU if there is none"),
    "--gpus": Flag("mesh.devices", "0,1", "the indices of the devices to use"),
}
XTRAIN = {
    "--heads": Flag("model.gqa.heads", "N", "attention heads; the width becomes heads × head size"),
    "--head-dim": Flag("model.gqa.head_dim", "N", "the size of a head"),
    "--layers": Flag("model.num_layers", "N", "the depth"),
    "--ffn": Flag("model.mlp.width", "N", "the width of the MLPs"),
    "--steps": Flag("train.max_steps", "N", "the length of the run"),
    "--batch": Flag("train.batch_size", "N", "as --batch-size"),
    "--seq": Flag("train.seq_len", "N", "as --seq-len"),
    "--max-lr": Flag("optim.adamw_lr", "RATE", "AdamW's peak rate"),
    "--val-tokens": Flag("data.val_tokens", "N", "tokens held out from the end"),
    "--eval-every": Flag("eval.every", "N", "steps between validations"),
}
BENCH = {
    "--iters": Flag("bench.iters", "N", "timed steps (default: 8)"),
    "--warmup": Flag("bench.warmup", "N", "untimed steps before them (default: 2)"),
}
HUB = {
    "--repo": Flag("hub.repo", "OWNER/NAME", "a Hub repository to resume from, and for --push"),
    "--push": Flag("hub.push", "", "upload the model and checkpoints as it goes"),
}
FIELD_OF = {name: flag.field for name, flag in (SHORT_FORMS | OXIDIZR | XTRAIN | BENCH | HUB).items()}
REPEATABLE = ("--data", "--val-data", "--split", "--column")
SYNC_BACKENDS = ("cpu", "single", "none", "cpu_staging", "cpustaging", "nccl")
OXIDIZR_DEFAULT, XTRAIN_PRESET = "models/nano.yaml", "tiny"


def add_config(parser: argparse.ArgumentParser, metavar: str = "CONFIG", acts: Callable[[str], bool] = bool) -> None:
    """One command line serves every command, but `--help` lists only the flags of the fields on which it `acts`."""
    text = "a preset's name, a run folder, or a config file: .py, .json, or oxidizr's, krill's or Oleander's"
    text += {"DATA": "; or the data, as for --data", "MODEL": "; or a model"}.get(metavar.partition("|")[2], "")
    parser.add_argument("first", nargs="?", metavar=metavar, help=text)
    parser.add_argument("-f", "--config", help="CONFIG, as a flag")
    add_flags(parser, SHORT_FORMS, acts)
    add_flags(parser.add_argument_group("oxidizr's flags"), OXIDIZR, acts)
    parser.add_argument("--sync-backend", type=str.lower, choices=SYNC_BACKENDS, help=argparse.SUPPRESS)
    title = f"xtrain's flags (with no CONFIG, for the preset {XTRAIN_PRESET})"
    add_flags(parser.add_argument_group(title), XTRAIN, acts)
    parser.epilog = "Any field can be set with --config.a.b=value, such as --config.train.seq_len=1024."
    parser.set_defaults(takes_config=True)


def add_flags(parser: Any, flags: dict[str, Flag], acts: Callable[[str], bool] = bool) -> None:
    for name, (field, metavar, text) in flags.items():
        text += "; may be repeated" * (name in REPEATABLE)
        value = {"metavar": metavar, "action": "append" if name in REPEATABLE else "store"}
        how = value if metavar else {"action": "store_const", "const": True}
        names = ("-d", name) if name == "--data" else (name,)
        parser.add_argument(*names, dest=name, help=text if acts(field) else argparse.SUPPRESS, **how)


def _given(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in FIELD_OF and value is not None}


def source_of(args: argparse.Namespace, what: str = "CONFIG, such as nano or configs/nano.py") -> str:
    named = args.first, args.config, vars(args).get("model")
    if named == (None, None, None):
        if _given(args).keys() & XTRAIN:
            return XTRAIN_PRESET
        if Path(OXIDIZR_DEFAULT).is_file():
            log.info("No CONFIG is given, so it is %s", OXIDIZR_DEFAULT)
            return OXIDIZR_DEFAULT
    return only_one(what, *named)


def overrides_of(args: argparse.Namespace) -> dict[str, Any]:
    """The fields that flags set directly."""
    values = _given(args)
    flags: dict[str, str] = {}
    if args.sync_backend:
        log.warning("--sync-backend has no meaning in oxjax, where XLA sums the gradients")
    if "--target-device" in values:
        device = convert(Literal["gpu", "cpu"], values["--target-device"], "--target-device")
        values["--target-device"] = "cpu" if device == "cpu" else "auto"
    for name in values:
        if (field := FIELD_OF[name]) in args.overrides:
            raise UserError(f"{field} is set both by its short flag and by {PREFIX}{field}: keep one")
        if flags.setdefault(field, name) != name:
            raise UserError(f"{flags[field]} and {name} both set {field}: keep one")
    implied = {"init.architecture": True} if "--from" in values else {}
    return implied | {field: values[name] for field, name in flags.items()} | args.overrides


def load(source: Source, args: argparse.Namespace, overrides: dict[str, Any]) -> Loaded:
    """With what the other trainers' flags imply for fields besides their own."""
    given, overrides = _given(args), dict(overrides)
    shape = {FIELD_OF[name]: overrides.pop(FIELD_OF[name]) for name in ("--heads", "--head-dim") if name in given}
    if source.format is oxidizr and "--max-steps" in given:
        limit = overrides.pop("train.max_steps")
        epochs = source.load(overrides).config.train.epochs
        overrides |= {"train.epochs": epochs, "train.max_steps": None if limit == "0" else limit}
    if shape:
        overrides = _attention_shape(source.load(overrides).config, given) | overrides
    loaded = source.load(overrides)
    config = loaded.config
    if config.init.architecture and "resume" not in args:  # `train` does this itself, unless it resumes.
        from oxjax.training.start import as_it_would_start

        loaded = dataclasses.replace(loaded, config=as_it_would_start(config))
    if "--gpus" in given and config.mesh.platform == "cpu":
        raise UserError(f"--gpus {given['--gpus']} cannot apply to a run on the CPU: give --target-device gpu")
    if "--max-lr" in given and config.optim.name == "muon" and config.optim.muon_rate != config.optim.adamw_rate:
        log.warning("--max-lr sets AdamW's rate; Muon's stays %s (%soptim.muon_lr)", config.optim.muon_rate, PREFIX)
    return loaded


def _attention_shape(config: Config, given: dict[str, Any]) -> dict[str, int]:
    gqa = config.model.gqa
    if "gqa" not in config.model.kinds:
        raise UserError(f"--heads and --head-dim size gqa layers, and this config has none: use {PREFIX}model.a.b")
    heads = convert(Count, given.get("--heads", gqa.heads), "--heads")
    size = convert(Count, given.get("--head-dim", gqa.head_dim), "--head-dim")
    sharing = gqa.heads // gqa.kv_heads  # Query heads to a key head, which is kept where it can be.
    return {
        "model.hidden_size": heads * size,
        "model.gqa.heads": heads,
        "model.gqa.kv_heads": gqa.kv_heads if heads % sharing else heads // sharing,
        "model.gqa.head_dim": size,
    }

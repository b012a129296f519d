"""The arguments that several commands share: CONFIG with its overrides, and MODEL."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import oxjax
from oxjax.errors import UserError

if TYPE_CHECKING:
    from oxjax.trained import TrainedModel

# Flag: the config field that it sets, the name of its value, and its help.
SHORT_FORMS = {
    "--tokenizer": ("tokenizer.path", "PATH", "a SentencePiece model (default: train one)"),
    "--workdir": ("workdir", "DIR", "the run folder (default: runs/<config name>)"),
    "--max-steps": ("train.max_steps", "N", "the length of the run"),
    "--batch-size": ("train.batch_size", "N", "rows in a micro-batch, over all devices"),
    "--seq-len": ("train.seq_len", "N", "tokens in a row"),
    "--grad-accum": ("train.grad_accum", "N", "micro-batches in a step"),
    "--dtype": ("train.dtype", "TYPE", "auto, float32, bfloat16 or float16"),
}
PREFIX = "--config."


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)  # An abbreviation would break when a flag is added.

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Takes out `--config.a.b=value` and `--config.a.b value`. With no value, the field is set to true."""
    rest, overrides, words = [], {}, list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith(PREFIX):
            rest.append(word)
            continue
        name, equals, value = word.removeprefix(PREFIX).partition("=")
        overrides[name] = value if equals else words.pop(0) if words and not words[0].startswith("--") else "true"
    return rest, overrides


def add_config(parser: argparse.ArgumentParser, metavar: str = "CONFIG") -> None:
    parser.add_argument("first", nargs="?", metavar=metavar, help="a preset's name, or a .py or .json config file")
    parser.add_argument("-f", "--config", help="CONFIG, as a flag")
    parser.add_argument(
        "-d", "--data", action="append", metavar="PATH", help="a text file, token file or folder; may be repeated"
    )
    for flag, (field, value, text) in SHORT_FORMS.items():
        parser.add_argument(flag, dest=field, metavar=value, help=text)
    parser.epilog = "Any field can be set with --config.a.b=value, such as --config.optim.muon_lr=0.01."
    parser.set_defaults(takes_config=True)


def overrides_of(args: argparse.Namespace) -> dict[str, Any]:
    short = {field: vars(args)[field] for field, _, _ in SHORT_FORMS.values()} | {"data.paths": args.data}
    short = {field: value for field, value in short.items() if value is not None}
    if twice := sorted(short.keys() & args.overrides.keys()):
        raise UserError(f"{twice[0]} is set both by its short flag and by {PREFIX}{twice[0]}: keep one")
    return short | args.overrides


def only_one(what: str, *given: str | None) -> str:
    values = [value for value in given if value is not None]
    if len(values) != 1:
        raise UserError(f"give one {what}" + (f", not {' and '.join(values)}" if values else ""))
    return values[0]


def config_of(args: argparse.Namespace) -> "oxjax.Config":
    return oxjax.load_config(
        only_one("CONFIG, such as nano or configs/nano.py", args.first, args.config), overrides_of(args)
    )


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", nargs="?", metavar="MODEL", help="a run folder or an exported folder")
    parser.add_argument("--model", help="MODEL, as a flag")
    parser.add_argument("-c", "--checkpoint", metavar="WHICH", help="of a run: latest (default), best, final or a step")
    parser.add_argument("--tokenizer", metavar="PATH", help="for a model that was trained on bare token ids")


def model_path(args: argparse.Namespace) -> str:
    return only_one("MODEL: a run folder or an exported folder", args.first, args.model)


def model_of(args: argparse.Namespace, dtype: Any = "auto") -> "TrainedModel":
    path = model_path(args)
    return oxjax.load_model(path, checkpoint=args.checkpoint, dtype=dtype, tokenizer=args.tokenizer)

"""The commands that take a config: `train`, `info` and `bench`."""

import argparse
import dataclasses
import json
import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import oxjax
from oxjax.cli.arguments import add_config, config_of, only_one, overrides_of
from oxjax.config.loading import presets
from oxjax.console import printable
from oxjax.errors import UserError

if TYPE_CHECKING:
    from oxjax.training.plan import Plan

log = logging.getLogger(__name__)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("train", help="train a model, or resume its run")
    add_config(parser)
    parser.add_argument("--resume", default="auto", type=str.lower, choices=("auto", "never"), help="default: auto")
    parser.add_argument("--headless", action="store_true", help="print JSON lines and no progress bar")
    parser.set_defaults(run=train)

    parser = commands.add_parser("info", help="layers, parameters, FLOPs and memory of a config or a model")
    add_config(parser, "CONFIG|MODEL")
    parser.add_argument("--model", help="a run folder or an exported folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=info)

    parser = commands.add_parser("bench", help="tokens per second, MFU and peak memory of a config's train step")
    add_config(parser)
    parser.add_argument("--iters", type=int, default=8, metavar="N", help="timed steps (default: 8)")
    parser.add_argument("--warmup", type=int, default=2, metavar="N", help="untimed steps before them (default: 2)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=bench)


def train(args: argparse.Namespace) -> None:
    config = config_of(args)
    result = oxjax.train(config, resume=args.resume, headless=args.headless)
    folder, score = shlex.quote(str(result.workdir)), result.validation
    line = f"{'Finished' if result.steps_taken else 'This run is already finished,'} at step {result.step:,}"
    if score:
        line += f": validation loss {score.loss:.3f}"
        line += f", {score.bits_per_byte:.3f} bits per byte" if score.bits_per_byte else ""
    lines = [line, f"Use it:     oxjax generate {folder} --prompt {shlex.quote(config.sample.prompt)}"]
    if not result.steps_taken:
        lines.append(f"Extend it:  repeat the command with --max-steps {2 * result.step}")
        lines.append(f"Redo it:    repeat the command with another --workdir, or delete {folder} first")
    if args.headless:
        log.info("%s", "\n".join(lines))
    else:
        print(printable("\n".join(lines)))


def _plan(config: "oxjax.Config") -> "Plan":
    """Without reading any data."""
    from oxjax.data.corpus import vocab_size_of
    from oxjax.tokenizer import Tokenizer
    from oxjax.training.plan import make_plan

    tokenizer = Tokenizer.load(config.tokenizer.path) if config.tokenizer.path else None
    return make_plan(config, vocab_size_of(config, tokenizer))


def info(args: argparse.Namespace) -> None:
    source = only_one("CONFIG or MODEL", args.first, args.config, args.model)
    is_model = source not in presets() and Path(source).expanduser().is_dir()
    if is_model and overrides_of(args):
        raise UserError(f"{source} is a model, whose settings cannot change: give a config, or no overrides")
    config = None if is_model else oxjax.load_config(source, overrides_of(args))
    from oxjax.exports.loading import read_architecture
    from oxjax.training import summary

    if config:
        plan = _plan(config)
        facts = summary.plan_facts(plan) | {"config": dataclasses.asdict(plan.config)}
    else:
        model, seq_len = read_architecture(Path(source).expanduser())
        facts = summary.model_facts(model, seq_len) | {"config": {"model": dataclasses.asdict(model.cfg)}}
    print(json.dumps(facts) if args.json else summary.table(summary.in_words(facts)))


def bench(args: argparse.Namespace) -> None:
    if args.iters < 1 or args.warmup < 0:
        raise UserError(f"--iters {args.iters} must be at least 1, and --warmup {args.warmup} at least 0")
    config = config_of(args)
    if unused := sorted(overrides_of(args).keys() & {"data.paths", "workdir", "train.max_steps"}):
        log.warning("%s has no effect: bench times --iters steps on random tokens and saves nothing", ", ".join(unused))
    from oxjax.training import summary
    from oxjax.training.bench import bench as measure

    facts = measure(_plan(config), args.iters, args.warmup)
    lines = summary.in_words(facts) | {
        "Speed": f"{facts['tokens_per_second']:,.0f} tokens/s, the median of {args.iters} steps",
        "MFU": f"{facts['mfu']:.0%} of {facts['peak_flops'] / 1e9:,.0f} GFLOP/s ({facts['peak_flops_source']})",
        "Peak": summary.size_in_words(facts["peak_memory_bytes"]) if facts["peak_memory_bytes"] else "unknown",
    }
    print(json.dumps(facts) if args.json else summary.table(lines))

"""Checks oxjax on one GPU, in commands that each end within nine minutes.

    python -m benchmarks.gpu 1 -o DIR   llama_124m: a run, a resume, profiles; then the windowed attention
    python -m benchmarks.gpu 2 -o DIR   oleander_150m: four layers, and then all, across the switch from bags
    python -m benchmarks.gpu 3 -o DIR   an L4's instructions, float16, decoding, PyTorch, deterministic operations
    python -m benchmarks.gpu -o DIR     every kernel and three train steps beside PyTorch's, with no overall limit

One stage runs at a time, under its own time limit, and its result is written at once. The exit status is 1 if a stage
went wrong. PyTorch's side needs torch, and flash-linear-attention for the scans.
"""

import argparse
import dataclasses
import json
import math
import os
import resource
import shutil
import signal
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.gpu_stages import KILL_SECONDS, Failed, Job, Skipped, Stage, run_stages
from benchmarks.measuring import OXJAX
from benchmarks.shapes import CASES
from kernels_pallas import aot
from kernels_pallas.cases import TOLERANCE, Case
from oxjax.files import CHECKPOINT_RECORD

JOBS = (sys.executable, "-m", "benchmarks.gpu_jobs")
MINUTES = 9
IF_TIME_ALLOWS, RIVAL = ("skipped",), ("skipped", "failed", "timed out")
REDONE_STEPS = 3  # By a resume.

# nano's own batch is for two CPU cores.
BATCHES = {"llama_124m": {}, "nano": {"train.batch_size": 32, "train.seq_len": 1024}, "oleander_150m": {}}
# The standard library is too little text for a large tokenizer. The embedding and the LM head keep the preset's size.
VOCABULARIES = {"llama_124m": 50_304, "oleander_150m": 32_770}
TOY_SIZES = {"B": 1, "T": 16, "H": 1, "G": 1, "E": 2, "M": 40, "S": 2, "D": 32, "I": 32, "O": 32}
TOY_STEP = {"train.batch_size": 2, "train.seq_len": 32, "train.grad_accum": 1, "model.vocab_size": 640}
TOY_STEP |= {"model.hidden_size": 32, "model.num_layers": 1}
TOY_DATA = {"tokenizer.vocab_size": 512, "data.max_documents": 8, "eval.max_tokens": 256, "optim.adamw_lr": 0.02}


@dataclasses.dataclass(frozen=True)
class Work:
    """What the stages do. A preset's `settings` are config fields by their dotted names."""

    scratch: Path
    toy: bool
    peer_python: str

    def flags(self, preset: str, settings: dict) -> list[str]:
        fields = {"mesh.devices": 0} | BATCHES[preset] | settings | (TOY_STEP if self.toy else {})
        return [preset, *(f"--config.{name}={value}" for name, value in fields.items())]

    def machine(self, job: Job) -> None:
        figures_of(job, *JOBS, "machine")
        if job.figures["platform"] != "gpu" and not self.toy:
            raise Failed("JAX sees no GPU: `oxjax doctor` says why, and --toy runs without one")

    def training(self, row: str, preset: str, settings: dict, seconds: tuple[int, int], **env: str) -> list[Stage]:
        """Returns two stages: a short run on Python's standard library, and a resume of its last steps."""
        steps, folder = settings["train.max_steps"], self.scratch / row
        fields = {"schedule.warmup_steps": 3, "log.every": 1, "eval.max_tokens": 262_144, "sample.max_tokens": 0}
        fields |= {"checkpoint.every": steps - REDONE_STEPS, "checkpoint.cpt": False}
        if preset in VOCABULARIES:
            fields |= {"tokenizer.vocab_size": 8192, "model.vocab_size": VOCABULARIES[preset]}
        flags = self.flags(preset, fields | settings | (TOY_DATA if self.toy else {}))
        command = [*OXJAX, "train", *flags, "--workdir", folder, "--headless"]
        return [
            Stage(f"{row}: train", seconds[0], partial(train, command, env)),
            Stage(f"{row}: resume", seconds[1], partial(resume, command, env, row, folder)),
        ]

    def generate(self, row: str, job: Job) -> None:
        require_passed(job, f"{row}: train")
        flags = ["--prompt=def ", "--max-tokens=64", "--seed=0", "--dtype=float16"]
        job.run(*OXJAX, "generate", self.scratch / row, *flags)
        if not (text := next((line for line in job.messages if line.startswith("def ")), "")):
            raise Failed("the prompt was not continued")
        job.figures["first_line"] = repr(text[:80])

    def bench(self, preset: str, settings: dict, job: Job, *, profile: bool = True) -> None:
        if profile:
            settings = settings | {"bench.profile": True, "workdir": tempfile.mkdtemp(dir=self.scratch)}
        job.run(*OXJAX, "bench", *self.flags(preset, settings), "--warmup=1", "--iters=4", "--json")
        facts = job.records[-1]
        job.figures |= {name: facts[name] for name in ("tokens_per_second", "mfu", "loss", "grad_norm", "kernels")}
        job.figures["step_ms"] = 1e3 * facts["tokens_per_step"] / facts["positions_per_second"]
        job.figures["peak_GB"] = facts["peak_memory_bytes"] / 1e9
        if profile:
            figures_of(job, *JOBS, "profile", facts["profile"], JAX_PLATFORMS="cpu")

    def peer_step(self, preset: str, job: Job) -> None:
        job.run(*OXJAX, "info", *self.flags(preset, {}), "--json", JAX_PLATFORMS="cpu")
        self.peer({name: job.records[-1][name] for name in ("config", "parameters")}, job)

    def peer(self, task: dict, job: Job) -> None:
        figures_of(job, self.peer_python, Path(__file__).with_name("gpu_peer.py"), json.dumps(task))

    def case(self, name: str) -> Case:
        case = CASES[name]
        sizes = {axis: TOY_SIZES.get(axis, size) if self.toy else size for axis, size in case.sizes.items()}
        return dataclasses.replace(case, sizes=sizes)

    def forms(self, name: str) -> list[str]:
        case = CASES[name]
        has_cudnn = case.operation == "attention" and case.sizes["K"] == case.sizes["V"] and not self.toy
        return ["pallas", "chunked", "cudnn"] if has_cudnn else ["pallas", "chunked"]

    def kernel(self, name: str, form: str, instructions: str | None, job: Job) -> None:
        case, implementation = self.case(name), "pallas_interpret" if self.toy and form == "pallas" else form
        fields = json.dumps(dataclasses.asdict(case))
        figures_of(job, *JOBS, "kernel", fields, implementation, *filter(None, [instructions]))
        if job.figures["error"] > TOLERANCE[case.dtype]:
            raise Failed(f"it is further from the reference than {TOLERANCE[case.dtype]:.2g}")
        if form == "pallas" and not job.figures["repeats"]:  # XLA and cuDNN may add with atomics, in any order.
            raise Failed("two runs on the same inputs differ")


def figures_of(job: Job, *command: object, **environment: str) -> None:
    """Runs a process that prints figures, and keeps those that it got to."""
    try:
        job.run(*command, **environment)
    finally:
        job.figures |= {name: x for record in job.records for name, x in record.items() if name != "at"}


def require_passed(job: Job, stage: str) -> dict:
    if job.earlier.get(stage, {}).get("status") != "passed":
        raise Skipped(f"it needs {stage}")
    return job.earlier[stage]["figures"]


def run_training(command: list, environment: dict, job: Job) -> list[dict]:
    """Returns the records of the steps. Their figures are kept even if the run does not get to its end."""
    try:
        job.run(*command, **environment)
    finally:
        if steps := [record for record in job.records if "loss" in record]:
            losses = [step["loss"] for step in steps]
            job.figures |= {"first_step_s": steps[0]["at"], "steps": len(steps), "losses": losses}
            job.figures |= {"first_loss": losses[0], "last_loss": losses[-1]}
        if single := [step["tokens_per_second"] for step in steps[1:] if step.get("bag_size", 1) == 1]:
            job.figures["tokens_per_second"] = statistics.median(single)
        if in_bags := [step["positions_per_second"] for step in steps[1:] if step.get("bag_size", 1) > 1]:
            job.figures["positions_per_second_in_bags"] = statistics.median(in_bags)
        for record in job.records:
            job.figures |= {name: record[name] for name in ("val_loss", "skipped_steps") if name in record}
        for line in job.messages:
            if line.startswith(("Kernels ", "Memory ")):  # Of the banner.
                job.figures[line.split()[0].lower()] = line.split(maxsplit=1)[1]
    if None in job.figures["losses"]:
        raise Failed("a loss is not finite")
    return steps


def train(command: list, environment: dict, job: Job) -> None:
    steps = run_training(command, environment, job)
    if steps[-1].get("skipped_steps") and "loss_scale" not in steps[-1]:
        raise Failed("a gradient is not finite")
    if max(job.figures["last_loss"], job.figures["val_loss"] or math.inf) > 0.95 * job.figures["first_loss"]:
        raise Failed("the training loss and the validation loss have not both fallen by 5%")


def resume(command: list, environment: dict, row: str, folder: Path, job: Job) -> None:
    """Takes the finished run back to its checkpoint before the last, and compares the steps that it makes again."""
    losses = require_passed(job, f"{row}: train")["losses"]
    final = folder / "checkpoints" / str(len(losses))

    def checksums() -> dict:
        return json.loads((final / CHECKPOINT_RECORD).read_bytes())["checksums"]

    before = checksums()
    shutil.rmtree(final)
    shutil.rmtree(folder / "export")
    again = [step["loss"] for step in run_training(command, environment, job)]
    if len(again) != REDONE_STEPS:
        raise Failed(f"it made {len(again)} steps, where the checkpoint left {REDONE_STEPS}")
    difference = max(abs(new / old - 1) for new, old in zip(again, losses[-REDONE_STEPS:], strict=True))
    job.figures |= {"loss_difference": difference, "same_bits": checksums() == before}
    if difference > 0.01:
        raise Failed("its losses are over 1% off the uninterrupted run's")


def llama_stages(work: Work) -> list[Stage]:
    settings, preset = {"train.max_steps": 30, "sample.max_tokens": 16}, "llama_124m"
    other_stream = {"model.residual_dtype": "float32"}
    windowed = next(name for name, case in CASES.items() if case.options.get("window"))
    return [
        *work.training(preset, preset, settings, (300, 100)),
        Stage(f"{preset}: profile", 100, partial(work.bench, preset, {})),
        Stage(f"{preset}, float32 residual stream: profile", 130, partial(work.bench, preset, other_stream)),
        # These come last, since a kernel that hangs may leave the GPU unusable.
        *(
            Stage(f"{windowed}: {form}", 45, partial(work.kernel, windowed, form, None))
            for form in work.forms(windowed)
        ),
    ]


def oleander_stages(work: Work) -> list[Stage]:
    settings, preset = {"train.max_steps": 10}, "oleander_150m"
    whole, resumed = work.training(preset, preset, settings, (360, 120))
    return [
        *work.training(f"{preset}, 4 layers", preset, settings | {"model.num_layers": 4}, (220, 60)),
        whole,
        Stage(f"{preset}: profile", 300, partial(work.bench, preset, {})),  # It compiles, if it runs alone.
        dataclasses.replace(resumed, excused=IF_TIME_ALLOWS),
    ]


def other_stages(work: Work, instructions: str) -> list[Stage]:
    first_cases: dict[str, str] = {}
    for name, case in CASES.items():
        first_cases.setdefault(case.operation, name)
    half = {"train.max_steps": 30, "train.dtype": "float16", "kernels": "chunked", "train.batch_size": 8}
    small = {"train.max_steps": 10, "model.num_layers": 2}
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true".strip()
    deterministic = work.training("llama_124m, deterministic", "llama_124m", small, (150, 60), XLA_FLAGS=flags)
    return [
        *(instructions_stage(work, name, instructions, 45) for name in first_cases.values()),
        work.training("nano, float16", "nano", half, (150, 0))[0],
        Stage("nano, float16: generate", 60, partial(work.generate, "nano, float16")),
        Stage("llama_124m: PyTorch", 150, partial(work.peer_step, "llama_124m")),
        *(dataclasses.replace(stage, excused=IF_TIME_ALLOWS) for stage in deterministic),
    ]


def instructions_stage(work: Work, name: str, instructions: str, seconds: float) -> Stage:
    return Stage(f"{name}, as for {instructions}: pallas", seconds, partial(work.kernel, name, "pallas", instructions))


def table_stages(work: Work, instructions: str | None) -> list[Stage]:
    if instructions:
        return [instructions_stage(work, name, instructions, 120) for name in CASES]
    stages = []
    for name, case in CASES.items():
        for form in work.forms(name):
            excused = () if form == "pallas" else RIVAL
            stages.append(Stage(f"{name}: {form}", 120, partial(work.kernel, name, form, None), excused))
        if case.operation in ("attention", "delta_rule", "ssd") and case.documents == 1 and not case.options:
            task = {"operation": case.operation, "sizes": work.case(name).sizes}
            stages.append(Stage(f"{name}: PyTorch", 240, partial(work.peer, task), RIVAL))
    for preset in BATCHES:
        stages.append(Stage(f"{preset}: bench", 480, partial(work.bench, preset, {}, profile=False)))
        stages.append(Stage(f"{preset}: PyTorch", 480, partial(work.peer_step, preset), RIVAL))
    return stages


def stages_of(command: int | None, work: Work, instructions: str | None) -> list[Stage]:
    if command == 1:
        return llama_stages(work)
    if command == 2:
        return oleander_stages(work)
    return other_stages(work, instructions or "l4") if command == 3 else table_stages(work, instructions)


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", nargs="?", type=int, choices=(1, 2, 3), help="without one, the tables")
    text = "a folder for the results, or the report's own .md file (default: runs/gpu)"
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/gpu"), help=text)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the stages whose names start so")
    parser.add_argument("--list", action="store_true", help="print the stages and their limits, and run none")
    parser.add_argument("--instructions", choices=aot.GPUS, help="run the kernels as they are written for that GPU")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, and the kernels interpreted: for a CPU")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torch")
    parser.add_argument("--seconds", type=float, help="each stage's limit, in place of its own")
    parser.add_argument("--minutes", type=float, help=f"the whole command's limit (default: {MINUTES} with a number)")
    args = parser.parse_args()
    if args.instructions and args.command in (1, 2):
        parser.error("--instructions is for command 3 and for the tables")
    if any(limit is not None and not limit > 0 for limit in (args.seconds, args.minutes)):
        parser.error("--seconds and --minutes must be above 0")
    name = f"gpu-{args.command or 'tables'}.md"
    report = args.output if args.output.suffix == ".md" else args.output / name
    minutes = args.minutes or (MINUTES if args.command else math.inf)
    deadline = started + 60 * minutes - 4 * KILL_SECONDS - 10  # The 10 s are for the imports and the scratch folder.

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A stage that is aborted would write gigabytes.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the running stage is ended.
    with tempfile.TemporaryDirectory() as scratch:
        work = Work(Path(scratch), args.toy, args.peer_python)
        stages = stages_of(args.command, work, args.instructions)
        if unknown := [word for word in args.only if not any(stage.name.startswith(word) for stage in stages)]:
            parser.error(f"no stage starts with {unknown[0]!r}: --list names them")
        stages = [stage for stage in stages if stage.name.startswith(tuple(args.only))]
        stages = [dataclasses.replace(stage, seconds=args.seconds or stage.seconds) for stage in stages]
        if args.list:
            return print(*(f"{stage.seconds:4.0f} s  {stage.name}" for stage in stages), sep="\n")
        wrong = run_stages([Stage("machine", 60, work.machine, essential=True), *stages], deadline, report)
    print(f"The results are in {report}, with a .jsonl and a .log file beside it")
    if wrong:
        sys.exit(f"Not passed: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()

"""The whole GPU check: each kernel's parity and time beside its rivals, and whole train steps beside PyTorch.

    python -m benchmarks.gpu [-o tables.md] [--only delta_rule llama_124m] [--instructions l4] [--toy]

Every job is a process. The kernels' jobs compile at once and are then timed in turn on the idle GPU; the steps' follow.
On a GPU with less than 80 GB, take a few at a time with --only. The peers need torch, and those of the scans
flash-linear-attention; one that cannot run is named with its error. A kernel that is wrong, or gives other bits on a
second run, makes the exit status 1.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import jax

import oxjax
from benchmarks.shapes import CASES
from kernels_pallas import aot
from kernels_pallas.cases import TOLERANCE, Case
from oxjax import costs
from oxjax.errors import first_line
from oxjax.training.bench import bench
from oxjax.training.plan import Plan, lay_out, make_plan

# nano's own batch is for two CPU cores.
STEPS = {"llama_124m": {}, "nano": {"train.batch_size": 32, "train.seq_len": 1024}, "oleander_150m": {}}
RIVALS = {"chunked": "chunked", "cudnn": "cuDNN", "torch": "PyTorch"}
TOY_SIZES = {"B": 1, "T": 16, "H": 1, "G": 1, "E": 2, "M": 40, "S": 2, "D": 32, "I": 32, "O": 32}
TOY_STEP = {"train.batch_size": 1, "train.seq_len": 16, "train.grad_accum": 1, "tokenizer.vocab_size": 512}
TOY_STEP |= {"model.hidden_size": 32, "model.num_layers": 1, "model.mlp.width": 32, "kernels": "chunked"}


def case_of(name: str, toy: bool) -> Case:
    case = CASES[name]
    sizes = {axis: TOY_SIZES.get(axis, size) if toy else size for axis, size in case.sizes.items()}
    return dataclasses.replace(case, sizes=sizes)


def plan_of(name: str, toy: bool, planner: Callable[..., Plan]) -> Plan:
    settings = {"kernels": "pallas", "mesh.devices": (0,), "bench.warmup": 1, "bench.iters": 3}
    config = oxjax.load_config(name, settings | STEPS[name] | (TOY_STEP if toy else {}))
    return planner(config, config.tokenizer.vocab_size)


def kernel_job(name: str, args: argparse.Namespace) -> Callable[[], dict]:
    case, results = case_of(name, args.toy), {}
    forms = {"pallas": "pallas_interpret" if args.toy else "pallas", "chunked": "chunked"}
    if case.operation == "attention" and case.sizes["K"] == case.sizes["V"] and not args.toy:
        forms["cudnn"] = "cudnn"
    results["pallas"] = {"error": max(case.errors(forms["pallas"]).values()), "repeats": case.repeats(forms["pallas"])}
    failures = {}
    for rival in () if args.instructions else list(forms)[1:]:
        try:
            results[rival] = {"error": max(case.errors(rival).values())}
        except Exception as error:  # Whatever a rival does, the kernel's row stands.
            failures[rival] = {"failure": first_line(error)}
    return lambda: {label: x | {"seconds": case.seconds(forms[label])} for label, x in results.items()} | failures


def step_job(name: str, args: argparse.Namespace) -> Callable[[], dict]:
    plan = plan_of(name, args.toy, make_plan)
    plan.compile_step()
    return lambda: {"oxjax": bench(plan)}


def work(args: argparse.Namespace) -> None:
    """One job's side of `run_jobs`."""
    with aot.target(args.instructions) if args.instructions else contextlib.nullcontext():
        measure = (step_job if args.job in STEPS else kernel_job)(args.job, args)
        print("ready", flush=True)
        input()
        print(json.dumps(measure()))


def peer_task(name: str, toy: bool) -> dict | None:
    if name in STEPS:
        plan = plan_of(name, toy, lay_out)
        return {"config": dataclasses.asdict(plan.config), "parameters": costs.parameters(plan.model)}
    case = case_of(name, toy)
    fits = case.operation in ("attention", "delta_rule", "ssd") and case.documents == 1 and not case.options
    return {"operation": case.operation, "sizes": case.sizes} if fits else None


def run_jobs(jobs: list[tuple[str, str, list[str]]], seconds: float) -> dict[str, dict]:
    """Takes each job's name, side and command. A job prints a line when ready, and its results once it has read one."""
    results: dict[str, dict] = {name: {} for name, _, _ in jobs}
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with contextlib.ExitStack() as stack:
        logs, pipe = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in jobs], subprocess.PIPE
        processes = [
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True, env=environment)
            for (_, _, command), log in zip(jobs, logs, strict=True)
        ]
        timers = [threading.Timer(seconds, process.kill) for process in processes]
        for process, timer in zip(processes, timers, strict=True):
            stack.callback(process.kill)
            stack.callback(timer.cancel)
            timer.start()
        for process, timer in reversed([*zip(processes, timers, strict=True)]):
            threading.Thread(target=lambda p=process, t=timer: ("ready\n" in p.stdout, t.cancel())).start()
        for timer in timers:
            timer.join()
        for (name, side, _), process, log in zip(jobs, processes, logs, strict=True):
            try:
                output, _ = process.communicate("\n", timeout=seconds)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            log.seek(0)
            cause = next((line for line in reversed(log.read().splitlines()) if "Error" in line), "killed")
            found = {side: {"failure": cause[:200]}} if process.returncode else json.loads(output.splitlines()[-1])
            results[name] |= found
            for label, figures in found.items():
                print(f"{name} ({label}):", figures.get("failure", "timed"), file=sys.stderr, flush=True)
    return results


def tables(results: dict[str, dict]) -> str:
    def cell(found: dict, side: str, key: str, form: str, scale: float = 1) -> str:
        return format(found[side][key] * scale, form) if key in found.get(side, {}) else "failed" * (side in found)

    kernels = [["Forward and backward, ms", "Pallas", *RIVALS.values(), "Pallas's error"]]
    steps = [["Train step", "tokens/s", "MFU", "peak GB", "PyTorch, tokens/s"]]
    for name, found in results.items():
        if name in STEPS:
            ours = ("tokens_per_second", ",.0f"), ("mfu", ".0%"), ("peak_memory_bytes", ".1f", 1e-9)
            peer = cell(found, "torch", "tokens_per_second", ",.0f")
            steps.append([name, *(cell(found, "oxjax", *figure) for figure in ours), peer])
        else:
            times = (cell(found, side, "seconds", ".2f", 1e3) for side in ("pallas", *RIVALS))
            kernels.append([name, *times, cell(found, "pallas", "error", ".4f")])
    blocks = ([rows[0], ["---"] * len(rows[0]), *rows[1:]] for rows in (kernels, steps) if rows[1:])
    return "\n\n".join("\n".join(f"| {' | '.join(row)} |" for row in rows) for rows in blocks)


def is_sound(name: str, found: dict) -> bool:
    if name in STEPS:
        return "failure" not in found["oxjax"]
    return found["pallas"].get("repeats", False) and found["pallas"]["error"] <= TOLERANCE[CASES[name].dtype]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, help="also write the tables here")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the rows whose names start so")
    parser.add_argument("--instructions", choices=aot.GPUS, help="only the kernels, as they are written for that GPU")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, and the kernels interpreted: for a CPU")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torch")
    parser.add_argument("--seconds", type=float, default=420, help="for a job to get ready")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        return work(args)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if jax.default_backend() != "gpu" and not args.toy:
        parser.error("JAX sees no GPU: `oxjax doctor` says why, and --toy runs without one")
    names = [name for name in (*CASES, *(() if args.instructions else STEPS)) if name.startswith(tuple(args.only))]
    if not names:
        parser.error(f"no row starts with {' or '.join(args.only)}")
    jobs, peer = [], [args.peer_python, str(Path(__file__).with_name("gpu_peer.py"))]
    for name in names:
        ours = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--job", name]
        jobs.append((name, "oxjax" if name in STEPS else "pallas", ours))
        if not args.instructions and (task := peer_task(name, args.toy)):
            jobs.append((name, "torch", [*peer, json.dumps(task)]))
    results = run_jobs([job for job in jobs if job[0] in CASES], args.seconds)
    results |= run_jobs([job for job in jobs if job[0] in STEPS], args.seconds)
    text = f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n\n{tables(results)}\n"
    print(text, end="")
    if args.output:
        args.output.write_text(text)
    if unsound := [name for name in names if not is_sound(name, results[name])]:
        sys.exit(f"Failed, wrong or unrepeatable: {'; '.join(unsound)}")


if __name__ == "__main__":
    main()

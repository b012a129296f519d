"""Runs the stages of `gpu.py` one at a time, each under a time limit, and writes each result as soon as it is known.

All work happens in child processes, so this one holds no GPU and nothing that hangs can stop it.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

SHORTEST_STAGE = 10  # Seconds. With less time left, a stage is skipped.
KILL_SECONDS = 2  # For each of the waits in ending a process: its stack dump, its death and its two streams.
Result = dict[str, Any]


class Failed(Exception):
    status = "failed"


class TimedOut(Failed):
    status = "timed out"


class Skipped(Failed):
    status = "skipped"


@dataclass
class Job:
    """One stage at work. What it has put into `figures` is kept, however it ends."""

    deadline: float  # On `time.monotonic`.
    log: IO[str]
    earlier: dict[str, Result]  # By the names of the stages so far.
    figures: Result = field(default_factory=dict)
    records: list[Result] = field(default_factory=list)  # The last process's JSON lines, with their time as "at".
    messages: list[str] = field(default_factory=list)  # Its other lines.

    def run(self, *command: object, **environment: str) -> None:
        """Runs a process to its end or to the deadline, where it is made to log the stack of each of its threads."""
        words, started = list(map(str, command)), time.monotonic()
        self.records, self.messages = [], []
        print("$", shlex.join(words), file=self.log, flush=True)
        process = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"} | environment,
            text=True,
            errors="replace",
            process_group=0,
        )
        streams = process.stdout, process.stderr
        readers = [threading.Thread(target=self._read, args=(stream, started), daemon=True) for stream in streams]
        for reader in readers:
            reader.start()
        try:
            process.wait(max(0, self.deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            last = self.messages[-1] if self.messages else "nothing"
            process.send_signal(signal.SIGABRT)
            _wait_briefly(process)
            raise TimedOut(f"it last said: {last[:200]}") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its own children must not keep the GPU.
            _wait_briefly(process)
            for reader in readers:
                reader.join(KILL_SECONDS)
        if process.returncode:
            causes = [line for line in self.messages if "Error" in line or line.startswith("oxjax: ")]
            cause = (causes or self.messages or ["no output"])[-1]
            raise Failed(f"exit status {process.returncode}: {cause[:300]}")

    def _read(self, stream: IO[str], started: float) -> None:
        records, messages = self.records, self.messages
        with stream:
            for line in stream:
                seconds = round(time.monotonic() - started, 1)
                self.log.write(f"{seconds:6.1f} {line.rstrip()}\n")
                self.log.flush()
                record = {"message": line.rstrip()}
                if line.startswith("{"):
                    with contextlib.suppress(ValueError):
                        record = json.loads(line)
                if "message" in record:
                    messages += record["message"].splitlines()
                else:
                    records.append(record | {"at": seconds})


def _wait_briefly(process: subprocess.Popen) -> None:
    """A process that is stuck in the driver can outlast even SIGKILL."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(KILL_SECONDS)


@dataclass(frozen=True)
class Stage:
    name: str  # "ROW: COLUMN"
    seconds: float
    work: Callable[[Job], None]  # It raises to fail.
    excused: tuple[str, ...] = ()  # The statuses besides "passed" that leave the exit status at 0.
    essential: bool = False  # Unless it passes, the later stages are skipped.


def run_stages(stages: Sequence[Stage], deadline: float, report: Path) -> list[str]:
    """Returns the names of the stages that went wrong.

    Results are appended to the .jsonl file beside `report`, and all output to the .log file. The report is rewritten
    after each stage, from the latest result of every stage in that file.
    """
    results: dict[str, Result] = {}
    report.parent.mkdir(parents=True, exist_ok=True)
    results_file, obstacle = report.with_suffix(".jsonl"), None
    with report.with_suffix(".log").open("a", encoding="utf-8") as log:
        for stage in stages:
            print(f"\n== {stage.name}", file=log, flush=True)
            started = time.monotonic()
            job = Job(min(started + stage.seconds, deadline), log, results)
            result: Result = {"stage": stage.name, "status": "passed"}
            try:
                if obstacle or deadline - started < SHORTEST_STAGE:
                    raise Skipped(obstacle or "no time was left")
                stage.work(job)
            except Failed as failure:
                result |= {"status": failure.status, "reason": str(failure)}
            except Exception as error:  # Output that a stage cannot read must not cost the later stages.
                result |= {"status": "failed", "reason": repr(error)}
            if stage.essential and result["status"] != "passed":
                obstacle = f"{stage.name} did not pass"
            results[stage.name] = result | {"seconds": round(time.monotonic() - started, 1), "figures": job.figures}
            with results_file.open("a", encoding="utf-8") as file:
                print(json.dumps(results[stage.name]), file=file)
            stored = map(json.loads, results_file.read_text("utf-8").splitlines())
            report.write_text(tables({one["stage"]: one for one in stored}.values()), "utf-8")
            print(*_cells(results[stage.name]), sep=" | ", flush=True)
    return [stage.name for stage in stages if results[stage.name]["status"] not in ("passed", *stage.excused)]


def tables(results: Iterable[Result]) -> str:
    """Makes the report: every stage, then the kernels' times side by side, then each profile."""
    results = list(results)
    blocks = [[["Stage", "Status", "Took", "Figures"], *map(_cells, results)]]
    kernels: dict[str, dict[str, Result]] = {}
    for result in results:
        row, _, column = result["stage"].rpartition(": ")
        if column in ("pallas", "chunked", "cudnn", "PyTorch"):
            kernels.setdefault(row, {})[column] = result
    if rows := [[row, *_kernel_cells(columns)] for row, columns in kernels.items() if set(columns) != {"PyTorch"}]:
        blocks.append([["Forward and backward, ms", "Pallas", "chunked", "cuDNN", "PyTorch", "Pallas's error"], *rows])
    for result in results:
        if profile := result["figures"].get("profile"):
            total = result["figures"]["kernel_ms"]
            rows = [[f"`{name}`", f"{calls:,}", f"{ms:.2f}", f"{ms / total:.1%}"] for name, calls, ms in profile]
            blocks.append([[result["stage"], "Calls", "ms", "Share"], *rows])
    lines = ([f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body)] for head, *body in blocks)
    return "\n".join(map("".join, lines))


def _cells(result: Result) -> list[str]:
    def spelled(value: object) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        return str(value)

    figures = [f"{name} {spelled(x)}" for name, x in result["figures"].items() if not isinstance(x, list)]
    text = "; ".join(filter(None, [result.get("reason"), *figures])).replace("|", r"\|")
    return [result["stage"], result["status"], f"{result['seconds']:.0f} s", text]


def _kernel_cells(columns: dict[str, Result]) -> list[str]:
    def cell(column: str, figure: str, form: str) -> str:
        if (result := columns.get(column)) is None:
            return ""
        return format(result["figures"][figure], form) if result["status"] == "passed" else result["status"]

    times = [cell(column, "ms", ".2f") for column in ("pallas", "chunked", "cudnn", "PyTorch")]
    return [*times, cell("pallas", "error", ".4f")]

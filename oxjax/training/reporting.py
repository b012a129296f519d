"""Where a run's records go: `metrics.jsonl`, any dashboards, and a progress bar, plain lines or JSON lines."""

import json
import logging
import math
import os
import sys
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from tqdm import tqdm

from oxjax import console, files
from oxjax.console import PLAIN_SECONDS
from oxjax.errors import first_line
from oxjax.training.clock import UNKNOWN_LENGTH
from oxjax.training.dashboards import Dashboards
from oxjax.watching import page
from oxjax.watching.records import FORMAT_VERSION, Record

BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}"
log = logging.getLogger(__name__)


class Reporter:
    def __init__(self, path: Path | None, step: int, headless: bool, dashboards: Dashboards | None = None) -> None:
        """Drops the records after `step`, since a resumed run is about to make them again. With no path, it is mute."""
        kept = records_up_to(path, step) if path else b""
        if path:
            files.write_bytes(path, kept)
        # DiLoCo makes records between a step's two checkpoints, and makes them again if it was killed there.
        self._made = {(record["step"], *record) for record in map(json.loads, kept.splitlines()[-4:])}
        self._file = path.open("a", encoding="utf-8") if path else None
        self._headless, self._last_line = headless, -math.inf
        self._dashboards = dashboards
        self._bar: tqdm | None = None
        self._pace = 0.0  # Seconds for a step, smoothed.
        self.unread = False  # Whatever read the JSON lines has gone.

    def progress(self, record: Record, seconds: float, total: int) -> None:
        """Shows a step, whether or not it is recorded."""
        step, status = record["step"], f"loss {record['loss']:.3f}, {record['tokens_per_second']:,.0f} tokens/s"
        self._pace = 0.9 * self._pace + 0.1 * seconds if self._pace else seconds
        status += f", {tqdm.format_interval((total - step) * self._pace)} left"
        if self._headless or not self._file or total == UNKNOWN_LENGTH:
            return
        if sys.stderr.isatty():
            if self._bar is None:
                self._bar = tqdm(total=total, initial=step, bar_format=BAR, postfix=status, dynamic_ncols=True)
            self._bar.total = total
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(step - self._bar.n)
        elif step == total or time.monotonic() - self._last_line >= PLAIN_SECONDS:
            self._last_line = time.monotonic()
            log.info("Step %d/%d: %s", step, total, status)

    def record(self, record: Record) -> None:
        if not self._file or (record["step"], *record, "format_version") in self._made:
            return
        valid = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
        line = json.dumps(valid | {"format_version": FORMAT_VERSION})
        print(line, file=self._file, flush=True)
        if self._dashboards:
            self._dashboards.write(record)
        if self._headless:
            self.unread |= not console.output(line)
        elif "val_loss" in record:
            bits = f", {record['val_bits_per_byte']:.3f} bits per byte" if record["val_bits_per_byte"] else ""
            log.info("Step %d: validation loss %.3f%s", record["step"], record["val_loss"], bits)
        elif "sample" in record:
            text = textwrap.indent(record["prompt"] + record["sample"], "  | ", lambda _: True)
            log.info("Step %d: sample\n%s", record["step"], text)

    def sync(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._file:
            self._file.close()
        if self._dashboards:
            self._dashboards.close()


def expert_load(tokens: Mapping[int, np.ndarray]) -> dict[str, list[float]]:
    """By layer, each expert's tokens as a multiple of an even share."""
    return {str(i): np.round(n.astype(float) * n.size / max(n.sum(), 1), 3).tolist() for i, n in tokens.items()}


def write_report(workdir: Path) -> None:
    try:
        page.write_page([workdir], workdir / page.FILE)
        log.info("The curves and samples are in %s", workdir / page.FILE)
    except Exception as error:
        log.warning("The run is safe, but %s was not written (%s): try `oxjax report`", page.FILE, first_line(error))


def records_up_to(path: Path, step: int) -> bytes:
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return b"".join(line for line in lines if _step_of(line) <= step)


def _step_of(line: bytes) -> float:
    """A line that a kill cut short counts as later than any step."""
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf

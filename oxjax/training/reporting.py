"""Where a run's records go: `metrics.jsonl`, any dashboards, and a progress bar, plain lines or JSON lines."""

import json
import logging
import math
import os
import textwrap
import time
from pathlib import Path

from tqdm.auto import tqdm

from oxjax import console, files
from oxjax.console import PLAIN_SECONDS
from oxjax.training.clock import UNKNOWN_LENGTH
from oxjax.training.dashboards import Dashboards
from oxjax.watching.records import FORMAT_VERSION, Record

BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}"
log = logging.getLogger(__name__)


class Reporter:
    def __init__(self, path: Path | None, kept: int, headless: bool, dashboards: Dashboards | None = None) -> None:
        """Drops the records after the first `kept`, since a resumed run makes them again. With no path, it is mute."""
        lines = first_records(path, kept) if path else b""
        if path:
            files.write_bytes(path, lines)
        self._count = lines.count(b"\n")
        self._file = path.open("a", encoding="utf-8") if path else None
        self._headless, self._last_line = headless, -math.inf
        self._dashboards = dashboards
        self._bar: tqdm | None = None
        self._pace = 0.0  # Seconds for a step, smoothed.
        self.unread = False  # Whatever read the JSON lines has gone.

    def progress(self, record: Record, seconds: float, total: int) -> None:
        """Shows a step, whether or not it is recorded."""
        step, status = record["step"], f"loss {record['loss']:.3f}, {record['tokens_per_second']:,.0f} tokens/s"
        if record.get("bag_size", 1) > 1:
            status += f" ({record['positions_per_second']:,.0f} positions/s)"
        self._pace = 0.9 * self._pace + 0.1 * seconds if self._pace else seconds
        status += f", {tqdm.format_interval((total - step) * self._pace)} left"
        if self._headless or not self._file or total == UNKNOWN_LENGTH:
            return
        if console.shows_bars():
            if self._bar is None:
                self._bar = tqdm(total=total, initial=step, bar_format=BAR, postfix=status, dynamic_ncols=True)
            self._bar.set_postfix_str(status, refresh=False)
            console.move_bar(self._bar, step, total)
        elif step == total or time.monotonic() - self._last_line >= PLAIN_SECONDS:
            self._last_line = time.monotonic()
            log.info("Step %d/%d: %s", step, total, status)

    def record(self, record: Record) -> None:
        if not self._file:
            return
        valid = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
        line = json.dumps(valid | {"format_version": FORMAT_VERSION})
        print(line, file=self._file, flush=True)
        self._count += 1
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

    def sync(self) -> int:
        """Gives the number of records, once they are on the disk."""
        if self._file:
            os.fsync(self._file.fileno())
        return self._count

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._file:
            self._file.close()
        if self._dashboards:
            self._dashboards.close()


def first_records(path: Path, count: int) -> bytes:
    """Never a line that a kill cut short."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return b"".join(line for line in lines[:count] if line.endswith(b"\n"))

"""Copies of the records for TensorBoard and Weights & Biases. A run matters more than either of them."""

import contextlib
import logging
import os
import re
import sys
import textwrap
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from oxjax.checkpoint import Progress
from oxjax.config.schema import Config, LogConfig
from oxjax.console import printable
from oxjax.errors import first_line, import_extra
from oxjax.watching.records import Record, is_number

PATIENCE = 60  # Seconds, for each of W&B's login, start and last upload.
log = logging.getLogger(__name__)


def require_extras(cfg: LogConfig) -> None:
    if cfg.tensorboard:
        import_extra("tensorboard.summary.writer.record_writer", "tensorboard", "log.tensorboard")
    if cfg.wandb_project:
        import_extra("wandb", "wandb", "log.wandb_project")


class TensorBoard:
    def __init__(self, config: Config, workdir: Path, progress: Progress) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder, now = workdir / "tensorboard", time.time()
        folder.mkdir(exist_ok=True)
        self._file = RecordWriter((folder / f"events.out.tfevents.{now:.6f}").open("wb", buffering=0))
        self._file.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
        # Readers drop what earlier files say of this step and later ones.
        restart = Event(wall_time=now, step=progress.step + 1, session_log=SessionLog(status=SessionLog.START))
        self._file.write(restart.SerializeToString())

    def write(self, step: int, values: Record) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.text.summary_v2 import text_pb

        event = Event(wall_time=time.time(), step=step)
        for key, x in values.items():
            if isinstance(x, str):  # It is read as Markdown, which leaves an indented block alone.
                event.summary.MergeFrom(text_pb(key, textwrap.indent(x, "    ")))
            else:  # A slash would make a group.
                event.summary.value.add(tag=key.replace("/", "_per_"), simple_value=x)
        self._file.write(event.SerializeToString())

    def close(self) -> None:
        self._file.close()


class WandB:
    """Its history cannot be rewritten, so the steps that a resumed run makes again are not sent again."""

    def __init__(self, config: Config, workdir: Path, progress: Progress) -> None:
        import wandb

        self._mark = workdir / "wandb" / f"{progress.run_id}.step"
        self._mark.parent.mkdir(exist_ok=True)
        self._mark.touch()
        self._sent = int(self._mark.read_text() or 0)
        # It gets the records and the config, and not the terminal, the command line or the code.
        private: dict = {"console": "off", "x_disable_meta": True, "disable_git": True, "save_code": False}
        limits: dict = {f"{what}_timeout": PATIENCE for what in ("login", "init", "finish")}
        self._run = wandb.init(
            project=config.log.wandb_project,
            name=os.environ.get("WANDB_NAME") or workdir.resolve().name,
            id=progress.run_id,
            dir=workdir.absolute(),
            config=asdict(config),
            allow_val_change=True,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(silent=True, **private, **limits),
        )
        log.info("W&B: %s", f"not online, see {self._mark.parent}" if self._run.offline else self._run.url)

    def write(self, step: int, values: Record) -> None:
        if step > self._sent:
            self._run.log(values, step=step)
            with self._mark.open("r+") as mark:  # In place: it only grows, and a kill cannot leave it empty.
                mark.write(str(step))

    def close(self) -> None:
        self._run.finish(exit_code=int(sys.exception() is not None))  # It shows a run that crashed as failed.


class Dashboards:
    def __init__(self, config: Config, workdir: Path, progress: Progress) -> None:
        self._writers: dict[type, TensorBoard | WandB] = {}
        for kind, wanted in ((TensorBoard, config.log.tensorboard), (WandB, config.log.wandb_project)):
            if wanted:
                with self._guard(kind):
                    self._writers[kind] = kind(config, workdir, progress)

    def write(self, record: Record) -> None:
        if not self._writers:
            return
        values = {key: x for key, x in record.items() if is_number(x) and key != "step"}
        if "sample" in record:
            values["sample"] = printable(record["prompt"] + record["sample"]).encode(errors="replace").decode()
        if "workers" in record:
            values["workers"] = len(record["workers"])
        for kind, writer in list(self._writers.items()) if values else ():
            with self._guard(kind):
                writer.write(record["step"], values)

    def close(self) -> None:
        for kind in list(self._writers):
            with self._guard(kind):
                self._writers.pop(kind).close()

    @contextlib.contextmanager
    def _guard(self, kind: type) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = re.sub(r"[\w-]{32,}", "…", first_line(error))  # It may quote a key.
            log.warning("%s failed (%s). The run goes on without it, and has all its records", kind.__name__, cause)
            if writer := self._writers.pop(kind, None):
                with contextlib.suppress(Exception):
                    writer.close()

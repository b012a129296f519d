"""A run's latest checkpoint in a Hub repository: `last-checkpoint/`, which is a run folder with just that one."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from oxjax.checkpoint import read_progress
from oxjax.files import CHECKPOINT_RECORD
from oxjax.run_folder import RunFolder
from oxjax.store import Store, files_in
from oxjax.tokenizer import FILE_NAMES
from oxjax.training.reporting import first_records

FOLDER = "last-checkpoint"


class Latest(NamedTuple):
    step: int  # 0 for another trainer's checkpoint.
    run_id: str | None


def latest(store: Store) -> Latest | None:
    view = store.view()
    names = view.under(FOLDER)
    for name in names:
        if match := re.fullmatch(rf"{FOLDER}/checkpoints/(\d+)/{CHECKPOINT_RECORD.as_posix()}", name):
            contents = view.read(name)
            try:
                return Latest(int(match[1]), json.loads(contents)["run_id"])
            except (ValueError, KeyError, TypeError):  # Restoring it will say that it is damaged.
                return Latest(int(match[1]), None)
    return Latest(0, None) if names else None


def download(store: Store, target: Path) -> None:
    store.view().download_folder(FOLDER, target)


def upload(store: Store, run: RunFolder, step: int) -> None:
    """In one commit, so that the repository always holds a whole checkpoint."""
    beside = [path for path in (run.config_file, *(run.path / name for name in FILE_NAMES)) if path.is_file()]
    add: dict[str, Path | bytes] = {f"{FOLDER}/{path.name}": path for path in beside}
    count = read_progress(run.checkpoints, step).records
    add[f"{FOLDER}/{run.metrics_file.name}"] = first_records(run.metrics_file, count)
    add |= files_in(run.checkpoints / str(step), f"{FOLDER}/checkpoints/{step}")
    store.commit(add, [FOLDER], message=f"Save the checkpoint of step {step}")

"""Orbax checkpoints: named arrays and a small record, written in the background."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from oxjax import files
from oxjax.errors import UserError
from oxjax.files import saved_steps as saved_steps

FORMAT_VERSION = 1


@dataclass
class Progress:
    """All that a run needs in order to continue, beyond its arrays."""

    data_fingerprint: str
    tokenizer_sha256: str | None
    step: int = 0
    total_steps: int = 0
    rows: int = 0  # Consumed, not prefetched. This is the position in the data.
    tokens: int = 0  # Read so far, on any data.
    bag_size: int = 1  # Of the last step. While it is above 1, the switch to single tokens is still to come.
    row_shards: int = 1  # The devices that shared the rows at the start, by which a per-device batch is multiplied.
    skipped_steps: int = 0
    validation: dict[str, Any] | None = None  # The result at this very step, if there is one.
    best_step: int | None = None
    best_loss: float | None = None
    cpt_steps: Sequence[int] = ()  # The start of each decay: an extended run has several.


def read_progress(folder: Path, step: int) -> Progress:
    path = folder / str(step) / "progress" / "metadata"
    if not path.is_file():
        raise UserError(f"the checkpoint {folder / str(step)} is incomplete: move it away to use the one before it")
    return Progress(**files.read_json(path, FORMAT_VERSION))


def restore(folder: Path, step: int, like: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    """Reads the arrays that `like` names into its shardings, whatever mesh saved them."""
    ocp, path = _orbax(), folder.resolve() / str(step) / "state"
    arguments = ocp.checkpoint_utils.construct_restore_args(dict(like))
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
            return reader.restore(path, ocp.args.PyTreeRestore(dict(like), arguments, partial_restore=True))
    except Exception as error:  # Orbax reports damaged files with a bare Exception, among others.
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"the checkpoint {path.parent} cannot be read ({cause}): move it away to use the one before it"
        ) from error


@dataclass
class _Retention:
    """An Orbax preservation policy: the named checkpoints, and the latest `keep` beside the final one."""

    keep: int
    progress: Progress | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps, p = [checkpoint.step for checkpoint in checkpoints], self.progress
        if p is None or not self.keep:
            return [True] * len(steps)
        latest = sorted(step for step in steps if step != p.total_steps)[-self.keep :]
        return [step in (*latest, p.best_step, *p.cpt_steps, p.total_steps) for step in steps]


class Writer:
    """Close it, or lose the last checkpoint. Old ones are deleted only once a new one is complete."""

    def __init__(self, folder: Path, keep: int) -> None:
        ocp, self._retention = _orbax(), _Retention(keep)
        options = ocp.CheckpointManagerOptions(preservation_policy=self._retention, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def save(self, arrays: Mapping[str, jax.Array], progress: Progress) -> None:
        """Returns once the arrays are copied. A failure to write raises at the next call."""
        ocp, record = _orbax(), {"format_version": FORMAT_VERSION, **dataclasses.asdict(progress)}
        self._manager.wait_until_finished()
        self._retention.progress = dataclasses.replace(progress)
        items = ocp.args.Composite(state=ocp.args.PyTreeSave(dict(arrays)), progress=ocp.args.JsonSave(record))
        self._manager.save(progress.step, args=items, force=True)

    def close(self) -> None:
        self._manager.wait_until_finished()
        self._manager.close()


def _orbax() -> Any:
    import orbax.checkpoint  # Slow to import, and exported models do not need it.

    logging.getLogger("absl").setLevel(logging.ERROR)
    return orbax.checkpoint

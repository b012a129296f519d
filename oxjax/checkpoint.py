"""Orbax checkpoints: named arrays and a small record, written in the background."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from oxjax import files
from oxjax.errors import UserError

FORMAT_VERSION = 1


@dataclass
class Progress:
    """All that a run needs in order to continue, beyond its arrays."""

    data_fingerprint: str
    tokenizer_sha256: str | None
    step: int = 0
    total_steps: int = 0
    rows: int = 0  # Consumed, not prefetched. This is the position in the data.
    skipped_steps: int = 0
    validation: dict[str, Any] | None = None  # The result at this very step, if there is one.
    best_step: int | None = None
    best_loss: float | None = None


def saved_steps(folder: Path) -> list[int]:
    """Orbax gives a step's folder its name only when it is complete."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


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


class Writer:
    """Keeps the latest `keep` checkpoints and the one with the lowest validation loss. Close it, or lose the last."""

    def __init__(self, folder: Path, keep: int) -> None:
        ocp = _orbax()
        policies = ocp.checkpoint_managers

        def loss(metrics: dict[str, float]) -> float:
            return metrics["loss"]

        best = policies.BestN(get_metric_fn=loss, reverse=True, n=1, keep_checkpoints_without_metrics=False)
        options = ocp.CheckpointManagerOptions(
            best_fn=loss,  # Without it, Orbax forgets the metrics at a restart and deletes the best step.
            best_mode="min",
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(keep), best]),
            cleanup_tmp_directories=True,
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def save(self, arrays: Mapping[str, jax.Array], progress: Progress) -> None:
        """Returns once the arrays are copied. A failure to write raises at the next call."""
        ocp, loss = _orbax(), (progress.validation or {}).get("loss", math.nan)
        record = {"format_version": FORMAT_VERSION, **dataclasses.asdict(progress)}
        items = ocp.args.Composite(state=ocp.args.PyTreeSave(dict(arrays)), progress=ocp.args.JsonSave(record))
        self._manager.save(
            progress.step, args=items, metrics={"loss": loss} if math.isfinite(loss) else None, force=True
        )

    def close(self) -> None:
        self._manager.wait_until_finished()
        self._manager.close()


def _orbax() -> Any:
    import orbax.checkpoint  # Slow to import, and exported models do not need it.

    logging.getLogger("absl").setLevel(logging.ERROR)
    return orbax.checkpoint

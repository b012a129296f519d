"""What a run leaves beside its checkpoints: the export, the report, and the last uploads."""

import logging
import math
from pathlib import Path

from oxjax.checkpoint import Progress
from oxjax.errors import first_line
from oxjax.exports.folder import export
from oxjax.exports.loading import load_model
from oxjax.exports.reading import describe
from oxjax.files import is_export, saved_steps
from oxjax.run_folder import RunFolder
from oxjax.training.uploads import Uploads
from oxjax.watching import page

log = logging.getLogger(__name__)


def complete(run: RunFolder, progress: Progress, uploads: Uploads) -> None:
    """What a finished run may have been killed before."""
    # An export of another step that is newer than the final checkpoint is one that the user packed.
    finished = (run.checkpoints / str(progress.step)).stat().st_mtime
    packed = describe(run.export).step if is_export(run.export) else None
    if packed is None or (packed != progress.step and run.export.stat().st_mtime < finished):
        log.info("Exporting the final model, which was missing from %s", run.export)
        export(load_model(run.path, checkpoint="final"), run.export)
        packed = progress.step
    if not (report := run.path / page.FILE).exists() or report.stat().st_mtime < finished:
        write_report(run.path)
    upload_last(run, uploads, packed if progress.publishes else None)


def write_report(workdir: Path) -> None:
    try:
        page.write_page([workdir], workdir / page.FILE)
        log.info("The curves and samples are in %s", workdir / page.FILE)
    except Exception as error:
        log.warning("The run is safe, but %s was not written (%s): try `oxjax report`", page.FILE, first_line(error))


def upload_last(run: RunFolder, uploads: Uploads, exported: int | None, seconds: float = math.inf) -> None:
    """The latest checkpoint, and export/ if its step is given."""
    if steps := saved_steps(run.checkpoints):
        uploads.checkpoint(steps[-1])
    if exported:
        uploads.export(exported)
    uploads.finish(seconds)

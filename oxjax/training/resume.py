"""Whether a run folder may be used, and whether a config and its data continue the run that is in it."""

from oxjax.checkpoint import Progress
from oxjax.config.loading import differences
from oxjax.config.schema import Config
from oxjax.config.unused import NEW_TOKENIZER
from oxjax.data.corpus import Corpus
from oxjax.errors import UserError
from oxjax.files import is_export, is_run
from oxjax.run_folder import RunFolder
from oxjax.tokenizer import FILE_NAMES

# These give the position in the data its meaning.
ORDER = (
    *("train.seq_len", "data.seed", "data.weights", "data.shuffle_block_rows", "data.max_train_rows"),
    *("data.val_tokens", "data.val_fraction", "data.val_split"),
)
# With those, these may not change on the way. Anything else may.
FIXED = (*ORDER, *NEW_TOKENIZER, "model.", "optim.name", "optim.skinny_to_adamw", "tst.bag_size", "init.", "train.seed")
AFRESH = "give another --workdir, or delete that folder, to start afresh"


def require_unused(run: RunFolder) -> None:
    """Without a checkpoint a run starts over, which must not cost anyone their files."""
    if run.path.is_file():
        raise UserError(f"the workdir {run.path} is a file")
    if is_export(run.path) or is_export(run.export):
        raise UserError(f"{run.path} holds a model, but no checkpoint to resume from: {AFRESH}")
    ours = is_run(run.path)
    for path in (run.config_file, run.metrics_file, *(run.path / name for name in FILE_NAMES), *run.export.glob("*")):
        if path.exists() and not ours:
            raise UserError(f"the workdir {run.path} is not a run, and training would overwrite {path}: choose another")


def require_same_run(run: RunFolder, config: Config, corpus: Corpus, progress: Progress) -> dict[str, tuple]:
    """Gives the settings that have changed and may."""
    changes = differences(run.config(), config)
    if fixed := [f"{name}={old!r}, not {new!r}" for name, (old, new) in changes.items() if name.startswith(FIXED)]:
        raise UserError(f"{run.path} holds a run with {'; '.join(fixed)}: {AFRESH}")
    if (corpus.tokenizer and corpus.tokenizer.sha256) != progress.tokenizer_sha256:
        raise UserError(f"{run.path} holds a run with another tokenizer: {AFRESH}")
    if corpus.fingerprint != progress.data_fingerprint:
        raise UserError(f"{run.path} holds a run on other data (its paths, filters or contents): {AFRESH}")
    return {name: change for name, change in changes.items() if name != "workdir"}

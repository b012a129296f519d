"""Whether a run folder may be used, and whether a config and its data continue the run that is in it."""

import uuid
from dataclasses import asdict

import jax

from oxjax import hosts
from oxjax.checkpoint import Progress
from oxjax.config.loading import differences
from oxjax.config.schema import Config
from oxjax.config.unused import NEW_TOKENIZER
from oxjax.data.corpus import Corpus
from oxjax.errors import UserError
from oxjax.files import is_export, is_run
from oxjax.run_folder import RunFolder
from oxjax.tokenizer import FILE_NAMES
from oxjax.watching import page

# These give the position in the data its meaning.
ORDER = (
    *("train.seq_len", "data.seed", "data.weights", "data.shuffle_block_rows", "data.max_train_rows"),
    *("data.val_tokens", "data.val_fraction", "data.val_split"),
)
# With those, these may not change on the way. Anything else may.
FIXED = (*ORDER, *NEW_TOKENIZER, "model.", "optim.name", "optim.skinny_to_adamw", "tst.bag_size", "init.", "train.seed")
FIXED += ("diloco.enabled", "diloco.n_workers", "diloco.worker_id")
AFRESH = "give another --workdir, or delete that folder, to start afresh"


def require_unused(run: RunFolder) -> None:
    """Without a checkpoint a run starts over, which must not cost anyone their files."""
    if is_export(run.path) or is_export(run.export):
        raise UserError(f"{run.path} holds a model, but no checkpoint to resume from: {AFRESH}")
    ours = is_run(run.path)
    others = (run.path / name for name in (*FILE_NAMES, page.FILE))
    for path in (run.config_file, run.metrics_file, *others, *run.export.glob("*")):
        if path.exists() and not ours:
            raise UserError(f"the workdir {run.path} is not a run, and training would overwrite {path}: choose another")


def require_agreement(config: Config, run: RunFolder) -> None:
    """Processes with different settings would wait for each other for ever, and so would different folders."""
    if jax.process_count() == 1:
        return
    settings = hosts.from_each(lambda: asdict(config))
    if differing := [name for name in settings[0] if any(other[name] != settings[0][name] for other in settings)]:
        raise UserError(f"the processes differ in {', '.join(differing)}: give them all the same command and files")
    sign = run.path / hosts.from_first(lambda: f".{uuid.uuid4().hex}.tmp")
    hosts.from_first(sign.touch)
    seen = hosts.from_each(sign.exists)
    hosts.from_first(sign.unlink)
    if not all(seen):
        raise UserError(f"process {seen.index(False)} does not see {run.path}: give a --workdir that all hosts share")


def require_same_run(
    run: RunFolder, config: Config, corpus: Corpus, progress: Progress, hub: str | None
) -> dict[str, tuple]:
    """Gives the settings that have changed and may. `hub` names the repository that `run` has come from."""
    changes = differences(run.config(), config)

    def refuse(what: str, *starts: str) -> UserError:
        fields = [f"{name}={old!r}, not {new!r}" for name, (old, new) in changes.items() if name.startswith(starts)]
        advice = "give another --repo to start afresh" if hub else AFRESH
        return UserError(
            f"{hub or run.path} holds a run {what.format('; '.join(fields) or 'the files differ')}: {advice}"
        )

    # Like `train.dtype`, the type of the residual stream changes only the rounding.
    if any(name.startswith(FIXED) for name in changes.keys() - {"model.residual_dtype"}):
        raise refuse("with {}", *FIXED)
    if (corpus.tokenizer and corpus.tokenizer.sha256) != progress.tokenizer_sha256:
        raise refuse("with another tokenizer ({})", "tokenizer.")
    if corpus.fingerprint != progress.data_fingerprint:
        raise refuse("on other data ({})", "data.")
    return {name: change for name, change in changes.items() if name != "workdir"}

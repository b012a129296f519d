"""The tasks of lm-eval, which is an extra and is imported only when they are run."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from oxjax.config.fields import Count, Natural, convert
from oxjax.errors import UserError, first_line, import_extra, suggest
from oxjax.model.trained import TrainedModel, require_model

KEPT = ("results", "group_subtasks", "versions", "n-shot", "n-samples", "higher_is_better")
RESAMPLES = 1000  # For bootstrapped standard errors. lm-eval's 100,000 need a fork, which JAX forbids.
log = logging.getLogger(__name__)


def evaluate_tasks(
    model: TrainedModel,
    tasks: str | Sequence[str],
    *,
    limit: int | None = None,
    num_fewshot: int | None = None,
    include_path: str | os.PathLike[str] | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
) -> dict[str, Any]:
    """Runs lm-eval, and returns its "results" by task and metric, with its "n-shot", "n-samples" and "versions".

    `tasks` are names, patterns or YAML files, and `include_path` is a folder with more. `limit` is for each task.
    `seq_len` is the context length: by default the one that the model declares, or else that of training.
    """
    require_model(model)
    limit, num_fewshot = convert(Count | None, limit, "limit"), convert(Natural | None, num_fewshot, "num_fewshot")
    seq_len, batch_size = convert(Count | None, seq_len, "seq_len"), convert(Count | None, batch_size, "batch_size")
    lm_eval = import_extra("lm_eval", "eval", "evaluating on tasks")
    from oxjax.evaluation.lm_eval import Adapter

    model.warn_beyond_context(seq_len or 0)
    adapter = Adapter(model, seq_len or model.context or model.seq_len, batch_size)
    os.environ.setdefault("DISABLE_MULTIPROC", "1")
    try:
        with contextlib.redirect_stdout(sys.stderr), _without_machine_survey():
            manager, names = _find(convert(tuple[str, ...], tasks, "tasks"), include_path)
            found = lm_eval.simple_evaluate(
                adapter,
                tasks=names,
                task_manager=manager,
                limit=limit,
                num_fewshot=num_fewshot,
                bootstrap_iters=RESAMPLES,
                log_samples=False,
                torch_random_seed=None,
            )
    except UserError:
        raise
    except Exception as error:  # Of a task's file, its templates, its data set or the Hub.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"lm-eval failed ({cause}): check the task, and that its data can be reached") from error
    if num_fewshot and (fixed := [task for task, shots in found["n-shot"].items() if shots == 0]):
        log.warning("num_fewshot has no effect on tasks that set it to 0: %s", ", ".join(fixed))
    return {key: found[key] for key in KEPT if key in found}


@contextlib.contextmanager
def _without_machine_survey() -> Iterator[None]:
    """lm-eval has no switch for its survey, which runs pip, and git, which complains outside a repository."""
    from lm_eval import evaluator

    originals = {name: x for name, x in vars(evaluator).items() if name in ("get_git_commit_hash", "add_env_info")}
    vars(evaluator).update(dict.fromkeys(originals, lambda *_: None))
    try:
        yield
    finally:
        vars(evaluator).update(originals)


def _find(wanted: Sequence[str], include_path: str | os.PathLike[str] | None) -> tuple[Any, list[str]]:
    from lm_eval.tasks import TaskManager

    folder = None if include_path is None else Path(include_path).expanduser()
    if folder and not folder.is_dir():
        raise UserError(f"include_path={str(folder)!r} must be a folder of lm-eval's task files")
    if not wanted:
        raise UserError("no task is named: give some, such as hellaswag,piqa")
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(wanted) <= set(manager.all_subtasks):  # Indexing lm-eval's thousands of tasks takes seconds.
        manager = TaskManager(include_path=folder)
    names: list[str] = []
    for name in wanted:
        matches = manager.match_tasks([name])
        if not matches and not Path(name).is_file():
            hint = suggest(name, manager.all_tasks)
            raise UserError(f"unknown task {name}: {hint if hint.endswith('?') else '`lm-eval ls tasks` lists all'}")
        names += matches or [name]
    return manager, list(dict.fromkeys(names))

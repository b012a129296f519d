"""Loads a model from an export or from a run's checkpoints, onto one device."""

import dataclasses
import os
from pathlib import Path
from typing import get_args

import jax
import jax.numpy as jnp

from oxjax import runtime
from oxjax.checkpoint import restore, saved_steps
from oxjax.config.schema import Precision
from oxjax.errors import UserError
from oxjax.exports.download import download_settings, download_weights
from oxjax.exports.reading import describe, json_in, read_export
from oxjax.files import is_export, is_run
from oxjax.model import Model
from oxjax.names import is_hub_model
from oxjax.run_folder import RunFolder, load_tokenizer
from oxjax.tokenizer import Tokenizer
from oxjax.trained import TrainedModel


def load_model(
    path: str | os.PathLike[str],
    *,
    checkpoint: str | int | None = None,
    dtype: Precision = "auto",
    tokenizer: str | os.PathLike[str] | None = None,
) -> TrainedModel:
    """`path` is an export or a run folder. Of a run, `checkpoint` picks "latest", "best", "final", "cpt" or a step.

    `dtype` is the type to compute in. `tokenizer` is for a model that was trained on bare token ids.
    """
    if dtype not in get_args(Precision):
        raise UserError(f"dtype={dtype!r} must be one of {', '.join(get_args(Precision))}")
    runtime.start()
    name, compute = os.fspath(path), runtime.compute_dtype(dtype, jax.devices()[0])
    run = RunFolder(download_settings(name) if is_hub_model(name) else Path(name).expanduser())
    steps = saved_steps(run.checkpoints)
    if "model_type" in json_in(run.path):
        if checkpoint is not None:
            raise UserError(f"{path} is an export, which has no checkpoints to choose from: give the run folder")
        if is_hub_model(name):
            describe(run.path)
            download_weights(name, run.path)
        model = read_export(run.path, compute)
    elif checkpoint is None and is_export(run.export) and (not steps or _is_whole(run.export, steps[-1])):
        model = dataclasses.replace(read_export(run.export, compute), run=run.path if is_run(run.path) else None)
    elif steps or is_run(run.path):
        model = _read_checkpoint(run, "latest" if checkpoint is None else str(checkpoint).lower(), compute)
    else:
        problem = "is neither an oxjax export nor a run with a checkpoint" if run.path.exists() else "does not exist"
        raise UserError(f"the model {path} {problem}")
    return model if tokenizer is None else _with_tokenizer(model, Tokenizer.load(tokenizer))


def _is_whole(export: Path, step: int) -> bool:
    """Whether an export holds just what the checkpoint of `step` does. It is quicker to open."""
    fields = describe(export)
    return (fields["step"], fields.get("dtype")) == (step, "float32")


def _read_checkpoint(run: RunFolder, which: str, dtype: str) -> TrainedModel:
    config, progress = run.config(), run.find(which)
    model, device = Model(config.model, dtype), jnp.zeros(()).sharding
    like = {
        f"params:{k}": jax.ShapeDtypeStruct(w.shape, jnp.float32, sharding=device) for k, w in model.weights.items()
    }
    params = {name.removeprefix("params:"): x for name, x in restore(run.checkpoints, progress.step, like).items()}
    tokenizer = load_tokenizer(run.path, progress.tokenizer_sha256)
    seq_len, doc_masking = config.train.seq_len, config.data.doc_masking
    return TrainedModel(model, params, tokenizer, seq_len, doc_masking, progress.step, run=run.path)


def _with_tokenizer(model: TrainedModel, tokenizer: Tokenizer) -> TrainedModel:
    if model.tokenizer and model.tokenizer.sha256 != tokenizer.sha256:
        raise UserError("the model was trained with another tokenizer, which it carries: leave out --tokenizer")
    if tokenizer.vocab_size > (rows := len(model.model.head(model.params))):
        raise UserError(f"the tokenizer has {tokenizer.vocab_size} tokens, and the model only {rows}")
    # Without a tokenizer, training could not tell where documents end.
    return model if model.tokenizer else dataclasses.replace(model, tokenizer=tokenizer, doc_masking=False)


def read_architecture(folder: Path) -> tuple[Model, int]:
    """The model of an export or a run, and the length of its training rows. No weights are read."""
    run = RunFolder(folder)
    if is_export(folder):
        fields = describe(folder)
        return Model(fields["model"]), fields["seq_len"]
    if not is_run(folder):
        raise UserError(f"the model {folder} is neither an oxjax export nor a run")
    config = run.config()
    return Model(config.model), config.train.seq_len

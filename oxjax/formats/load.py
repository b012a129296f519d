"""Loads any MODEL onto one device: a run, an export, a model from elsewhere, a Hub id, or a config's model."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import jax
import jax.numpy as jnp

from oxjax import hub
from oxjax.compat.oxidizr_weights import TRAINING_CONFIG
from oxjax.config.schema import Precision
from oxjax.errors import Unreachable, UserError
from oxjax.files import is_export, is_hub_model, is_run, json_in, saved_steps
from oxjax.formats.bare_weights import describe_bare, read_bare
from oxjax.formats.hf import CONFIG, GENERATION_CONFIG, Description, describe, has_tokenizer, read_export
from oxjax.formats.locate import is_weights_file, resolve_model
from oxjax.formats.model_card import META
from oxjax.model.decoder import Model
from oxjax.model.trained import TrainedModel
from oxjax.runtime import devices
from oxjax.storage.checkpoint import restore
from oxjax.storage.run_folder import RunFolder, load_tokenizer
from oxjax.storage.tensors import INDEX, WEIGHTS, folder_of, no_weights, weight_files
from oxjax.tokenizer import Tokenizer
from oxjax.tokenizer.load import HUB_FILES
from oxjax.tokenizer.vocabularies import fitted, likely_vocabulary

WEIGHT_FILES = ("*.safetensors", "*model*.bin", "*.pt", "*.pth", "*.ckpt")  # Pickles too, to refuse them as such.
log = logging.getLogger(__name__)


def load_model(
    path: str | os.PathLike[str],
    *,
    checkpoint: str | int | None = None,
    dtype: Precision = "auto",
    tokenizer: str | os.PathLike[str] | None = None,
) -> TrainedModel:
    """`path` is a run folder, a model's folder or .safetensors file, a Hub id, or the config that trains the model.

    Of a run, `checkpoint` picks "latest", "best", "final", "cpt" or a step. `dtype` is the type to compute in.
    `tokenizer` is for a model that carries none.
    """
    if dtype not in get_args(Precision):
        raise UserError(f"dtype={dtype!r} must be one of {', '.join(get_args(Precision))}")
    return read_model(os.fspath(path), checkpoint, dtype, tokenizer, on_host=False)


def read_model(
    path: str,
    checkpoint: str | int | None = None,
    dtype: Precision = "auto",
    tokenizer: str | os.PathLike[str] | None = None,
    *,
    on_host: bool,
) -> TrainedModel:
    """Does the work of `load_model`. With `on_host`, the weights are NumPy arrays and no device's memory is touched."""
    name = resolve_model(path)
    record = describe_model(name)
    devices.start()
    compute = devices.compute_dtype(dtype, jax.devices()[0])
    if record.origin == "run":
        model = _read_run(RunFolder(record.path), checkpoint, compute, on_host)
    elif checkpoint is not None:
        raise UserError(f"{path} is an export, which has no checkpoints to choose from: give the run folder")
    elif record.origin == "weights":
        model = read_bare(record, compute, on_host)
    else:
        if is_hub_model(name):
            _download_weights(name, record.path)
        model = read_export(record, compute, on_host)
    for assumption in record.assumptions if tokenizer is None else record.assumed:
        log.warning("Assuming %s", assumption)
    tokenizer = record.vocabulary if tokenizer is None else tokenizer
    return model if tokenizer is None else _with_tokenizer(model, Tokenizer.load(tokenizer))


def describe_model(name: str) -> Description:
    path = _download_settings(name) if is_hub_model(name) else Path(name).expanduser()
    if not path.exists():
        raise UserError(f"the model {name} does not exist")
    if not path.is_dir() and not is_weights_file(path):
        raise UserError(f"{name} is neither a config nor a .safetensors file. Pickles can run code, and are not loaded")
    folder, run = folder_of(path), RunFolder(path)
    if is_run(path) or (saved_steps(run.checkpoints) and not is_export(path)):
        config = run.config()
        return Description(path=path, model=config.model, seq_len=config.train.seq_len, origin="run")
    if "model_type" in json_in(folder):
        record = dataclasses.replace(describe(folder), path=path)
    elif is_export(run.export):
        record = describe(run.export)
    elif is_hub_model(name) or is_weights_file(path) or any(any(path.glob(x)) for x in WEIGHT_FILES):
        if is_hub_model(name):
            _download_weights(name, path)
        record = describe_bare(path)
    else:
        raise UserError(f"the model {name} is neither a run with a checkpoint nor a folder with model.safetensors")
    if record.origin == "export" or has_tokenizer(folder):
        return dataclasses.replace(record, vocabulary=None)
    guess = None if record.vocabulary else likely_vocabulary(record.model.vocab_size)
    return dataclasses.replace(record, vocabulary=record.vocabulary or guess, guessed=bool(guess))


def _download_settings(name: str) -> Path:
    """Downloads everything but the weights, so that a model can be described or refused first."""
    with _explaining_hub_errors(name):
        return hub.download(name, [CONFIG, GENERATION_CONFIG, TRAINING_CONFIG, META, INDEX, *HUB_FILES])


def _download_weights(name: str, snapshot: Path) -> None:
    for file in weight_files(snapshot):
        with _explaining_hub_errors(name):
            if not hub.download_into(snapshot, name, file):
                raise no_weights(name) if file == WEIGHTS else UserError(f"{name} lacks its shard {file}")


@contextlib.contextmanager
def _explaining_hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        raise UserError(
            f"the model {name} does not exist on disk, and the Hub did not give it ({error}): check the path or the "
            "id, and set HF_TOKEN for a private or gated model"
        ) from None


def _read_run(run: RunFolder, checkpoint: str | int | None, dtype: str, on_host: bool) -> TrainedModel:
    """An export that holds just what the latest checkpoint does is quicker to open."""
    if checkpoint is None and is_export(run.export):
        steps, record = saved_steps(run.checkpoints), describe(run.export)
        if not steps or (record.step == steps[-1] and record.dtype == "float32" and record.tokenizer_sha256):
            return dataclasses.replace(read_export(record, dtype, on_host), run=run.path)
    return _read_checkpoint(run, "latest" if checkpoint is None else str(checkpoint).lower(), dtype, on_host)


def _read_checkpoint(run: RunFolder, which: str, dtype: str, on_host: bool) -> TrainedModel:
    config, progress = run.config(), run.find(which)
    model, device = Model(config.model, dtype), None if on_host else jnp.zeros(()).sharding
    like = {
        f"params:{k}": jax.ShapeDtypeStruct(w.shape, jnp.float32, sharding=device) for k, w in model.weights.items()
    }
    params = {name.removeprefix("params:"): x for name, x in restore(run.checkpoints, progress.step, like).items()}
    tokenizer = load_tokenizer(run.path, progress.tokenizer_sha256)
    seq_len, doc_masking = config.train.seq_len, config.data.doc_masking
    return TrainedModel(model, params, tokenizer, seq_len, doc_masking, progress.step, run.path, **progress.inherited)


def _with_tokenizer(model: TrainedModel, tokenizer: Tokenizer) -> TrainedModel:
    if model.tokenizer and model.tokenizer.sha256 != tokenizer.sha256:
        raise UserError("the model was trained with another tokenizer, which it carries: leave out --tokenizer")
    if model.tokenizer:
        return model
    # Without a tokenizer, training could not tell where documents end.
    return dataclasses.replace(
        model, tokenizer=fitted(tokenizer, len(model.model.head(model.params))), doc_masking=False
    )

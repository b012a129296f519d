"""The export format: `model.safetensors`, `config.json` and the tokenizer."""

import dataclasses
import os
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from oxjax import files
from oxjax.config.schema import DTYPES
from oxjax.errors import UserError
from oxjax.files import is_export
from oxjax.tokenizer import FILE_NAMES
from oxjax.trained import TrainedModel

FORMAT_VERSION = 1
WEIGHTS, CONFIG = "model.safetensors", "config.json"


def export(model: TrainedModel, folder: str | os.PathLike[str], *, dtype: str = "float32") -> Path:
    """Writes a new folder or updates an earlier export, all at once. Files that the user added to it are kept."""
    path, tokenizer = Path(folder).expanduser().resolve(), model.tokenizer
    if dtype not in DTYPES:
        raise UserError(f"dtype={dtype!r} must be one of {', '.join(DTYPES)}")
    if path.exists() and not is_export(path) and (path.is_file() or any(path.iterdir())):
        raise UserError(f"{folder} exists and is not an export: choose a new or empty folder")
    fields = {
        "model_type": "oxjax",
        "model": dataclasses.asdict(model.model.cfg),
        "dtype": dtype,
        "seq_len": model.seq_len,
        "doc_masking": model.doc_masking,
        "step": model.step,
        "eos_token_id": tokenizer.eos_id if tokenizer else None,
        "tokenizer_sha256": tokenizer.sha256 if tokenizer else None,
    }
    tensors = {name: np.asarray(w).astype(jnp.dtype(dtype), order="C", copy=False) for name, w in model.params.items()}
    with files.new_folder(path) as draft:
        if path.exists():
            ours = [WEIGHTS, CONFIG, *FILE_NAMES]
            shutil.copytree(path, draft, True, lambda at, _: ours if Path(at) == path else [], dirs_exist_ok=True)
        files.write_json(draft / CONFIG, FORMAT_VERSION, fields)
        safetensors.numpy.save_file(tensors, draft / WEIGHTS, metadata={"format": "pt"})
        shutil.copymode(draft / CONFIG, draft / WEIGHTS)  # safetensors lets only the owner read it.
        if tokenizer:
            tokenizer.save(draft)
    return Path(folder)

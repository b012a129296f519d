"""Fetches a model from the Hugging Face Hub into its cache, which also serves when the Hub cannot be reached."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from oxjax.compat.oxidizr_weights import TRAINING_CONFIG
from oxjax.errors import UserError, first_line
from oxjax.formats.hf import CONFIG, GENERATION_CONFIG
from oxjax.formats.model_card import META
from oxjax.formats.tensors import INDEX, WEIGHTS, no_weights, weight_files
from oxjax.tokenizer.load import HUB_FILES


def download_settings(name: str) -> Path:
    """All but the weights, so that a model can be described or refused first. `name` is `owner/name[@revision]`."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repo, _, revision = name.partition("@")
    wanted = [CONFIG, GENERATION_CONFIG, TRAINING_CONFIG, META, INDEX, *HUB_FILES]
    with _explained(name), disable_progress_bars():
        return Path(snapshot_download(repo, revision=revision or None, allow_patterns=wanted))


def download_weights(name: str, folder: Path) -> None:
    """Into the `folder` that `download_settings` gave, whose name is its commit."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from huggingface_hub.utils import disable_progress_bars

    for file in weight_files(folder):
        with _explained(name), contextlib.nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            try:
                hf_hub_download(name.partition("@")[0], file, revision=folder.name)
            except RemoteEntryNotFoundError:
                raise no_weights(name) if file == WEIGHTS else UserError(f"{name} lacks its shard {file}") from None


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Of the Hub, of its HTTP client or of the disk.
        raise UserError(
            f"the model {name} does not exist on disk, and the Hub did not give it ({first_line(error)}): check the "
            "path or the id, and set HF_TOKEN for a private or gated model"
        ) from None

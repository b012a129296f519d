"""A folder's safetensors, whole or in shards. Tensors are read one at a time, and pickles never."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp  # Also teaches NumPy bfloat16.
import numpy as np
import safetensors

from oxjax import files
from oxjax.errors import UserError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOATS = ("F32", "BF16", "F16", "F64")
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
Shapes = dict[str, tuple[int, ...]]


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold a folder's weights, or would."""
    index = folder / INDEX
    if (folder / WEIGHTS).is_file() or not index.is_file():
        return [WEIGHTS]
    places = files.parse_json(index, index.read_bytes()).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(x, str) and x == Path(x).name and x.endswith(".safetensors") for x in names):
        raise UserError(f"{index} must have a weight_map that names .safetensors files beside it")
    return sorted(set(names))


def no_weights(where: object, name: str) -> UserError:
    return UserError(
        f"{where} has no {name}. oxjax reads only safetensors, since a pickle such as pytorch_model.bin can run code: "
        "convert the model with transformers' save_pretrained"
    )


class Tensors:
    def __init__(self, path: Path) -> None:
        """`path` is a folder or one file."""
        self.path = path
        self.shapes: Shapes = {}
        self._files: dict[str, Path] = {}
        for file in [path / name for name in weight_files(path)] if path.is_dir() else [path]:
            if not file.is_file() and any(other.suffix in PICKLES for other in path.glob("*model*")):
                raise no_weights(path, file.name)
            with _opened(file) as contents:
                for name in contents.keys():  # noqa: SIM118  It is no dictionary.
                    header = contents.get_slice(name)
                    if header.get_dtype() not in FLOATS:
                        raise UserError(f"{name} in {file} is {header.get_dtype()}: use the unquantised weights")
                    if self._files.setdefault(name, file) != file:
                        raise UserError(f"{name} is both in {file} and in {self._files[name].name}")
                    self.shapes[name] = tuple(header.get_shape())

    def __getitem__(self, name: str) -> np.ndarray:
        with _opened(self._files[name]) as contents:
            return contents.get_tensor(name).astype(jnp.float32, copy=False)

    def require(self, wanted: Mapping[str, tuple[int, ...]], by: str) -> None:
        """There must be just these tensors. One left over would be a part of the model that oxjax leaves out."""
        if extra := sorted(self.shapes.keys() - wanted.keys()):
            more = f" and {len(extra) - 1} more" if extra[1:] else ""
            raise UserError(f"{self.path} has {extra[0]}{more}, for which the model has no place by {by}")
        for name, shape in wanted.items():
            if name not in self.shapes:
                raise UserError(f"{self.path} lacks {name}, which the model has by {by}")
            if self.shapes[name] != shape:
                raise UserError(f"{name} has shape {self.shapes[name]} in {self.path}, but {shape} by {by}")


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(file, "numpy") as contents:
            yield contents
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{file} cannot be read: {error}") from None

"""Arrays in the store, as safetensors files that are named for their checksum. Other workers' are checked first."""

import math
import re
import time
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from oxjax.diloco.outer import Arrays
from oxjax.errors import UserError, first_line
from oxjax.files import sha256
from oxjax.store import Store, View

FILE = r"[0-9a-f]{64}\.safetensors"
VERSION = {"format_version": "1"}
HEADER_BYTES = 1024  # Allowed for each array.
SECOND_LOOK_SECONDS = 600  # A file may have been damaged on the way here, and not in the store.
CODES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "int32": "I32", "int64": "I64"}


class Garbage(Exception):
    """Says what is wrong with a file, in words that follow "it"."""


def checksum_of(name: str) -> str:
    return PurePosixPath(name).stem


def listed(view: View, folder: str) -> list[str]:
    return [name for name in view.under(folder) if re.fullmatch(FILE, name.removeprefix(f"{folder}/"))]


class Shelf:
    """Keeps a copy in the folder `scratch` of each file that it has packed or fetched, until `forget`."""

    def __init__(self, store: Store, scratch: Path) -> None:
        self.store, self._scratch = store, scratch
        self._sound: dict[str, str] = {}  # The version of each file that is known to be what its name says.
        self._unsound: dict[tuple[str, str], float] = {}  # When a version was found not to be.

    def pack(self, folder: str, arrays: Arrays) -> str:
        """The name under which `send` will store them."""
        draft = self._scratch / "draft"
        try:
            self._scratch.mkdir(parents=True, exist_ok=True)
            safetensors.numpy.save_file({k: np.asarray(x, order="C") for k, x in arrays.items()}, draft, VERSION)
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"cannot write to {self._scratch} ({first_line(error)}): free some space") from None
        name = f"{folder}/{sha256(draft)}.safetensors"
        draft.replace(self._copy(name))
        return name

    def holds(self, view: View, name: str) -> bool:
        return name in view.files and view.files[name].version == self._sound.get(name)

    def send(self, name: str, replacing: Collection[str] = ()) -> None:
        self.store.commit({name: self._copy(name)}, replacing, message=f"Add {PurePosixPath(name).parent}")
        if entry := self.store.view().files.get(name):
            self._sound[name] = entry.version

    def load(self, view: View, name: str, like: Mapping[str, Any], dtypes: Collection[str] = ()) -> Arrays:
        """Finite arrays with the names, shapes and types of `like`, or of any of `dtypes`. Or else `Garbage`."""
        if not self._copy(name).exists():
            self._fetch(view, name, sum(x.dtype.itemsize * math.prod(x.shape) + HEADER_BYTES for x in like.values()))
        try:
            with safetensors.safe_open(self._copy(name), "np") as file:
                if not VERSION.items() <= (file.metadata() or VERSION).items():
                    raise Garbage("is in another version of the format")
                if set(file.keys()) != like.keys():
                    raise Garbage("holds other arrays than this model's")
                for key, x in like.items():
                    found, allowed = file.get_slice(key), [CODES[dtype] for dtype in (x.dtype.name, *dtypes)]
                    if tuple(found.get_shape()) != x.shape or found.get_dtype() not in allowed:
                        raise Garbage(f"has {key} in another shape or type")
                arrays = {key: file.get_tensor(key) for key in like}
        except safetensors.SafetensorError:
            raise Garbage("is not a safetensors file") from None
        if not all(np.isfinite(x).all() for x in arrays.values()):
            raise Garbage("is not finite")
        return arrays

    def forget(self, but: Collection[str] = ()) -> None:
        for path in set(self._scratch.glob("*.safetensors")) - set(map(self._copy, but)):
            path.unlink()
        self._sound, self._unsound = {name: self._sound[name] for name in but if name in self._sound}, {}

    def _copy(self, name: str) -> Path:
        return self._scratch / PurePosixPath(name).name

    def _fetch(self, view: View, name: str, most_bytes: int) -> None:
        if (entry := view.files.get(name)) is None:
            raise Garbage("is missing")
        if entry.size > most_bytes:
            raise Garbage("is too large for this model")
        if time.monotonic() - self._unsound.get((name, entry.version), -math.inf) > SECOND_LOOK_SECONDS:
            draft = view.download(name, self._scratch / "draft")
            if sha256(draft) == checksum_of(name):
                draft.replace(self._copy(name))
                self._sound[name] = entry.version
                return
            self._unsound[name, entry.version] = time.monotonic()
        raise Garbage("fails its checksum")

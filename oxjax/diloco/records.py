"""The files in the store: JSON records, for the newest round, the lease and each worker, and blobs of arrays.

A blob is a safetensors file that is named for its checksum. Those of other workers are verified before they are used.
"""

import contextlib
import dataclasses
import json
import math
import re
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Generic, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

from oxjax.config.fields import Count, Natural, Rule, Text, build
from oxjax.errors import UserError, first_line
from oxjax.files import parse_json, sha256
from oxjax.storage.store import Store, View

T = TypeVar("T")
VERSION = 1
RUN, LEASE = "run.json", "lease.json"
MAX_RECORD_BYTES = 1 << 20
FILE = r"[0-9a-f]{64}\.safetensors"
METADATA = {"format_version": "1"}
HEADER_BYTES = 1024  # Allowed for each array.
REFETCH_SECONDS = 600  # A file may have been damaged on the way here, and not in the store.
CODES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "int32": "I32", "int64": "I64"}
Arrays = dict[str, np.ndarray]
WeightsFile = Annotated[str, Rule(re.compile(rf"rounds/\d{{1,12}}/weights/{FILE}").fullmatch, "a file of weights")]
MomentumFile = Annotated[str, Rule(re.compile(rf"outer/\d{{1,12}}/{FILE}").fullmatch, "a file of momentum")]


@dataclass(frozen=True, kw_only=True)
class Round:
    """A published θ, from which the workers start."""

    number: Natural
    step: Natural
    bag_size: Count  # The one that θ is made for. While it is above 1, the switch to single tokens is still to come.
    weights: WeightsFile
    momentum: MomentumFile | None = None
    leader: Natural  # The worker that published it.
    workers: tuple[Natural, ...] = ()  # Those whose deltas made it.
    settings: tuple[tuple[Text, Text], ...]  # The names and JSON values that all workers must share.

    def deltas_of(self, worker: int) -> str:
        return f"rounds/{self.number}/deltas/{checksum_of(self.weights)[:16]}/{worker}"


@dataclass(frozen=True, kw_only=True)
class Claim:
    worker: Natural
    holder: Text  # Drawn afresh by each process.
    beat: Natural = 0


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Who a worker is. Workers may differ in these settings, but each keeps its own."""

    run_id: str
    settings: tuple[tuple[Text, Text], ...]


def as_settings(values: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    return tuple((name, json.dumps(value)) for name, value in values.items())


def in_words(theirs: Mapping[str, str], ours: Iterable[tuple[str, str]]) -> str:
    """Lists the settings that both have and that differ."""
    return "; ".join(f"{name}={theirs[name][:70]}, not {x}" for name, x in ours if theirs.get(name, x) != x)


def encode(record: Round | Claim | Identity) -> bytes:
    return json.dumps({"format_version": VERSION, **dataclasses.asdict(record)}).encode()


class WatchedFile(Generic[T]):
    """A JSON record in the store, which is downloaded only when it has changed."""

    def __init__(self, name: str, kind: type[T]) -> None:
        self._name, self._kind = name, kind
        self._last: tuple[str, T | None] | None = None

    def read(self, view: View) -> T | None:
        """Returns None if the record is missing or invalid."""
        entry, last = view.files.get(self._name), self._last
        if entry is None or entry.size > MAX_RECORD_BYTES:
            return None
        if last is None or last[0] != entry.version:
            last = entry.version, self._parse(view.read(self._name), view.store.name)
            self._last = last
        return last[1]

    def _parse(self, data: bytes, store: str) -> T | None:
        version = None
        with contextlib.suppress(UserError, TypeError, RecursionError):  # A field that is absent is a TypeError.
            fields: dict[str, Any] = parse_json(Path(self._name), data)
            if (version := fields.pop("format_version", None)) == VERSION:
                return build(self._kind, fields)
        if isinstance(version, int) and version > VERSION:  # If it counted as invalid, it would be overwritten.
            raise UserError(f"{self._name} in {store} was written by a newer oxjax: upgrade this one")
        return None


class InvalidBlob(Exception):
    """Its message says what is wrong with a blob, in words that follow "it"."""


def checksum_of(name: str) -> str:
    return PurePosixPath(name).stem


def listed(view: View, folder: str) -> list[str]:
    return [name for name in view.under(folder) if re.fullmatch(FILE, name.removeprefix(f"{folder}/"))]


class BlobCache:
    """Keeps a copy in the folder `scratch` of each file that it has packed or fetched, until `forget`."""

    def __init__(self, store: Store, scratch: Path) -> None:
        self.store, self._scratch = store, scratch
        self._verified: dict[str, str] = {}  # The version of each file that is known to be what its name says.
        self._corrupt: dict[tuple[str, str], float] = {}  # When a version was found not to be.

    def pack(self, folder: str, arrays: Arrays) -> str:
        """Writes the arrays to the cache, and returns the name under which `send` will store them."""
        draft = self._scratch / "draft"
        try:
            self._scratch.mkdir(parents=True, exist_ok=True)
            safetensors.numpy.save_file({k: np.asarray(x, order="C") for k, x in arrays.items()}, draft, METADATA)
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"cannot write to {self._scratch} ({first_line(error)}): free some space") from None
        name = f"{folder}/{sha256(draft)}.safetensors"
        draft.replace(self._copy(name))
        return name

    def holds(self, view: View, name: str) -> bool:
        return name in view.files and view.files[name].version == self._verified.get(name)

    def send(
        self, names: Sequence[str], delete: Collection[str] = (), new: Round | None = None, parent: View | None = None
    ) -> None:
        """Makes one commit, which also publishes the round `new` if it is given."""
        add: dict[str, Path | bytes] = {name: self._copy(name) for name in names}
        message = f"Round {new.number}" if new else f"Add {PurePosixPath(names[0]).parent}"
        self.store.commit(add | {RUN: encode(new)} if new else add, delete, message=message, parent=parent)
        stored = self.store.view().files
        self._verified |= {name: stored[name].version for name in names if name in stored}

    def load(self, view: View, name: str, like: Mapping[str, Any], dtypes: Collection[str] = ()) -> Arrays:
        """Returns finite arrays with the names, shapes and types (or any of `dtypes`) of `like`, or raises."""
        if not self._copy(name).exists():
            self._fetch(view, name, sum(x.dtype.itemsize * math.prod(x.shape) + HEADER_BYTES for x in like.values()))
        try:
            with safetensors.safe_open(self._copy(name), "np") as file:
                if not METADATA.items() <= (file.metadata() or METADATA).items():
                    raise InvalidBlob("is in another version of the format")
                if set(file.keys()) != like.keys():
                    raise InvalidBlob("holds other arrays than this model's")
                for key, x in like.items():
                    found, allowed = file.get_slice(key), [CODES[dtype] for dtype in (x.dtype.name, *dtypes)]
                    if tuple(found.get_shape()) != x.shape or found.get_dtype() not in allowed:
                        raise InvalidBlob(f"has {key} in another shape or type")
                arrays = {key: file.get_tensor(key) for key in like}
        except safetensors.SafetensorError:
            raise InvalidBlob("is not a safetensors file") from None
        if not all(np.isfinite(x).all() for x in arrays.values()):
            raise InvalidBlob("is not finite")
        return arrays

    def forget(self, but: Collection[str] = ()) -> None:
        for path in set(self._scratch.glob("*.safetensors")) - set(map(self._copy, but)):
            path.unlink()
        self._verified = {name: self._verified[name] for name in but if name in self._verified}
        self._corrupt = {}

    def _copy(self, name: str) -> Path:
        return self._scratch / PurePosixPath(name).name

    def _fetch(self, view: View, name: str, most_bytes: int) -> None:
        if (entry := view.files.get(name)) is None:
            raise InvalidBlob("is missing")
        if entry.size > most_bytes:
            raise InvalidBlob("is too large for this model")
        if time.monotonic() - self._corrupt.get((name, entry.version), -math.inf) > REFETCH_SECONDS:
            draft = view.download(name, self._scratch / "draft")
            if sha256(draft) == checksum_of(name):
                draft.replace(self._copy(name))
                self._verified[name] = entry.version
                return
            self._corrupt[name, entry.version] = time.monotonic()
        raise InvalidBlob("fails its checksum")

"""The two JSON files of the store: the newest round, and the lease."""

import contextlib
import dataclasses
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, Self, TypeVar

from oxjax.config.values import Count, Natural, Rule, Text, build
from oxjax.diloco.shelf import FILE, checksum_of
from oxjax.errors import UserError
from oxjax.files import parse_json
from oxjax.store import View

T = TypeVar("T")
VERSION = 1
RUN, LEASE = "run.json", "lease.json"
LARGEST = 1 << 20  # Bytes.
WeightsFile = Annotated[str, Rule(re.compile(rf"rounds/\d{{1,12}}/weights/{FILE}").fullmatch, "a file of weights")]
MomentumFile = Annotated[str, Rule(re.compile(rf"outer/\d{{1,12}}/{FILE}").fullmatch, "a file of momentum")]


@dataclass(frozen=True, kw_only=True)
class Round:
    """A published θ, from which the workers start."""

    number: Natural
    step: Natural
    bag_size: Count  # That θ is made for. While it is above 1, the switch to single tokens is still to come.
    weights: WeightsFile
    momentum: MomentumFile | None = None
    leader: Natural  # The worker that published it.
    workers: tuple[Natural, ...] = ()  # Whose deltas made it.
    settings: tuple[tuple[Text, Text], ...]  # That all workers must share, as names and JSON values.

    def deltas_of(self, worker: int) -> str:
        return f"rounds/{self.number}/deltas/{checksum_of(self.weights)[:16]}/{worker}"


@dataclass(frozen=True, kw_only=True)
class Claim:
    worker: Natural
    holder: Text  # Drawn afresh by each process.
    beat: Natural = 0

    def renewed(self) -> Self:
        return dataclasses.replace(self, beat=self.beat + 1)


def encode(record: Round | Claim) -> bytes:
    return json.dumps({"format_version": VERSION, **dataclasses.asdict(record)}).encode()


class Watched(Generic[T]):
    """One of the files, which is downloaded only when it has changed."""

    def __init__(self, name: str, kind: type[T]) -> None:
        self._name, self._kind = name, kind
        self._last: tuple[str, T | None] | None = None

    def read(self, view: View) -> T | None:
        """None if it is missing or is garbage."""
        entry, last = view.files.get(self._name), self._last
        if entry is None or entry.size > LARGEST:
            return None
        if last is None or last[0] != entry.version:
            last = self._last = entry.version, self._parse(view.read(self._name), view.store.name)
        return last[1]

    def _parse(self, data: bytes, store: str) -> T | None:
        version = None
        with contextlib.suppress(UserError, TypeError, RecursionError):  # A field that is absent is a TypeError.
            fields: dict[str, Any] = parse_json(Path(self._name), data)
            if (version := fields.pop("format_version", None)) == VERSION:
                return build(self._kind, fields)
        if isinstance(version, int) and version > VERSION:  # Taken for garbage, it would be overwritten.
            raise UserError(f"{self._name} in {store} was written by a newer oxjax: upgrade this one")
        return None

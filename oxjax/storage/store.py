"""What every store does, and how it fails."""

import contextlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from oxjax.errors import UserError
from oxjax.files import new_folder

Contents = Mapping[str, Path | bytes]


class Missing(UserError):
    """The store answered, and has no such repository or file."""


class Unreachable(UserError):
    """The store did not answer within the caller's patience. A commit may or may not have landed."""


class Changed(UserError):
    """The store has moved on from this view: take another."""


class Cancelled(Exception):
    """The caller stopped waiting. A commit that was already on its way may still land."""


@dataclass(frozen=True)
class Entry:
    size: int
    version: str  # Differs whenever the contents do.


class Store(ABC):
    """Safe to share between threads."""

    name: str  # For messages.
    sent = received = 0  # Bytes of files, through this object.

    @abstractmethod
    def create(self, private: bool = True) -> None:
        """Makes the store if there is none, and checks that it may be written."""

    @abstractmethod
    def view(self) -> "View":
        """The newest revision."""

    @abstractmethod
    def squash(self) -> None:
        """Forgets all but the newest revision, so that deleted files free their space."""

    def commit(self, add: Contents, delete: Iterable[str] = (), *, message: str, parent: "View | None" = None) -> None:
        """Deletes files or folders, where they exist, and then adds files: all of it or none.

        With a `parent` it is a compare-and-swap, and raises `Changed` unless that is still the newest revision.
        """
        delete = list(delete)
        for name in add:
            self.require_plain(name)
        with self.disk_errors():
            size = sum(len(data) if isinstance(data, bytes) else data.stat().st_size for data in add.values())
            self._commit(add, delete, message, parent)
        self.sent += size

    @abstractmethod
    def _commit(self, add: Contents, delete: list[str], message: str, parent: "View | None") -> None: ...

    @abstractmethod
    def fetch(self, view: "View", name: str, scratch: Path) -> Path:
        """Copies a file that the view lists to somewhere in the empty folder `scratch`."""

    def require_plain(self, name: str) -> None:
        parts = set(name.split("/"))
        if parts & {"", ".", "..", ".git"} or not name.isprintable() or "\\" in name or ":" in name:
            raise UserError(f"{name!r} cannot be the name of a file in {self.name}: rename or delete it")

    @contextlib.contextmanager
    def disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = f": {error.filename}" if error.filename else ""
            raise UserError(f"cannot copy files to or from {self.name} ({error.strerror or error}{where})") from None


@dataclass(frozen=True)
class View:
    """One revision. It never gives a file of another: once its own is gone, it raises `Changed`."""

    store: Store
    revision: str
    files: Mapping[str, Entry]

    def under(self, *paths: str) -> list[str]:
        """The files with these names or in these folders. "" is the top."""
        starts = tuple(f"{path.rstrip('/')}/" if path else "" for path in paths)
        return sorted(name for name in self.files if f"{name}/".startswith(starts))

    def read(self, name: str, limit: int = 16 << 20) -> bytes:
        if name in self.files and self.files[name].size > limit:
            raise UserError(f"{name} in {self.store.name} is larger than the {limit:,} bytes that it can need")
        with self.store.disk_errors(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            return self._fetch(name, Path(scratch)).read_bytes()

    def download(self, name: str, target: Path) -> Path:
        """The file `target` appears whole or not at all."""
        with self.store.disk_errors():
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(".tmp", ".", target.parent, ignore_cleanup_errors=True) as scratch:
                return self._fetch(name, Path(scratch)).replace(target)

    def download_folder(self, folder: str, target: Path) -> Path:
        """Once it is complete, the folder takes the place of `target` and of whatever that held."""
        start = f"{folder.rstrip('/')}/" if folder else ""
        names = [name for name in sorted(self.files) if name.startswith(start)]
        if not names:
            raise Missing(f"{self.store.name} has no {start or 'files'}")
        for name in names:
            self.store.require_plain(name)
        with self.store.disk_errors(), new_folder(target) as draft:
            for name in names:
                self.download(name, draft / name.removeprefix(start))
        return target

    def _fetch(self, name: str, scratch: Path) -> Path:
        if name not in self.files:
            raise Missing(f"{self.store.name} has no {name}")
        self.store.require_plain(name)
        path = self.store.fetch(self, name, scratch)
        self.store.received += self.files[name].size
        return path


def files_in(folder: Path, under: str = "") -> dict[str, Path]:
    """What `commit` takes to add a whole folder, hidden files included, at the top or `under` a name."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {(under / path.relative_to(folder)).as_posix(): path for path in paths}

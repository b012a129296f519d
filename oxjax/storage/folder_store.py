"""A store in a folder that several machines may have mounted.

    files/ID-NAME       contents, never changed once written
    revisions/ID.json   the files of one revision
    head/ID             an empty file, named for the newest revision

A commit renames the head from its parent's id to its own. Of several that try, one finds the old name, and ids never
return. So it takes no lock and no clock, only a rename that the file server does atomically, as NFS and Lustre do.
"""

import contextlib
import errno
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oxjax.errors import UserError
from oxjax.files import read_json, write_json
from oxjax.storage.store import Changed, Contents, Entry, Missing, Store, Unreachable, View

VERSION = 1
ANCESTORS = 64  # That a revision remembers.
ABANDONED_SECONDS = 86_400  # After which a file that no revision lists is no longer a commit in the making.
STORED = r"[0-9a-f]{32}-[A-Za-z0-9.-]*"
GONE = (errno.ENOENT, errno.ESTALE)
PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH)


class FolderStore(Store):
    def __init__(self, path: Path) -> None:
        self.path, self.name = path.absolute(), str(path)

    def create(self, private: bool = True) -> None:
        """Who may read it is up to the folder's permissions."""
        with self.disk_errors():
            for part in ("files", "revisions"):
                (self.path / part).mkdir(parents=True, exist_ok=True)
            first, draft = self._draft({}, []), self.path / f".{uuid.uuid4().hex}.tmp"
            draft.mkdir()
            (draft / first).touch()
            try:
                draft.rename(self.path / "head")  # Never replaces a folder that holds something.
            except OSError:
                if not (self.path / "head").is_dir():
                    raise
                shutil.rmtree(draft, ignore_errors=True)
                if first not in self._history():
                    self._listing(first).unlink(missing_ok=True)

    def view(self) -> View:
        with self.disk_errors():
            revision, listing = self._newest()
        return View(self, revision, {name: Entry(*entry) for name, entry in listing["files"].items()})

    def fetch(self, view: View, name: str, scratch: Path) -> Path:
        source = self.path / "files" / view.files[name].version
        try:
            return Path(shutil.copyfile(source, scratch / "file"))
        except OSError as error:
            if error.errno not in GONE:
                raise
        if self.view().files.get(name) == view.files[name]:
            raise Missing(f"{source} has been deleted by hand, or is not visible from here yet")
        raise Changed(f"{name} in {self.name} changed while it was being read: try again")

    def squash(self) -> None:
        """A commit frees what it deletes. This clears what writers left behind when they were killed."""
        with self.disk_errors(), contextlib.suppress(FileNotFoundError):
            view = self.view()
            newest = self._listing(view.revision)
            wanted = {newest.name, *(entry.version for entry in view.files.values())}
            now = newest.stat().st_mtime  # By the file server's clock.
            for path in [*self.path.glob("files/*"), *self.path.glob("revisions/*")]:
                ours = re.fullmatch(rf"{STORED}|[0-9a-f]{{32}}\.json", path.name)  # The folder may have other uses.
                if ours and path.name not in wanted and now - path.stat().st_mtime > ABANDONED_SECONDS:
                    path.unlink()

    def _commit(self, add: Contents, delete: list[str], message: str, parent: View | None) -> None:
        view = parent or self.view()
        new: dict[str, Entry] = {}
        try:
            for name, data in add.items():
                new[name] = self._write(name, data)
        except OSError:
            self._discard(new)
            raise
        while True:
            dropped = {name: view.files[name] for name in (*view.under(*delete), *new) if name in view.files}
            if self._swap(view.revision, {k: v for k, v in view.files.items() if k not in dropped} | new):
                return self._discard(dropped)
            if parent:
                self._discard(new)
                raise Changed(f"another writer changed {self.name} first: try again")
            time.sleep(0.01)
            view = self.view()

    def _swap(self, parent: str, files: dict[str, Entry]) -> bool:
        history = self._history()
        if history[0] != parent:
            return False
        revision = self._draft(files, history[:ANCESTORS])
        try:
            (self.path / "head" / parent).rename(self.path / "head" / revision)
        except FileNotFoundError:
            # NFS repeats a rename whose answer was lost, and the repeat fails.
            if revision not in self._history():
                self._listing(revision).unlink(missing_ok=True)
                return False
        self._listing(parent).unlink(missing_ok=True)
        return True

    def _listing(self, revision: str) -> Path:
        return self.path / "revisions" / f"{revision}.json"

    def _draft(self, files: dict[str, Entry], ancestors: list[str]) -> str:
        revision, listed = uuid.uuid4().hex, {name: [entry.size, entry.version] for name, entry in files.items()}
        write_json(self._listing(revision), VERSION, {"files": listed, "ancestors": ancestors})
        return revision

    def _history(self) -> list[str]:
        revision, listing = self._newest()
        return [revision, *listing["ancestors"]]

    def _newest(self) -> tuple[str, dict[str, Any]]:
        if not (self.path / "head").is_dir():
            raise Missing(f"{self.name} holds no shared files: check the path, and that it is mounted")
        for attempt in range(12):  # A listing that overlaps a rename may show neither name, or the old one.
            for head in (self.path / "head").iterdir():
                try:
                    return head.name, _checked(self._listing(head.name))
                except OSError as error:
                    if error.errno not in GONE:
                        raise
            time.sleep(0.001 * 2**attempt)
        raise Unreachable(f"{self.name} shows no newest revision: if that lasts, it is damaged, so use a new folder")

    def _write(self, name: str, data: Path | bytes) -> Entry:
        path = self.path / "files" / f"{uuid.uuid4().hex}-{re.sub(r'[^A-Za-z0-9.]', '-', name)[-100:]}"
        try:
            with path.open("wb") as file:
                if isinstance(data, bytes):
                    file.write(data)
                else:
                    with data.open("rb") as source:
                        shutil.copyfileobj(source, file, 1 << 20)
                file.flush()
                os.fsync(file.fileno())
                return Entry(file.tell(), path.name)
        except OSError:
            path.unlink(missing_ok=True)
            raise

    def _discard(self, files: dict[str, Entry]) -> None:
        for entry in files.values():
            (self.path / "files" / entry.version).unlink(missing_ok=True)

    @contextlib.contextmanager
    def disk_errors(self) -> Iterator[None]:
        with super().disk_errors():
            try:
                yield
            except OSError as error:
                if error.errno in PASSING:
                    raise Unreachable(f"{self.name} does not answer ({error.strerror}): check its mount") from None
                raise


def _checked(path: Path) -> dict[str, Any]:
    """Another machine wrote the listing, and its entries become paths that are read and deleted."""

    def sound(entry: object) -> bool:
        match entry:
            case [int(), str(file)]:
                return bool(re.fullmatch(STORED, file))
        return False

    match listing := read_json(path, VERSION):
        case {"files": dict(files), "ancestors": list()} if all(map(sound, files.values())):
            return listing
    raise UserError(f"{path} is damaged: use a new folder")

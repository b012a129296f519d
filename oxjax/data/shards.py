"""The stored form of preprocessed data: a folder of token files, their manifest and their tokenizer."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from oxjax import files
from oxjax.data.tokens import TokenFile
from oxjax.errors import UserError
from oxjax.tokenizer import Tokenizer

FORMAT_VERSION = 1
MANIFEST, VALIDATION = "manifest.json", "validation"
PROGRESS = ".progress"  # Holds the recipe, and a record of each finished shard.
KIND = "oxjax tokens"  # Other programs write a manifest.json too.
Counts = dict[str, dict[str, int]]  # Of documents and of tokens: "read", "kept", and each reason to drop one.


def is_prepared(folder: Path) -> bool:
    """Whether oxjax has put shards there, or has begun to."""
    if (folder / PROGRESS).is_dir():
        return True
    return (folder / MANIFEST).is_file() and f'"{KIND}"'.encode() in (folder / MANIFEST).read_bytes()


def shard_name(index: int, dtype: str) -> str:
    return f"{index:05}{'.u16' if dtype == 'uint16' else ''}.bin"


def is_whole(folder: Path, shard: dict[str, Any], dtype: str, verify: bool) -> bool:
    """By its size, and with `verify` by its checksum."""
    path = folder / shard["name"]
    fits = path.is_file() and path.stat().st_size == shard["tokens"] * np.dtype(dtype).itemsize
    return fits and (not verify or files.sha256(path) == shard["sha256"])


def clear(folder: Path) -> None:
    """Removes the shards, and nothing that a user has put beside them."""
    (folder / MANIFEST).unlink(missing_ok=True)
    for path in folder.glob("*.bin"):
        if re.fullmatch(r"\d{5}(\.u16)?\.bin", path.name):
            path.unlink()
    for path in (folder / PROGRESS).glob("*.json"):  # The folder stays, as the mark that the rest is oxjax's.
        path.unlink()


@dataclass(frozen=True, eq=False)
class Shards:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).is_file():
            raise UserError(f"the preprocessing in {folder} is not finished: repeat the command that began it")
        manifest = files.read_json(folder / MANIFEST, FORMAT_VERSION)
        if missing := {"recipe", "dtype", "tokenizer_sha256", "row_length", "counts", "shards"} - manifest.keys():
            raise UserError(f"{folder / MANIFEST} lacks {', '.join(sorted(missing))}")
        return cls(folder, manifest)

    def damaged(self, verify: bool) -> list[str]:
        shards, dtype = self.manifest["shards"], self.manifest["dtype"]
        return [shard["name"] for shard in shards if not is_whole(self.path, shard, dtype, verify)]

    def token_files(self) -> list[TokenFile]:
        dtype = np.dtype(self.manifest["dtype"]).newbyteorder("<")
        return [TokenFile(self.path / x["name"], dtype, x["tokens"], 0, x["sha256"]) for x in self.manifest["shards"]]

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self.path) if self.manifest["tokenizer_sha256"] else None

    def require_fit(self, tokenizer: Tokenizer | None, verify: bool) -> None:
        if tokenizer and self.manifest["tokenizer_sha256"] not in (None, tokenizer.sha256):
            raise UserError(
                f"the shards in {self.path} were made with another tokenizer: preprocess the text again with this "
                f"one, or use theirs with --tokenizer {self.path}"
            )
        if damaged := self.damaged(verify):
            raise UserError(f"{self.path / damaged[0]} is missing or damaged: copy it again, or preprocess its text")

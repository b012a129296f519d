"""Hugging Face data sets, through `datasets`: a Hub id, a folder in a repository's layout, or one that it saved."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oxjax.data.readers import tables
from oxjax.data.readers.record import Record
from oxjax.errors import UserError, first_line, import_extra, suggest
from oxjax.names import HUB_ID


def is_saved(folder: Path) -> bool:
    saved = ("dataset_dict.json",), ("state.json", "dataset_info.json")
    return any(all((folder / name).is_file() for name in names) for names in saved)


def has_card(folder: Path) -> bool:
    """Whether its README.md says which files make up which split."""
    if not (card := folder / "README.md").is_file():
        return False
    front_matter = re.match(r"(?s)---\n.*?\n---", card.read_text("utf-8-sig", "replace"))
    return bool(front_matter and re.search(r"(?m)^(configs|dataset_info):", front_matter[0]))


def read(source: Path | str, split: str, column: str | None, streaming: bool) -> Iterator[Record]:
    """`source` is a folder, or a Hub id."""
    what = f"the data set {source}" if isinstance(source, Path) else f"{source} is not on disk, and as a Hub id it"
    datasets = import_extra("datasets", "datasets", what)
    if streaming and re.search(r"[\[+]", split):
        raise UserError(f"data.split={split!r} cannot be streamed: give a split's name, and data.max_documents")
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    try:
        rows = _open(datasets, source, split, streaming)
        names = tables.columns(source, rows.column_names or list(next(iter(rows), ())), column)
        yield from tables.records(rows.select_columns(names).with_format("arrow").iter(tables.ROWS), names)
    except UserError:
        raise
    except Exception as error:  # Of `datasets`, the Hub, or the reader of some format.
        raise UserError(f"{what} cannot be read: {first_line(error.__cause__ or error)}") from None


def _open(datasets: Any, source: Path | str, split: str, streaming: bool) -> Any:
    if isinstance(source, str):
        parts = HUB_ID.fullmatch(source).groupdict()  # type: ignore[union-attr]
        return datasets.load_dataset(**parts, split=split, streaming=streaming)
    if not is_saved(source):
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Or it would report reading a local folder.
        return datasets.load_dataset(str(source.absolute()), split=split, streaming=streaming)
    saved = datasets.load_from_disk(str(source))
    splits = saved if isinstance(saved, dict) else {"train": saved}
    for name in re.findall(r"(?:^|\+)\s*([^\[+\s]+)", split):
        if name not in splits:
            raise UserError(f"the data set {source} has no split {name!r}: {suggest(name, splits)}")
    spans = datasets.ReadInstruction.from_spec(split).to_absolute({name: len(x) for name, x in splits.items()})
    return datasets.concatenate_datasets([splits[x.splitname].select(range(x.from_, x.to)) for x in spans])

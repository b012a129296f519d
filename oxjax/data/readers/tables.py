"""Parquet and Arrow, through pyarrow."""

import contextlib
import itertools
import logging
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from oxjax.data.readers.decoding import open_bytes
from oxjax.data.readers.record import NoColumnError, Record, find_column, note_once, value_of
from oxjax.errors import UserError, first_line, import_extra

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1\0", b"\xff\xff\xff\xff"  # How each begins.
ROWS = 256  # Taken at a time.


def read(path: Path, column: str | None) -> Iterator[Record]:
    arrow = import_extra("pyarrow", "datasets", f"reading {path}")
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open_bytes(path))
        if not hasattr(file, "raw"):  # Compressed as a whole, while both formats have their index at the end.
            compressed, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(compressed, file)
            file.seek(0)
        head = file.read(8)
        file.seek(0)
        try:
            if head.startswith((ARROW_FILE, ARROW_STREAM)):
                stream = head.startswith(ARROW_STREAM)
                reader = arrow.ipc.open_stream(file) if stream else arrow.ipc.open_file(file)
                names = columns(path, reader.schema.names, column)
                batches = reader if stream else map(reader.get_batch, range(reader.num_record_batches))
                batches = (batch.validate(full=True) or batch for batch in batches)  # Arrow trusts a file's offsets.
            else:
                parquet = import_extra("pyarrow.parquet", "datasets", f"reading {path}")
                reader = parquet.ParquetFile(
                    file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                )
                names = columns(path, reader.schema_arrow.names, column)
                batches = reader.iter_batches(ROWS, columns=names, use_threads=False)
            yield from records(batches, names)
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is truncated, damaged, or not Parquet or Arrow: {first_line(error)}") from None


def columns(where: object, names: Sequence[str], wanted: str | None) -> list[str]:
    """That of the text or ids, and then the mask, if any."""
    if not (name := find_column(names, wanted)):
        raise NoColumnError(where, names, wanted)
    if segments := next((x for x in names if x.lower().startswith("seg") and name == "input_ids"), None):
        message = f"{where}: the column {segments} is not read, and documents end at the end-of-text token"
        note_once(message, logging.WARNING)
    return [name, *{"attention_mask"}.intersection(names)]


def records(batches: Iterable[Any], names: Sequence[str]) -> Iterator[Record]:
    parts = (batch.slice(start, ROWS) for batch in batches for start in range(0, len(batch), ROWS))
    rows = (zip(*(_cells(part.column(name)) for name in names), strict=True) for part in parts)
    for number, row in enumerate(itertools.chain.from_iterable(rows), 1):
        yield Record(number, value_of(*row))


def _cells(column: Any) -> list[Any]:
    if "list<" in str(column.type):
        return list(column.to_numpy(zero_copy_only=False))
    try:
        return column.to_pylist()
    except UnicodeDecodeError:
        return column.cast("large_binary").to_pylist()

"""What a record means: which of its columns holds the text, the conversation or the token ids, and their loss mask."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from oxjax.errors import UserError

TEXT_COLUMNS = ("text", "content")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
MASK_COLUMNS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
BOUNDARY_COLUMNS = ("seq_lengths", "position_ids", "segment_ids")  # Each marks the documents in a packed sequence.
BESIDE_IDS = ("attention_mask", *MASK_COLUMNS, *BOUNDARY_COLUMNS)
IGNORED_LABEL = -100
ROLES = ("system", "developer", "user", "assistant", "tool")
SHAREGPT_ROLES = {"system": "system", "human": "user", "gpt": "assistant"}


class Broken(NamedTuple):
    cause: str


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]

    @property
    def text(self) -> str:
        """The messages' words alone, for the filters and for training a tokenizer."""
        return "\n".join(message.get("content", "") for message in self.messages)


class Record(NamedTuple):
    position: int  # Its first line, or its row, from 1.
    value: str | Iterator[str] | Conversation | np.ndarray | Broken | None  # Very long text is streamed.
    loss_mask: np.ndarray | None = None  # For token ids: True where one is predicted.
    ends: np.ndarray | None = None  # For token ids: the offset after each document, if the record gives them.


class NoColumnError(UserError):
    def __init__(self, where: object, names: Iterable[object], wanted: str | None, scope: str = "") -> None:
        found = ", ".join(repr(str(name)[:40]) for name in list(names)[:12]) or "none"
        choices = repr(wanted) if wanted else "text, content, messages or input_ids"
        super().__init__(f"{where} has no column {choices}{scope} (it has {found}): name the right one with --column")


@functools.lru_cache(maxsize=256)
def find_columns(names: tuple[str, ...], wanted: str | None, version: int) -> tuple[str, ...]:
    """Returns the columns that may hold a record's content, the best first. Case and outer spaces do not matter."""
    choices: Sequence[str] = (*TEXT_COLUMNS, "input_ids")
    if wanted:
        choices = (wanted,)
    elif version > 1 and "input_ids" in names and {*MASK_COLUMNS} & {*names}:  # Any text beside them has no mask.
        choices = ("input_ids",)
    elif version > 1:
        choices = (*choices, *CHAT_COLUMNS)
    found = []
    for choice in choices:
        if alike := [name for name in names if name.strip().casefold() == choice.strip().casefold()]:
            found.append(choice if choice in alike else alike[0])
    return tuple(found if version > 1 else found[:1])


def record_of(position: int, row: Mapping[str, Any], columns: Sequence[str], version: int) -> Record:
    """Reads the first of `columns` that is filled in."""
    value = value_of(next((row[name] for name in columns if row[name] is not None), None))
    if not isinstance(value, np.ndarray):
        return Record(position, value)
    try:
        return _token_record(position, value, row if version > 1 else {"attention_mask": row.get("attention_mask")})
    except ValueError as error:
        return Record(position, Broken(str(error)))


def value_of(cell: object) -> str | Conversation | np.ndarray | Broken | None:
    if cell is None or isinstance(cell, str | Broken):
        return cell
    if isinstance(cell, bytes):
        return cell.decode("utf-8", "surrogateescape")
    if isinstance(cell, list) and all(type(x) is int for x in cell):
        cell = np.array(cell, None if cell else int)
    if isinstance(cell, np.ndarray) and cell.dtype.kind in "iu":
        return cell
    if not isinstance(cell, list) or not isinstance(cell[0], dict):
        return Broken(f"the value is neither text nor a conversation or token ids, but of type {type(cell).__name__}")
    messages = []
    for number, item in enumerate(cell, 1):
        if (message := as_message(item)) is None:
            return Broken(f"message {number} lacks a role ({', '.join(ROLES)}) or a content that is text")
        messages.append(message)
    return Conversation(messages)


def as_message(item: object) -> dict[str, Any] | None:
    """Returns a chat message in OpenAI's form, given one in that form or in ShareGPT's."""
    if not isinstance(item, dict):
        return None
    message = {key: value for key, value in item.items() if value is not None}  # A table fills absent keys with null.
    if "role" not in message and isinstance(speaker := message.get("from"), str):
        message = {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value")}
    content = message.get("content", "" if "tool_calls" in message else None)
    return message | {"content": content} if message.get("role") in ROLES and isinstance(content, str) else None


def _token_record(position: int, ids: np.ndarray, row: Mapping[str, Any]) -> Record:
    """Removes the padding, and reads the loss mask and the boundaries. A ValueError names a column that is wrong."""
    # A single number, such as the label of a classification, says nothing about tokens.
    columns = {name: _numbers(row[name], name) for name in BESIDE_IDS if isinstance(row.get(name), list | np.ndarray)}
    lengths = columns.pop("seq_lengths", None)
    if unlike := [name for name, values in columns.items() if len(values) != len(ids)]:
        raise ValueError(f"{unlike[0]} does not match the token ids")
    if "attention_mask" in columns:
        real = columns["attention_mask"] != 0
        ids, columns = ids[real], {name: values[real] for name, values in columns.items()}

    masks = [columns[name] != 0 for name in MASK_COLUMNS[1:] if name in columns]
    if "labels" in columns:
        masks.append(columns["labels"] != IGNORED_LABEL)
        if (columns["labels"] != ids)[masks[-1]].any():
            raise ValueError(f"each of labels must be the token id at its own position, unshifted, or {IGNORED_LABEL}")

    ends = None
    if lengths is not None:
        if lengths.sum() != len(ids) or (lengths < 1).any():
            raise ValueError("seq_lengths does not add up to the token ids")
        ends = lengths.cumsum()
    elif "position_ids" in columns:
        ends = np.append(1 + np.flatnonzero(np.diff(columns["position_ids"]) <= 0), len(ids))
    elif "segment_ids" in columns:
        ends = np.append(1 + np.flatnonzero(np.diff(columns["segment_ids"])), len(ids))
    return Record(position, ids, np.logical_and.reduce(masks) if masks else None, ends)


def _numbers(cell: list[Any] | np.ndarray, name: str) -> np.ndarray:
    try:
        return np.asarray(cell, np.int64).reshape(len(cell))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} is not a list of whole numbers") from None

"""Turns records into documents: checks and cleans them, renders conversations, and marks those to drop."""

import contextlib
import hashlib
import itertools
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oxjax.config.schema import DataConfig
from oxjax.data.readers import MAX_RECORD, TOO_LONG, log_once
from oxjax.data.records import Broken, Conversation, Record
from oxjax.data.sources import Input
from oxjax.data.tokens import VOCAB_ADVICE
from oxjax.errors import UserError
from oxjax.tokenizer import Tokenizer

PACKING_SAMPLE = 64  # So many records of ids show whether an input holds packed sequences or documents.
MAX_LOGGED_SKIPS = 5


class Document(NamedTuple):
    input: int  # The index of the input that it came from.
    data: str | Iterator[str] | np.ndarray  # A document that is too long for memory is streamed.
    drop_reason: str | None = None
    packed: bool = False  # The ids are a packed sequence, which gets no EOS.
    whole: bool = False  # The ids are a conversation or have a loss mask. They get no EOS, and stay in one sequence.
    loss_mask: np.ndarray | None = None
    ends: np.ndarray | None = None  # The offsets at which the ids' own documents end, if the record gives them.


@dataclass(frozen=True)
class DocumentReader:
    cfg: DataConfig
    end_of_text: str | None  # The name of the token that ends a document in a text file.
    tokenizer: Tokenizer | None = None  # Without one, a conversation gives only its messages' text.
    vocab_size: int | None = None

    def documents(self, inputs: Sequence[Input], validation: Sequence[Input] = ()) -> Iterator[Document]:
        """Yields all documents in order, with the reason to drop any that is filtered, repeated or in `validation`."""
        with contextlib.closing(sqlite3.connect("")) as seen:  # A temporary database spills to disk as it grows.
            seen.execute("CREATE TABLE seen (digest PRIMARY KEY, reason) WITHOUT ROWID")
            add = "INSERT OR IGNORE INTO seen VALUES (?, ?)"
            seen.executemany(add, ((key, "validation") for key in map(_digest, self._read(validation)) if key))
            for document in self._read(inputs):
                if (self.cfg.deduplicate or validation) and (key := _digest(document)):
                    if earlier := seen.execute("SELECT reason FROM seen WHERE digest = ?", [key]).fetchone():
                        document = document._replace(drop_reason=earlier[0])
                    elif self.cfg.deduplicate and not document.packed:
                        seen.execute(add, [key, "duplicate"])
                yield document

    def _read(self, inputs: Sequence[Input]) -> Iterator[Document]:
        cfg = self.cfg
        each = (_mark_packed(one.records(cfg, self.end_of_text)) for one in inputs)
        records = ((i, *marked) for i, some in enumerate(each) for marked in some)
        skipped = 0
        for i, record, packed in itertools.islice(records, cfg.max_documents):
            line, value = record.position, record.value
            if isinstance(value, Conversation) and cfg.version == 1:
                value = Broken("the value is a conversation, which needs data.version=2")
            elif isinstance(value, Conversation) and not self.tokenizer:
                value = value.text
            if isinstance(value, str):
                line, value = _check_text(inputs[i], line, value, cfg.clean)

            found: Document | Broken
            if isinstance(value, str) and value and not value.isspace():
                text = value.strip() if cfg.clean else value
                found = Document(i, text, "min_chars" if len(text) < cfg.min_chars else None)
            elif isinstance(value, Broken):
                found = value
            elif isinstance(value, Conversation):
                found = self._conversation(i, value)
            elif isinstance(value, np.ndarray) and len(value):
                found = self._token_ids(i, value, record, packed)
            elif isinstance(value, Iterator):
                found = Document(i, _check_stream(inputs[i], line, value, cfg.clean))
            else:
                found = Document(i, "", "empty")

            if isinstance(found, Broken):
                fault = f"{inputs[i].describe(line)}: {found.cause}"
                if not cfg.skip_broken:
                    raise UserError(f"{fault}: fix it, or skip such records with --config.data.skip_broken")
                skipped += 1
                if skipped <= MAX_LOGGED_SKIPS:
                    log_once(f"Skipping {fault}")
                found = Document(i, "", "broken")
            yield found

    def _conversation(self, index: int, conversation: Conversation) -> Document | Broken:
        from oxjax.tokenizer.chat import chat_ids  # Jinja takes a while to import.

        assert self.tokenizer
        try:
            ids = chat_ids(self.tokenizer, conversation.messages, add_generation_prompt=False)
        except UserError as error:
            return Broken(str(error))
        if not self.tokenizer.chat_template:  # The plain format has no token that ends a turn.
            ids.append(self.tokenizer.eos_id)
        if not ids:
            return Broken("the chat template gives no text for it")
        too_short = len(conversation.text) < self.cfg.min_chars
        return Document(index, np.array(ids), "min_chars" if too_short else None, whole=True)

    def _token_ids(self, index: int, ids: np.ndarray, record: Record, packed: bool) -> Document | Broken:
        worst = ids.min() if ids.min() < 0 else ids.max()
        if self.vocab_size and not 0 <= worst < self.vocab_size:
            return Broken(f"the token id {worst} is beyond the vocabulary of {self.vocab_size} ({VOCAB_ADVICE})")
        if self.cfg.clean or self.cfg.min_chars:
            log_once("data.clean and data.min_chars have no effect on token ids")
        mask = record.loss_mask if _masks_any(record) else None
        whole = mask is not None if packed else record.loss_mask is not None
        return Document(index, ids, None, packed, whole, mask, record.ends)


def _digest(document: Document) -> bytes | None:
    data = document.data
    if document.drop_reason or isinstance(data, Iterator):
        return None
    return hashlib.sha256(data.encode() if isinstance(data, str) else data.astype("<u4").tobytes()).digest()[:16]


def _masks_any(record: Record) -> bool:
    """Labels that only copy the ids mask nothing. The first id is never predicted anyway."""
    mask = record.loss_mask
    return mask is not None and not mask[1:].all()


def _mark_packed(records: Iterator[Record]) -> Iterator[tuple[Record, bool]]:
    """Takes unmasked records of ids that all have one length for packed sequences. The last may be a remainder."""
    start = list(itertools.islice(records, 1))
    if start and isinstance(start[0].value, np.ndarray):
        start += itertools.islice(records, PACKING_SAMPLE)
    lengths = [len(record.value) for record in start if isinstance(record.value, np.ndarray)]
    packed = len(lengths) > 1 and len(set(lengths[: max(2, len(lengths) - 1)])) == 1
    return zip(itertools.chain(start, records), itertools.repeat(packed and not any(map(_masks_any, start))))


def _check_text(one: Input, line: int, text: str, clean: bool) -> tuple[int, str | Broken]:
    if len(text) > MAX_RECORD:
        return line, Broken(TOO_LONG)
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        if clean:
            return line, text.encode(errors="ignore").decode()
        if one.kind == "text":
            line += text.count("\n", 0, error.start)
        return line, Broken("not valid UTF-8 (data.clean would remove the bad characters)")
    return line, text


def _check_stream(one: Input, line: int, parts: Iterable[str], clean: bool) -> Iterator[str]:
    """Checks and cleans a streamed document. It cannot be skipped, as its start is written before its end is read."""
    trailing_space, begun = "", False
    for part in parts:
        fault_line, text = _check_text(one, line, part, clean)
        if isinstance(text, Broken):
            raise UserError(f"{one.describe(fault_line)}: {text.cause}")
        line += text.count("\n")
        if clean:
            whole = trailing_space + text if begun else text.lstrip()
            text = whole.rstrip()
            trailing_space = whole[len(text) :]
            begun = begun or bool(text)
        yield text

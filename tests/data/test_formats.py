"""The same documents in every format give the same shards, and a fault in a file is named."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import re

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oxjax import UserError, tokenizer
from oxjax.data import documents, preprocess, readers
from tests.data.samples import EOS, corpus_of, counts_of, json_lines, read, shards_in, stories, write

DOCS = stories(150)
TABLE = pa.table({"id": range(len(DOCS)), "text": DOCS})
RECORDS = TABLE.to_pylist()
IDS = [list(doc.encode()) for doc in DOCS]


def table_text(rows=None, **dialect):
    csv.writer(out := io.StringIO(), lineterminator="\n", **dialect).writerows(
        rows or [("id", "text"), *enumerate(DOCS)]
    )
    return out.getvalue()


def parquet(table=TABLE):
    pq.write_table(table, out := io.BytesIO(), row_group_size=40, compression="zstd")
    return out.getvalue()


def arrow(new):
    with new(out := io.BytesIO(), TABLE.schema) as writer:
        writer.write_table(TABLE, 40)
    return out.getvalue()


def padded():
    width = max(map(len, IDS))
    rows = {"input_ids": [x + [0] * (width - len(x)) for x in IDS]}
    return parquet(pa.table(rows | {"attention_mask": [[1] * len(x) + [0] * (width - len(x)) for x in IDS]}))


def windows(content, encoding):
    return content.replace("\n", "\r\n").encode(encoding)


FILES = {
    "a.jsonl": json_lines(DOCS),
    "content.ndjson": "\n" + json_lines(DOCS, "content").replace("\n", "\n\n"),
    "gaps.jsonl": '{"id": 0}\n{"Text": null}\n{"Text": " "}\n' + json_lines(DOCS, "Text").rstrip(),
    "lines.json.gz": gzip.compress(json_lines(DOCS).encode()),
    "a.jsonl.zst": pa.compress(json_lines(DOCS).encode(), "zstd", asbytes=True),
    "a.jsonl.bz2": bz2.compress(json_lines(DOCS).encode()),
    "a.csv.xz": lzma.compress(table_text().encode()),
    "unpacked.jsonl.gz": json_lines(DOCS),
    "unmarked.jsonl": gzip.compress(json_lines(DOCS).encode()),
    "mes données.JSONL": windows(json_lines(DOCS), "utf-16"),
    "array.json": json.dumps(RECORDS),
    "pretty.json": windows(json.dumps(RECORDS, indent=2, ensure_ascii=False), "utf-8-sig"),
    "strings.json": json.dumps(DOCS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "a.csv": table_text(),
    "excel.csv": windows("sep=;\nMy stories;\n\n" + table_text(delimiter=";").replace("text", " Text", 1), "cp1252"),
    "spaced.csv": "id, text\n" + "".join(f"1, {table_text([[doc]])}" for doc in DOCS),
    "alone.csv": table_text([["text"], *([doc] for doc in DOCS)]),
    "a.tsv": windows(table_text(delimiter="\t"), "utf-16-le"),
    "a.parquet": parquet(),
    "a.parquet.gz": gzip.compress(parquet()),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "ids.jsonl": json_lines([[*x, EOS] for x in IDS], "input_ids"),
    "padded.parquet": padded(),
}
SEPARATED = {
    "inline": ("<|endoftext|>".join(DOCS), "<|endoftext|>"),
    "own line": (windows("\n<|endoftext|>\n".join(DOCS) + "\n \n", "cp1252"), "<|endoftext|>"),
    "after each": ("".join(f"{doc}\n---\n" for doc in DOCS), "---"),
    "blank lines": ("\n" + "\n \n\n".join(DOCS) + "\n", "blank-lines"),
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """So that characters, lines, records and separators fall across blocks, and there are several shards."""
    monkeypatch.setattr(readers, "BLOCK", 601)
    monkeypatch.setattr(readers, "MARGIN", 8)
    monkeypatch.setattr(preprocess, "SHARD_BYTES", 5000)


@pytest.fixture
def want():
    for i, doc in enumerate(DOCS):
        write(f"files/{i:03}.txt", doc)
    assert read("files", prepared="want") == DOCS
    assert len(shards_in("want")) > 3
    return shards_in("want")


def test_every_kind_of_file_gives_identical_shards(want):
    for name, content in FILES.items():
        corpus_of(write(name, content), prepared=f"{name} out")
        assert shards_in(f"{name} out") == want, name
    for name, (content, separator) in SEPARATED.items():
        corpus_of(write(f"{name}.txt", content), separator=separator, prepared=name)
        assert shards_in(name) == want, name
    corpus_of("fil*/0*.txt", "files/1*", prepared="globs")
    assert shards_in("globs") == want


def test_data_sets_give_identical_shards_and_take_splits_and_slices(want):
    write("repo/data/train-00000-of-00001.parquet", parquet())
    write("repo/data/test-00000-of-00001.parquet", parquet(TABLE[:3]))
    rows = datasets.Dataset(TABLE)
    datasets.DatasetDict(train=rows, test=rows.select(range(3))).save_to_disk("saved")
    for folder in ("repo", "saved"):
        corpus_of(folder, split="train", prepared=f"{folder} out")
        assert shards_in(f"{folder} out") == want
        assert read(folder, split="train[15:20]+test[-1:]") == [*DOCS[15:20], DOCS[2]]
        with pytest.raises(UserError, match="dev"):
            read(folder, split="dev")
    assert read("repo", split="train", streaming=True, max_documents=7) == DOCS[:7]
    corpus = corpus_of("saved", val_split="test")
    assert counts_of(corpus)["validation"] == (3, len(corpus.validation.stream))


@pytest.mark.parametrize("name", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_the_first_odd_byte_may_come_late(name):
    clean = "plain line\n" * 1000 + "\nA “tête-à-tête” costs €5.\n"
    assert read(write("a.txt", windows(clean, name))) == [clean]


@pytest.mark.parametrize("cell", ["20°C", "a – b", "a\xa0b"])
def test_windows_1252_without_words(cell):
    table = "id,text\n" + "".join(f"{i},{cell}\n" for i in range(50))
    assert read(write("a.csv", table.encode("cp1252"))) == [cell] * 50


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Wczoraj poszliśmy do księgarni, żeby kupić książkę o historii Łodzi.\n"),
        ("cp1251", "Вчера мы ходили в книжный магазин, чтобы купить словарь.\n"),
        ("shift_jis", "昨日は本屋へ行って、新しい辞書を買いました。\n"),
    ],
    ids=["Polish", "Russian", "Japanese"],
)
def test_other_encodings_are_found_wherever_they_begin_and_are_named(encoding, text, caplog):
    caplog.set_level("INFO", "oxjax")
    text = "0123456789\n" * 30_000 + text * 100
    assert read(write(f"{encoding}.txt", text.encode(encoding))) == [text]
    assert f"{encoding}.txt is not UTF-8, and is read as " in caplog.text


@pytest.mark.parametrize(
    "text", ['<meta charset="koi8-r"> é', "~{<:Ky2;S{#,NpJ)l6HK!#~}", "a\n" * 200_000 + "é"], ids=len
)
def test_valid_utf_8_is_never_read_as_anything_else(text):
    assert read(write("a.txt", text)) == [text]


def test_a_stray_nul_is_text():
    assert read(write("a.txt", "one\0two")) == ["one\0two"]


def test_a_long_field_is_read():
    field = "a, b\n" * 40_000
    assert read(write("a.csv", f'text\n"{field}"\n')) == [field]


GOOD = json_lines(["a", "b"])
BROKEN = {  # What the message says; and what is left if broken records are skipped, where they can be.
    "cut.jsonl": (GOOD + '{"text": "c\n' + GOOD, "line 3: not valid JSON", "abab"),
    "number.jsonl": (GOOD + '{"text": 5}\n', "line 3: the value is neither text nor", "ab"),
    "surrogate.jsonl": ('{"text": "\\ud800"}\n' + GOOD, "line 1: not valid UTF-8", "ab"),
    "bytes.jsonl": (json_lines("é").encode() * 2 + b'{"text": "\xff"}', "line 3: not valid UTF-8", "éé"),
    "ids.jsonl": (json_lines([[97], [98, 300]], "input_ids"), "line 2: the token id 300 is beyond", "a"),
    "commas.csv": ("id,text\n1,a\n2,b, c\n", "line 3: 3 fields under a header of 2", "a"),
    "quote.csv": ('text\na\n"b"x\nc\n', "line 3: not valid CSV", "ac"),
    "open.csv": ('text\na\n"b\nc\n', "line 3: the quotes do not match by the end", None),
    "number.parquet": (parquet(pa.table({"text": [1.5]})), "row 1: the value is neither", None),
    "cut.parquet": (parquet()[:-9], " is truncated, damaged, or not Parquet", None),
    "cut.json": ('[\n{"text": "a"},\n', "line 3: the JSON array is not closed", None),
    "bad.json": ('[\n{"text": "a"},\n{"text":\n b}]', "line 4: not valid JSON", None),
    "cut.txt.gz": (gzip.compress("\n".join(DOCS).encode())[:-30], " cannot be decompressed", None),
    "story.jsonl": (
        json_lines("ab", "story"),
        " has no column text, content, messages or input_ids (it has 'id', 'story')",
        None,
    ),
    "story.csv": ("Title\nid;story\n1;a\n", "(it has 'id', 'story'): name the right one with --column", None),
    "blank.txt": (b"\xef\xbb\xbf \r\n", " is empty", None),
    "picture.txt": (b"\x89PNG\0\0", " is not text", None),
    "mixed.txt": ("café\nnaïve\n".encode() + b"\xff", "line 3: not valid UTF-8", None),
    "joined.txt": (("a" * 700 + "é").encode("cp1252") + ("a" * 700 + "é").encode(), "line 1: not valid UTF-8", None),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_fault_is_named_and_skipped_only_on_request(name):
    content, message, left = BROKEN[name]
    with pytest.raises(UserError, match=f"{name}.*{re.escape(message)}"):
        read(write(name, content))
    if left:
        assert read(name, skip_broken=True) == list(left)
        assert counts_of(corpus_of(name, skip_broken=True))["broken"] == (1, 0)
    else:
        with pytest.raises(UserError):
            read(name, skip_broken=True)


@pytest.fixture
def low_limit(monkeypatch):
    for module in (readers, documents):
        monkeypatch.setattr(module, "MAX_RECORD", 2000)


@pytest.mark.parametrize("start", ['a.jsonl {"text": "', 'a.json [{"text": "', "a.csv text\n"])
def test_an_endless_record_is_refused_before_its_end(low_limit, start):
    name, head = start.split(" ", 1)
    record = random.Random(0).randbytes(999_000).hex().replace("a", "é")
    path = write(f"{name}.gz", gzip.compress((head + record).encode())[:-99])
    with pytest.raises(UserError, match=r"line [12]: the record is longer than the limit"):  # And not "truncated".
        read(path)


def test_plain_text_beyond_the_limit_streams_across_shards(low_limit, monkeypatch):
    monkeypatch.setattr(preprocess, "CHUNK", 100)
    monkeypatch.setattr(tokenizer, "CHUNK", 100)
    monkeypatch.setattr(tokenizer, "MAX_CHUNK", 300)
    docs = ["first", " \n" + " ".join(DOCS) + " " * 1500, "last"]
    path = write("a.txt", "\n===\n".join(docs))
    assert read(path, separator="===", prepared="out") == docs
    assert len(shards_in("out")) > 3
    assert read(path, separator="===", clean=True, min_tokens=6) == ["first", docs[1].strip()]


def test_damaged_files_never_give_a_traceback():
    rng = random.Random(0)
    for i, (name, content) in enumerate([*FILES.items()] * 3):
        data = bytearray(content.encode() if isinstance(content, str) else content)
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 50])] = rng.randbytes(rng.randrange(3))
        try:
            counts = counts_of(corpus_of(write(f"{i}/{name}", bytes(data)), skip_broken=True))
        except UserError as error:
            assert name in str(error)
        else:
            assert counts["read"][0] >= len(DOCS) - 6

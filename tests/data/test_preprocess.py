"""Filters and their counts, shares of the work, resuming, and the commands around them."""

import hashlib
import json
import random
import sys
from pathlib import Path

import pytest

from oxjax import UserError
from oxjax.data import preprocess
from oxjax.data.readers import log_once
from oxjax.tokenizer import Tokenizer
from tests.data.samples import corpus_of, counts_of, json_lines, read, shards_in, stories, texts_of, write
from tests.helpers import prose, shared

FILTERS = ["--tokenizer=bytes", "--config.data.deduplicate", "--config.data.min_tokens=60"]


@pytest.fixture
def many(monkeypatch):
    monkeypatch.setattr(preprocess, "SHARD_BYTES", 2000)
    monkeypatch.setattr(preprocess, "BATCH_BYTES", 700)
    return write("a.jsonl", json_lines(random.Random(0).choices(stories(150), k=300)))


@pytest.mark.parametrize("seed", range(5))
def test_every_document_and_token_is_accounted_for(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(preprocess, "SHARD_BYTES", rng.randrange(1, 200))
    docs = ["".join(rng.choices(["a", "é", " ", "漢"], k=rng.randrange(7))) for _ in range(300)]
    held_out, fates = docs[:20], {}
    for doc in map(str.strip, docs):
        tokens, earlier = len(doc.encode()) + bool(doc), [*fates.get("kept", ()), *fates.get("min_tokens", ())]
        rules = {"empty": not doc, "min_chars": len(doc) < 2, "validation": doc in map(str.strip, held_out)}
        rules |= {"duplicate": (doc, tokens) in earlier, "min_tokens": tokens < 6, "kept": True}
        fates.setdefault(next(fate for fate, holds in rules.items() if holds), []).append((doc, tokens))
    corpus = corpus_of(
        write("a.jsonl", json_lines(docs)), val_paths=[write("b.jsonl", json_lines(held_out))],
        clean=True, deduplicate=True, min_chars=2, min_tokens=6,
    )  # fmt: skip
    assert texts_of(corpus.sources[0]) == [doc for doc, _ in fates["kept"]]
    fates["read"] = [pair for pairs in fates.values() for pair in pairs]
    assert counts_of(corpus) == {fate: (len(pairs), sum(n for _, n in pairs)) for fate, pairs in fates.items()}
    assert len(fates) == 7


def test_nothing_is_filtered_unless_asked():
    docs = [" a ", " a ", "<|endoftext|>"]
    assert read(write("a.jsonl", json_lines(docs)), parse_special=False) == docs
    assert read(write("b.jsonl", '{"text": "a\\ud800b "}'), clean=True) == ["ab"]


def test_machines_that_share_the_work_give_the_result_of_one(many, cli):
    cli("preprocess", many, *FILTERS, "-o", "one")
    for i in (2, 0):
        assert not cli("preprocess", many, *FILTERS, "-o", "three", "--shard", f"{i}/3").out
    assert {int(path.name[:5]) % 3 for path in Path("three").rglob("*.bin")} == {0, 2}
    assert "is not finished" in cli("inspect-dataset", "three", status=2).err
    assert cli("preprocess", many, *FILTERS, "-o", "three", "--shard", "1/3").out == "three\n"
    assert shards_in("three") == shards_in("one")
    assert Path("three/manifest.json").read_bytes() == Path("one/manifest.json").read_bytes()
    listed = {x["name"]: x["sha256"] for x in json.loads(Path("one/manifest.json").read_text())["shards"]}
    assert listed == {name: hashlib.sha256(data).hexdigest() for name, data in shards_in("one").items()}


def test_a_damaged_shard_is_made_again_and_the_others_are_left(many, cli):
    cli("preprocess", many, *FILTERS, "-o", "out")
    want, written = shards_in("out"), Path("out/00000.u16.bin").stat().st_ino
    write("out/00001.u16.bin", b"\1\0" + want["00001.u16.bin"][2:])
    assert "00001.u16.bin is missing or damaged: copy it" in cli("preprocess", "out", status=2).err
    write("out/00002.u16.bin", want["00002.u16.bin"][:-2])
    with pytest.raises(UserError, match=r"00002\.u16\.bin is missing or damaged"):
        corpus_of("out")
    assert "is made again" in cli("preprocess", many, *FILTERS, "-o", "out").err
    assert (shards_in("out"), Path("out/00000.u16.bin").stat().st_ino) == (want, written)


def test_shards_of_something_else_are_refused_and_kept(many, cli):
    cli("preprocess", many, "--tokenizer=bytes", "-o", "out")
    before, notes = shards_in("out"), write("out/notes.md", "mine")
    cli("train-tokenizer", many, "--vocab-size=512")
    refusal = cli("train", "pico", "-d", "out", "--tokenizer=tokenizer", status=2).err
    assert "the shards in out were made with another tokenizer" in refusal
    assert "another tokenizer" in cli("preprocess", many, "--tokenizer=tokenizer", "-o", "out", status=2).err
    assert "another data.deduplicate" in cli("preprocess", many, *FILTERS, "-o", "out", status=2).err
    assert shards_in("out") == before
    cli("preprocess", many, *FILTERS, "-o", "out", "--force")
    assert len(shards_in("out")) < len(before)
    assert notes.exists()
    assert "holds another tokenizer" in cli("train-tokenizer", many, "--config.tokenizer.kind=byte_bpe", status=2).err


def test_the_sample_is_bounded_spread_out_and_clear_of_the_held_out_end(cli, monkeypatch):
    samples, train = [], Tokenizer.train
    monkeypatch.setattr(Tokenizer, "train", lambda texts, cfg: samples.append(texts) or train(texts, cfg))
    path = write("a.jsonl", json_lines([f"{i} {prose(3, i)}" for i in range(1000)]))
    cli("preprocess", path, "--config.tokenizer.sample_bytes=9000", "--vocab-size=512", "--val-tokens=1100")
    numbers = [int(text.split()[0]) for text in samples[0]]
    assert 8000 < len("".join(samples[0]).encode()) <= 9000
    assert min(numbers) < 30 and 850 < max(numbers) < 940


def test_inspect_dataset(cli, monkeypatch):
    path = write("a.jsonl", json_lines(["é\x1b[2J", "", "abcdefghijkl", "abc"]))
    flags = ("inspect-dataset", path, "--tokenizer=bytes", "--seq-len=8", "--val-tokens=3")
    (source,) = json.loads(cli(*flags, "--json").out)["sources"]
    assert (source["tokens"], source["rows"], source["bytes_per_token"]) == (24, 2, 21 / 24)
    assert source["use"] == {"train": 17, "validation": 3, "unused": 4}
    assert [source["document_tokens"][name] for name in ("min", "median", "max")] == [4, 7, 13]
    plain = cli(*flags).out
    assert r"é(195,169)\x1b(27)[(91)2(50)J(74)<|endoftext|>(256)a(97)" in plain
    assert "dropped: empty" in plain and "\x1b" not in plain
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = cli(*flags).out
    assert all(f"\x1b[{x}\x1b[0m" in coloured for x in ("35mé", "34mJ", "33m<|endoftext|>", r"34m\x1b"))


def test_decode(cli):
    assert cli("decode", "--ids", "[195, 169,256]", "--vocab", "bytes").out == "é<|endoftext|>\n"
    assert "'257' is not a token id" in cli("decode", "bytes", "--ids", "1,257", status=2).err
    assert "give the TOKENIZER" in cli("decode", "--ids", "1", status=2).err


@pytest.mark.slow
def test_the_books_preprocess_with_no_options_and_decode_to_their_text(cli):
    def text(path):
        try:
            return path.read_text("utf-8-sig")
        except UnicodeDecodeError:
            return path.read_text("latin-1")

    books = shared("corpus", "books")
    decoded = cli("decode", "-d", cli("preprocess", books).out.strip()).out
    assert decoded.split("<|endoftext|>") == [*map(text, sorted(books.iterdir())), ""]
    assert not decoded.isascii()


def test_force_removes_neither_the_data_nor_other_files(many, cli):
    flags = ("--tokenizer=bytes", "-o", "out", "--force")
    cli("preprocess", many, *flags)
    before, other = shards_in("out"), write("b.txt", "b")
    for data in (["-d", "out/00001.u16.bin"], ["--val-data", "out"]):
        assert "the shards go to the cache" in cli("preprocess", "-d", other, *data, *flags).err
    assert shards_in("out") == before
    write("out/2024.bin", "mine")
    assert "no document is left" in cli("preprocess", other, *flags, "--config.data.min_chars=9", status=2).err
    assert shards_in("out") == before | {"2024.bin": b"mine"}
    cli("preprocess", other, *flags)
    assert shards_in("out") == {"00000.u16.bin": b"b\0\0\1", "2024.bin": b"mine"}


@pytest.mark.parametrize("earlier", ["a", "abc"])
def test_shards_of_other_sources_are_not_left_among_new_ones(earlier):
    corpus_of(*(write(f"{x}.txt", x) for x in earlier), weights=[1] * len(earlier), prepared="out")
    with pytest.raises(UserError, match="another number of sources"):
        corpus_of("a.txt", write("b.txt", "b"), weights=[1, 1], prepared="out")


def test_a_finished_folder_gets_its_tokenizer_again(many, cli):
    cli(*(command := ("preprocess", many, "--tokenizer=bytes", "-o", "out")))
    Path("out/tokenizer.json").unlink()
    cli(*command, "--config.tokenizer.chat_template={{ messages }}")
    assert Tokenizer.load("out").chat_template == "{{ messages }}"


def test_settings_that_the_data_overrules_are_named(cli):
    path = write("overruled.jsonl", json_lines([[1, 2], [3]], "input_ids"))
    log_once.cache_clear()
    notes = cli("preprocess", path, "--tokenizer=bytes", "--config.data.min_chars=9", "-o", "out").err
    assert "have no effect on token ids" in notes
    assert "shards' tokenizer of 257 tokens is used" in cli("preprocess", "out", "--config.tokenizer.kind=byte_bpe").err


def test_an_end_of_text_token_that_cannot_be_one(many, cli):
    assert "cannot be <unk>" in cli("train-tokenizer", many, "--config.tokenizer.special_tokens=<unk>", status=2).err
    Tokenizer.load("bytes").save(Path("odd"))
    for token in ({"id": 256}, ["<|endoftext|>"]):
        write("odd/tokenizer_config.json", json.dumps({"eos_token": token}))
        assert "has no EOS token" in cli("decode", "odd", "--ids=1", status=2).err

"""Token files mean what their format says, and shards are either right or absent."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from oxjax import UserError
from oxjax.data import corpus as corpus_module
from oxjax.data import preprocess
from oxjax.data.shards import Draft
from tests.data.samples import EOS, corpus_of, documents_of, ids_of, json_lines, read, shards_in, stories, write
from tests.data.test_sources import llm_c
from tests.helpers import TINY

IDS = [*b"Some text", EOS] * 20


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(preprocess, "SHARD_BYTES", 1000)
    monkeypatch.setattr(preprocess, "BATCH_BYTES", 300)


@pytest.mark.parametrize(
    ("name", "dtype", "advice"),
    [
        ("a.bin", "int64", "int64"),
        ("a.u16.bin", "int64", "int64"),
        ("a.u16.bin", "int32", "uint32"),
        ("a.bin", "uint16", "uint16"),
    ],
)
def test_ids_of_another_width_are_refused_and_can_be_read_in_place(name, dtype, advice, cli):
    write(name, np.array(IDS, dtype).tobytes())
    with pytest.raises(UserError, match=f"--token-dtype {advice}"):
        corpus_of(name)
    assert ids_of(corpus_of(name, token_dtype=dtype).sources[0]).tolist() == IDS
    assert cli("decode", "bytes", "-d", name, "--token-dtype", advice).out == "Some text<|endoftext|>" * 20


@pytest.mark.parametrize("dtype", ["<u2", ">i4", "<i8"])
def test_npy_files_are_read(dtype):
    np.save("a.npy", np.array(IDS, dtype)), np.save("b.npy", np.array(IDS, dtype).reshape(-1, 8))
    assert read("a.npy", "b.npy") == ["Some text"] * 40
    assert corpus_of("b.npy", seq_len=8).train[1].tokens.tolist() == IDS[8:16]
    for array, message in ((np.ones(9), "holds float64"), (np.array([1, -1]), "beyond the vocabulary")):
        np.save("c.npy", array)
        with pytest.raises(UserError, match=message):
            read("c.npy")


@pytest.mark.parametrize(
    ("header", "first", "want"),
    [
        ((20240801, 7, "<u4"), 128_000, [[128_000, 1, 2], [128_000, 3]]),
        ((20240520, 1, "<u2"), 50_256, [[50_256], [1, 2, 50_256], [3]]),
        ((20240520, 1, "<u2"), 9, [[9, 1, 2, 9, 3]]),
    ],
)
def test_an_llm_c_shard_has_its_own_delimiter(header, first, want):
    file = corpus_module.TokenFile.open(write("a.bin", llm_c([first, 1, 2, first, 3], *header)))
    for tokenizer in (None, corpus_module.Tokenizer.load("bytes")):
        source = corpus_module.TokenizedSource.of("a", [file], 128_256, tokenizer)
        assert (documents_of(source), source.has_boundaries) == (want, len(want) > 1)


def before_shard(monkeypatch, index, action):
    """Runs `action` once, as the shard with this index is about to be written."""
    write_shard, waiting = Draft.write, [action]

    def interrupted(self, number, *args):
        if number == index and waiting:
            waiting.pop()()
        write_shard(self, number, *args)

    monkeypatch.setattr(Draft, "write", interrupted)


@pytest.mark.parametrize("restored", [False, True])
def test_a_file_that_is_edited_while_it_is_read_leaves_no_shards(monkeypatch, restored):
    docs = stories(300)

    def edit():
        with Path("a.jsonl").open("r+", encoding="utf-8") as file:
            file.write(json_lines(docs).replace("Story", "Other"))
        if restored:
            write("a.jsonl", json_lines(docs))

    before_shard(monkeypatch, 1, edit)
    with pytest.raises(UserError, match=r"a\.jsonl changed while it was read"):
        corpus_of(write("a.jsonl", json_lines(docs)), prepared="out")
    assert not list(Path("out").rglob("*.bin"))
    assert read(write("a.jsonl", json_lines(docs)), prepared="out") == docs


@pytest.mark.parametrize("index", [0, 2])
def test_two_commands_with_one_folder_never_mix_their_shards(monkeypatch, index, cli):
    first, second = (write(f"{seed}.jsonl", json_lines(stories(60, seed))) for seed in range(2))
    rival = ("preprocess", second, "--tokenizer=bytes", "-o", "out")
    before_shard(monkeypatch, index, lambda: cli(*rival, status=2 if index else 0))
    if index:  # The one that has begun keeps the folder.
        corpus_of(first, prepared="out")
    else:
        with pytest.raises(UserError, match="made with other data"):
            corpus_of(first, prepared="out")
    assert read("out") == stories(60, 0 if index else 1)


def test_force_keeps_the_old_shards_until_the_new_ones_are_whole(cli):
    flags = ("--tokenizer=bytes", "-o", "out", "--force")
    cli("preprocess", write("a.jsonl", json_lines(stories(60))), *flags)
    broken = write("b.jsonl", json_lines(stories(90, 1)) + "{")
    assert "not valid JSON" in cli("preprocess", broken, *flags, status=2).err
    assert read("out") == stories(60)
    cli("preprocess", write("b.jsonl", json_lines(stories(9, 1))), *flags)
    assert read("out") == stories(9, 1) and len(list(Path("out").rglob("*.bin"))) == len(shards_in("out"))


@pytest.mark.parametrize("name", ["00001.u16.bin", "00001.ends"])
def test_a_shard_that_is_edited_in_place_is_refused(name):
    corpus_of(write("a.jsonl", json_lines(stories(60))), prepared="out")
    write(f"out/{name}", b"\1\0" + Path("out", name).read_bytes()[2:])
    with pytest.raises(UserError, match=f"{name} is missing or damaged"):
        corpus_of("out")


def test_tokens_that_change_under_a_run_are_not_read():
    corpus = corpus_of(write("a.u16.bin", np.array(IDS, "<u2").tobytes()))
    os.utime(write("a.u16.bin", np.array(IDS[::-1], "<u2").tobytes()), (1, 1))
    with pytest.raises(UserError, match="has changed since it was opened"):
        corpus.train[0]


@pytest.mark.slow
@pytest.mark.parametrize("small", [1 << 25, 0], ids=["at the start", "in the background"])
def test_a_resume_notices_any_changed_token_but_not_a_copy(cli, monkeypatch, small):
    monkeypatch.setattr(corpus_module, "SMALL", small)
    ids = np.random.default_rng(0).integers(256, size=5_000_000).astype("<u2")
    write("a.u16.bin", ids.tobytes())
    command = ("train", TINY, "-d", "a.u16.bin", "--workdir=run", "--config.sample.max_tokens=0")
    cli(*command, "--max-steps=6")
    Path(shutil.copy("a.u16.bin", "copy")).replace("a.u16.bin")
    cli(*command, "--max-steps=7")
    before = corpus_of("a.u16.bin").fingerprint
    ids[17_000] ^= 1
    write("a.u16.bin", ids.tobytes())
    assert corpus_of("a.u16.bin").fingerprint == before  # Its samples miss the change.
    assert "on other data" in cli(*command, "--max-steps=8", status=2).err

import os
import re
from pathlib import Path

import numpy as np
import pytest

from oxjax import Config, UserError, files
from oxjax.config.load import save_config
from oxjax.config.schema import DataConfig
from oxjax.data import readers, tokens
from oxjax.data.sources import training_sources
from oxjax.data.tokens import TokenFile, TokenStream
from tests.data.samples import corpus_of, ids_of, json_lines, read, texts_of, write


def test_a_folder_is_read_in_order_and_strays_are_noted(tmp_path, caplog):
    strays = {".DS_Store": b"x", "x.png": b"\0", "e.txt": b""}
    for name, content in ({"b.txt": b"b", "a.md": b"a", "sub/c": b"c", "package.json": b'{"a": 1}'} | strays).items():
        write(name, content)
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    (tmp_path / "run" / "checkpoints").mkdir(parents=True)
    save_config(Config(), tmp_path / "run" / "config.json")
    assert read(".", prepared="out") == read(".") == ["a", "b", "c"]  # Its own shards are not read as data.
    assert re.search(r"Skipped.*\.DS_Store, e\.txt, package\.json and 1 more", caplog.text)


def test_a_readme_beside_records_is_no_document():
    write("set/README.md", "About")
    write("set/a.jsonl", json_lines("ab"))
    assert read("set") == ["a", "b"]


def test_the_default_corpus_is_ten_megabytes_of_python():
    paths = [one.location for one in training_sources(DataConfig())[0].inputs]
    assert 9e6 < sum(path.stat().st_size for path in paths) < 11e6
    assert {path.suffix for path in paths} == {".py"}


def test_cached_text_is_not_read_again_unless_it_changes(monkeypatch):
    os.utime(write("a.txt", "The cat."), (1, 1))
    first = corpus_of("a.txt", tokenizer=None).fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(files, "sha256", lambda path, read=files.sha256: path.name != "a.txt" and read(path))
        patch.setattr(readers, "BLOCK", "unreadable")
        assert corpus_of("a.txt", tokenizer=None).fingerprint == first
    os.utime(write("a.txt", "The rat ran."), (1, 1))
    assert corpus_of("a.txt", tokenizer=None).fingerprint != first


@pytest.mark.parametrize(
    ("path", "settings", "message"),
    [
        ("no*.txt", {}, "matches nothing"),
        ("absent/a.jsonl", {}, "does not exist"),
        ("a.txt", {"split": "train[:5]"}, "is no Hugging Face dataset"),
        ("a.txt", {"val_split": "train"}, "needs a Hugging Face dataset"),
        ("a.txt", {"val_paths": ["./a.txt"]}, "in both the training and the validation data"),
        ("a.txt", {"weights": [1, 2]}, "one value for each of the 1 paths"),
        ("a.txt", {"min_chars": 9}, "no document is left of a.txt.*min_chars: 1 "),
        ("a.txt", {"prepared": "."}, "holds something other than oxjax's shards"),
    ],
)
def test_mistakes(path, settings, message):
    write("a.txt", "a")
    with pytest.raises(UserError, match=message):
        corpus_of(path, **settings)


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    return np.pad(np.array([magic, version, len(ids)], "<i4"), (0, 253)).tobytes() + np.array(ids, dtype).tobytes()


def test_ids_either_side_of_16_bits_survive(cli):
    write("in/a.u16.bin", np.array([1, 65_535], "<u2").tobytes())
    write("in/b.bin", np.array([65_535, 65_536], "<u4").tobytes())
    write("in/c.bin", llm_c([2, 65_535]))
    write("in/d.bin", llm_c([65_536], 20240801, 7, "<u4"))
    stream = TokenStream.of(training_sources(DataConfig(paths=("in",)))[0].items, 70_000)
    assert stream.read(0, len(stream)).ids.tolist() == [1, 65_535, 65_535, 65_536, 2, 65_535, 65_536]
    for top, name, dtype in ((65_535, "00000.u16.bin", "<u2"), (65_536, "00000.bin", "<u4")):
        write("a.jsonl", json_lines([[1, top]], "input_ids"))
        cli("preprocess", "a.jsonl", "-o", top, f"--config.model.vocab_size={top + 1}")
        assert np.fromfile(f"{top}/{name}", dtype).tolist() == [1, top]
        assert files.read_json(Path(f"{top}/manifest.json"), 2)["dtype"] == np.dtype(dtype).name


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", np.array([1, 200, 3], "<u2").tobytes(), "no whole number of uint32"),
        ("a.bin", np.array([1, 200, 3, 4], "<u2").tobytes(), "give --token-dtype uint16"),
        ("a.u16.bin", np.arange(200, dtype="<u4").tobytes(), "seems to be uint32"),
        ("a.bin", llm_c([1, 2, 3])[:-2], "its header says 3 tokens: it is truncated"),
    ],
    ids=["cut", "narrow", "wide", "llm.c"],
)
def test_a_truncated_or_misnamed_token_file_is_caught(name, content, message):
    with pytest.raises(UserError, match=message):
        corpus_of(write(name, content))


def test_text_and_token_files_are_joined_in_order():
    paths = write("a.txt", "a"), write("b.bin", llm_c([7])), write("c.txt", "c")
    assert ids_of(corpus_of(*paths, prepared="out").sources[0]).tolist() == [97, 256, 7, 99, 256]
    assert read("out") == ["a", "c"]


def test_a_huge_file_is_sampled_and_then_every_read_is_checked(tmp_path):
    with (path := tmp_path / "huge.bin").open("wb") as file:
        file.truncate(4 << 30)  # Sparse.
        file.seek(4 * (at := tokens.PROBE_TOKENS + 5))
        file.write(np.array([777], "<u4").tobytes())
    stream = TokenStream.of([TokenFile.open(path)], 100)
    with pytest.raises(UserError, match=f"token id 777 at position {at:,}, beyond the vocabulary of 100"):
        stream.read(at - 3, at + 3)


def test_a_recursive_glob_does_not_read_the_shards_that_were_made_from_it():
    write("d/a.txt", "a"), write("d/sub/b.txt", "b")
    assert read("d/**/*", prepared="d/out") == read("d/**/*") == read("d/**") == ["a", "b"]


def test_a_folder_that_cannot_be_listed_is_not_passed_over(monkeypatch):
    write("d/a.txt", "a"), write("d/locked/b.txt", "b")
    scan = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scan("absent" if str(path).endswith("locked") else path))
    with pytest.raises(OSError, match="absent"):
        read("d")


def test_validation_is_not_trained_on_under_another_name():
    corpus_of(write("d/a.txt", "a"), val_paths=[write("b.txt", "b")], prepared="out")
    with pytest.raises(UserError, match=r"a\.txt is in the data twice"):
        corpus_of("d", "d/a.txt")
    with pytest.raises(UserError, match="in both the training and the validation data"):
        corpus_of("out", val_paths=["out/00000.u16.bin"])
    for settings in ({"val_paths": ["out/validation"]}, {"val_tokens": None}):
        corpus = corpus_of("out", **settings)
        assert (texts_of(corpus.sources[0]), texts_of(corpus.validation)) == (["a"], ["b"])


def test_no_records_are_lost_or_misread_in_silence():
    assert read(write("a.jsonl", '"a"\n' * 1001 + '{}\n{"text": "b"}\n'))[-1] == "b"
    with pytest.raises(UserError, match="token ids in a table of text"):
        read(write("b.csv", 'Input_IDs\n"[1, 2]"\n'))


@pytest.mark.parametrize("version", [1, 2])
def test_a_binary_file_is_skipped_although_it_has_many_words(version):
    words = "The catalogue of messages has whole sentences, after a résumé of their offsets. " * 9
    write("d/a.txt", "text"), write("d/messages.mo", b"\xde\x12\x04\x95" + b"\1\0\0\0" * 4 + words.encode())
    assert read("d", version=version) == ["text"]

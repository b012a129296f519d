import numpy as np
import pytest
from oxjax.data.text import TextFile

from oxjax import Config, UserError
from oxjax.config.loading import save_config
from oxjax.data import tokens
from oxjax.data.sources import find_sources
from oxjax.data.tokens import TokenFile, TokenStream
from tests.helpers import shared

CLEAN = "plain line\n" * 120_000 + "\nA “tête-à-tête” costs €5.\n"  # The first byte above 127 comes late.


def read(path):
    return "".join(TextFile.open(path).pieces())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_ordinary_files_give_the_clean_text(encoding, newline, tmp_path):
    (path := tmp_path / "mes données.txt").write_text(CLEAN, encoding=encoding, newline=newline)
    assert read(path) == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"\x89PNG\0\0", "is not text"),
        ("café\nnaïve\n".encode() + b"\xff", "line 3: not valid UTF-8"),
        ("Привет, мир".encode("cp1251"), "line 1: not valid UTF-8"),
    ],
)
def test_what_cannot_be_read_is_named(content, message, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UserError, match=f"a.txt.*{message}"):
        find_sources([path])


def test_the_books_read_with_no_options():
    books = {source.path.stem: read(source.path) for source in find_sources([shared("corpus", "books")])}
    assert len(books) == len(list(shared("corpus", "books").iterdir()))
    assert not any(character in text for text in books.values() for character in "\r\ufeff\ufffd")


def test_a_folder_is_read_in_order_and_strays_are_noted(tmp_path, caplog):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    for name, content in {
        "b.txt": b"b",
        "a.md": b"a",
        "sub/c": b"c",
        ".env": b"KEY=1",
        "x.png": b"\0",
        "e.txt": b"",
    }.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "run" / "checkpoints").mkdir(parents=True)
    save_config(Config(), tmp_path / "run" / "config.json")
    assert [read(source.path) for source in find_sources([tmp_path])] == ["a", "b", "c"]
    assert all(name in caplog.text for name in (".env", "x.png", "e.txt"))


def test_the_default_corpus_is_ten_megabytes_of_python():
    sources = find_sources([])
    assert 9e6 < sum(source.size for source in sources) < 11e6
    assert {source.path.suffix for source in sources} == {".py"}


def test_ids_either_side_of_16_bits_survive(tmp_path):
    np.array([1, 65_535], "<u2").tofile(tmp_path / "a.u16.bin")
    np.array([65_535, 65_536], "<u4").tofile(tmp_path / "b.bin")
    assert TokenStream(find_sources([tmp_path]), 70_000).read(0, 4).tolist() == [1, 65_535, 65_535, 65_536]


def test_a_truncated_or_misnamed_token_file_is_caught(tmp_path):
    np.array([1, 200, 3], "<u2").tofile(path := tmp_path / "a.bin")
    with pytest.raises(UserError, match="no whole number of uint32"):
        TokenFile.open(path)
    np.array([1, 200, 3, 4], "<u2").tofile(path)
    with pytest.raises(UserError, match=r"name the file \.u16\.bin"):
        TokenStream([TokenFile.open(path)], 300)


def test_a_huge_file_is_sampled_and_then_every_read_is_checked(tmp_path):
    with (path := tmp_path / "huge.bin").open("wb") as file:
        file.truncate(4 << 30)  # Sparse.
        file.seek(4 * (at := tokens.PROBE_TOKENS + 5))
        file.write(np.array([777], "<u4").tobytes())
    stream = TokenStream([TokenFile.open(path)], 100)
    with pytest.raises(UserError, match=f"token id 777 at position {at:,}, beyond the vocabulary of 100"):
        stream.read(at - 3, at + 3)

import io
import random

import pytest
import sentencepiece
from oxjax.data.text import TextFile

from oxjax import UserError
from oxjax.data import cache, text
from oxjax.data.tokens import TokenStream
from oxjax.tokenizer import Tokenizer
from tests.helpers import prose

AWKWARD = [
    "the ",
    " ",
    "   ",
    "\t",
    "\n",
    "\r\n",
    "\0",
    "\ufeff",
    "▁",
    "e\u0301",
    "👩‍🔬",
    "漢字",
    "<unk>",
    "</s>",
    "12",
    "ﬁ",
]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train([prose(500)], 512)


def test_any_text_comes_back_exactly_and_its_bytes_are_all_counted(tokenizer):
    rng = random.Random(0)
    texts = ["".join(rng.choices(AWKWARD, k=rng.randrange(12))) for _ in range(500)]
    for original, ids in zip(texts, tokenizer.encode_batch(texts), strict=True):
        assert tokenizer.decode(ids) == original
        assert tokenizer.byte_counts[ids].sum() == len(original.encode())
        assert tokenizer.eos_id not in ids


def test_streaming_never_splits_a_character(tokenizer):
    assert list(tokenizer.stream(tokenizer.encode("漢🙂"))) == ["漢", "🙂"]


def test_training_is_reproducible(tokenizer):
    assert Tokenizer.train([prose(500)], 512).sha256 == tokenizer.sha256


@pytest.mark.parametrize("foreign", [False, True])
def test_a_long_file_gives_the_ids_of_its_whole_text(tokenizer, foreign, tmp_path, monkeypatch):
    if foreign:  # SentencePiece's defaults: a space before the text, and whitespace folded.
        model = io.BytesIO()
        lines = iter(prose(500).splitlines())
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=model, vocab_size=40, minloglevel=2
        )
        tokenizer = Tokenizer(model.getvalue())
    monkeypatch.setattr(text, "PIECE", 100)
    monkeypatch.setattr(cache, "SHARD_TOKENS", 1000)
    (path := tmp_path / "a.txt").write_text(content := prose(3000, 1).replace("cat", "   cat"), encoding="utf-8")
    shards = cache.tokenized([TextFile.open(path)], tokenizer)
    stream = TokenStream(shards, tokenizer.vocab_size)
    want = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.model).encode(content)
    assert len(shards) > 1
    assert stream.read(0, len(stream)).tolist() == [*want, tokenizer.eos_id]


def test_the_cache_follows_content_and_tokenizer_and_mends_itself(tokenizer, tmp_path):
    def shard(name, content, tokenizer=tokenizer):
        (tmp_path / name).write_text(content)
        return cache.tokenized([TextFile.open(tmp_path / name)], tokenizer)[0]

    first = shard("a.txt", "The cat.")
    written = first.path.stat().st_mtime_ns
    assert shard("b.txt", "The cat.").path.stat().st_mtime_ns == written
    assert shard("a.txt", "The rat.").path != first.path
    assert shard("a.txt", "The cat.", Tokenizer.train(["other words"], 512)).path != first.path
    whole = first.path.read_bytes()
    first.path.write_bytes(whole[:-2])
    assert shard("a.txt", "The cat.").path.read_bytes() == whole


def test_a_file_that_is_no_tokenizer_is_refused(tmp_path):
    (tmp_path / "tokenizer.model").write_text("{}")
    with pytest.raises(UserError, match="not a SentencePiece model"):
        Tokenizer.load(tmp_path)

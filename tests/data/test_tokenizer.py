import inspect
import io
import json

import pytest
import sentencepiece
import splintr
import tokenizers

from oxjax import UserError
from oxjax.config.schema import TokenizerConfig
from oxjax.data import preprocess
from oxjax.tokenizer import Tokenizer
from tests.data.samples import AWKWARD, awkward_texts, corpus_of, ids_of, write
from tests.helpers import prose, shared

SPECIAL = ("<|endoftext|>", "<|user|>")
TEMPLATE = "{% for m in messages %}<|user|>{{ m.content }}{% endfor %}"
SPLINTR = ["cl100k_base", "o200k_base", "llama3", "deepseek_v3"]
EXPORTABLE = [part for part in AWKWARD if part != "▁"]  # SentencePiece's tokenizer.json reads it as a space.
FOREIGN = {  # Other people's SentencePiece models: the library's defaults, and Llama 2's settings.
    "unigram": {"vocab_size": 40},
    "llama": {"vocab_size": 330, "model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    | {"remove_extra_whitespaces": False, "user_defined_symbols": ["x."]},
}


def make(kind):
    if kind in FOREIGN:
        lines, model = iter(prose(500).splitlines()), io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=model, minloglevel=2, **FOREIGN[kind]
        )
        return Tokenizer.load(write(f"{kind}.model", model.getvalue()))
    if kind in ("sentencepiece", "byte_bpe"):
        texts = [prose(500), *awkward_texts(200, ["  ", "\n", "the ", "漢字", "<unk>", *SPECIAL], 1)]
        return Tokenizer.train(texts, TokenizerConfig(kind=kind, vocab_size=512, special_tokens=SPECIAL))
    return Tokenizer.load(kind)


def auto(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


def assert_lossless(tokenizer, texts):
    for text, ids in zip(texts, tokenizer.codec.encode(texts, False), strict=True):
        assert tokenizer.decode(ids) == text
        assert tokenizer.byte_counts[ids].sum() == len(text.encode())
        assert not set(ids.tolist()) & set(tokenizer.codec.special.values())


def assert_exports(tokenizer, texts, folder):
    tokenizer.save(folder)
    theirs, again = auto(folder), Tokenizer.load(folder)
    want = [ids.tolist() for ids in tokenizer.codec.encode(texts, False)]
    assert theirs(texts).input_ids == want == [ids.tolist() for ids in again.codec.encode(texts, False)]
    assert (theirs.eos_token_id, len(theirs), again.sha256) == (
        tokenizer.eos_id,
        tokenizer.vocab_size,
        tokenizer.sha256,
    )


@pytest.mark.parametrize("kind", ["sentencepiece", "byte_bpe", "bytes"])
def test_any_text_comes_back_exactly_and_its_bytes_are_all_counted(kind):
    assert_lossless(tokenizer := make(kind), awkward_texts(500))
    assert list(tokenizer.stream(tokenizer.encode("语🙂"))) == ["语", "🙂"]
    assert tokenizer.encode("a<|endoftext|>", special=True) == [*tokenizer.encode("a"), tokenizer.eos_id]
    assert make(kind).sha256 == tokenizer.sha256


@pytest.mark.parametrize("kind", ["sentencepiece", "byte_bpe", "bytes", *FOREIGN])
def test_transformers_gives_the_same_ids(kind, tmp_path):
    parts = [x for x in EXPORTABLE if kind != "unigram" or x[0] != "<"]  # Its vocabulary has no "<" to spell them.
    texts = [prose(50, 1), *awkward_texts(300, parts)]
    if kind == "llama":  # A known difference: a special token's name alone after a user-defined symbol.
        texts = [text for text in texts if "x.<" not in text]
    assert_exports(make(kind), texts, tmp_path / "out")


def test_a_tokenizer_json_in_the_style_of_sentencepiece_decodes(tmp_path):
    make("llama").save(tmp_path)
    tokenizer = Tokenizer.load(tmp_path / "tokenizer.json")
    assert tokenizer.adds_space
    assert [tokenizer.decode(tokenizer.encode(text)) for text in ("The 漢 cat", " a\n")] == ["The 漢 cat", " a\n"]


@pytest.mark.parametrize("kind", ["sentencepiece", "byte_bpe"])
def test_special_tokens_and_the_chat_template_reach_transformers(kind, cli, text_file):
    settings = {"kind": kind, "special_tokens": ",".join(SPECIAL), "chat_template": write("chat.jinja", TEMPLATE)}
    cli("train-tokenizer", text_file, "--vocab-size=512", *(f"--config.tokenizer.{k}={x}" for k, x in settings.items()))
    ours = Tokenizer.load("tokenizer")
    want = [ours.codec.special["<|user|>"], *ours.encode("The cat")]
    assert auto("tokenizer").apply_chat_template([{"role": "user", "content": "The cat"}])["input_ids"] == want
    assert (ours.chat_template, ours.encode("<|user|>The cat", special=True)) == (TEMPLATE, want)


@pytest.mark.parametrize("kind", ["sentencepiece", "byte_bpe", *FOREIGN])
def test_a_long_document_gives_the_ids_of_its_whole_text(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(preprocess, "CHUNK", 10)
    monkeypatch.setattr("oxjax.tokenizer.CHUNK", 10)
    (tokenizer := make(kind)).save(tmp_path / "out")
    text = "".join(awkward_texts(300, ["the cat", " ", "  ", "\n", ".", "12", "漢字"]))
    found = ids_of(corpus_of(write("a.txt", text), tokenizer="out").sources[0])
    assert found.tolist() == [*tokenizer.encode(text), tokenizer.eos_id]


def test_a_files_truncation_and_padding_do_not_apply(tmp_path):
    make("bytes").save(tmp_path)
    engine = tokenizers.Tokenizer.from_file("tokenizer.json")
    engine.enable_truncation(2)
    engine.enable_padding(length=9)
    engine.save("other.json")
    assert Tokenizer.load("other.json").encode("abcd") == [97, 98, 99, 100]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.model", "{}", "not a SentencePiece model"),
        ("vocab.json", '{"a": 1}', "it lacks 'model'"),
        ("a.json", json.dumps({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}), "no EOS token"),
    ],
)
def test_a_file_that_is_no_tokenizer_is_refused(name, content, message):
    with pytest.raises(UserError, match=message):
        Tokenizer.load(write(name, content))


@pytest.fixture
def real_texts():
    lines = shared("corpus", "wikitext2", "valid.txt").read_text("utf-8").splitlines(keepends=True)
    return [*lines[:300], "".join(lines[300:400]), inspect.getsource(preprocess), *awkward_texts(500)]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SPLINTR)
def test_splintrs_vocabularies(name, real_texts, tmp_path):
    ours, theirs = Tokenizer.load(name), splintr.Tokenizer.from_pretrained(name)
    assert (ours.vocab_size, ours.eos_id) == (theirs.vocab_size, theirs.eos_token_id)
    assert [ids.tolist() for ids in ours.codec.encode(real_texts, False)] == list(
        map(theirs.encode_ordinary, real_texts)
    )
    assert ours.encode("<|user|>", special=True) == [theirs.special_token_id("<|user|>")]
    assert_lossless(ours, real_texts)
    assert_exports(ours, real_texts, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "repository"), [("gpt2", "openai-community/gpt2"), ("HuggingFaceTB/SmolLM2-135M",) * 2]
)
def test_tokenizers_from_the_hub(name, repository, real_texts, tmp_path):
    texts = [text.replace("\0", "") for text in real_texts]
    import transformers

    # AutoTokenizer would take the class GPT2Tokenizer, which drops the splitting of digits from SmolLM2's own file.
    ours, theirs = Tokenizer.load(name), transformers.PreTrainedTokenizerFast.from_pretrained(repository)
    assert [ours.encode(text, special=True) for text in texts] == theirs(texts).input_ids
    assert ours.eos_id == auto(repository).eos_token_id
    assert_lossless(ours, texts[:302])
    assert_exports(ours, texts, tmp_path)

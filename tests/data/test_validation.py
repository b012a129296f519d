"""Validation stands for the data, and is not in it."""

import random

import numpy as np
import pytest

from oxjax import UserError
from oxjax.config.schema import DataConfig
from oxjax.config_loader import Source
from oxjax.data import corpus as corpus_module
from oxjax.data import validation
from oxjax.data.dataset import make_batch
from oxjax.data.sources import whole_source
from oxjax.data.tokens import Delimiter, TokenFile, TokenStream
from tests.data.samples import CHAT, corpus_of, json_lines, texts_of, write


def noise(size, seed=0):
    return random.Random(seed).randbytes(size).hex()[:size]


def ids_in(dataset):
    return np.concatenate([part.stream.read(0, part.num_tokens).ids for part in dataset.parts if part.num_tokens])


def scored_text(corpus):
    scored = corpus.scored
    batch = make_batch([scored[i] for i in range(len(scored))], (len(scored), scored.seq_len))
    return bytes(token for token in batch.targets[batch.loss_mask > 0].tolist() if token < 256).decode()


def numbered(sizes, **data):
    """Token i is i, counted through all the files."""
    edges = np.cumsum([0, *sizes])
    for i, size in enumerate(sizes):
        np.save(f"{i:03}.npy", np.arange(size) + edges[i])
    fields = {"data.paths": [f"{i:03}.npy" for i in range(len(sizes))], "model.vocab_size": int(edges[-1])}
    fields |= {name if "." in name else f"data.{name}": x for name, x in ({"train.seq_len": 4} | data).items()}
    return corpus_module.prepare_corpus(Source(None).load(fields).config), edges


@pytest.mark.parametrize("seed", range(8))
def test_every_input_trains_and_validation_comes_from_all_over(seed):
    rng = random.Random(seed)
    sizes = [int(10 ** rng.uniform(1, 4.7)) for _ in range(rng.randrange(1, 60))] + [100_000, 30]
    rng.shuffle(sizes)
    fraction = rng.choice([0.05, 0.2])
    corpus, edges = numbered(sizes, val_fraction=fraction)
    train, held_out = ids_in(corpus.train), ids_in(corpus.held_out)
    assert not np.intersect1d(train, held_out).size and len(train) + len(held_out) >= edges[-1] - 4
    assert (np.histogram(train, edges)[0] >= np.array(sizes) // 2 - 4).all()
    quarters = np.histogram(held_out, 4, (0, edges[-1]))[0]
    assert quarters == pytest.approx([fraction * edges[-1] / 4] * 4, rel=0.35)
    assert len(held_out) == pytest.approx(fraction * edges[-1], rel=0.04)
    for part in (corpus.train, corpus.held_out):  # No token is predicted across a gap.
        example = part[rng.randrange(len(part))]
        assert (np.diff(example.tokens.astype(int))[np.diff(example.segment_ids) == 0] == 1).all()
    other = numbered(sizes, val_fraction=fraction, seed=5, **{"train.seq_len": 9})[0]
    assert ids_in(other.held_out).tolist() == held_out.tolist()


def test_a_last_file_that_is_shorter_than_a_sequence_trains():
    corpus, _ = numbered([9000, 30], **{"train.seq_len": 512})
    assert corpus.train[len(corpus.train) - 1].tokens[-30:].tolist() == list(range(9000, 9030))


def test_val_tokens_takes_the_end_of_one_file_only():
    assert ids_in(numbered([9000], val_tokens=600)[0].held_out).tolist() == list(range(8400, 9000))
    assert ids_in(numbered([9000, 300], val_tokens=600)[0].train).max() > 9290


def test_short_documents_are_held_out_whole():
    docs = [noise(20 + i % 30, i) for i in range(2000)]
    held_out = corpus_of(write("a.jsonl", json_lines(docs)), val_tokens=None).held_out.parts[0]
    assert len(texts_of(held_out)) > 80 and set(texts_of(held_out)) < set(docs)


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/dev-00000.jsonl", "data/test-00000-of-00001.jsonl"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("Train/a.txt", "Val/a.txt", "Test/a.txt"),
        ("web_train_000001.u16.bin", "web_val_000000.u16.bin", "test.u16.bin"),
    ],
    ids=lambda names: names[0],
)
def test_the_splits_that_a_folder_names_are_respected(names):
    for name, text in zip(names, "abc", strict=True):
        ids = np.array([ord(text), 256], "<u2").tobytes()
        write(f"test/{name}", ids if name.endswith("bin") else json_lines(text) if name.endswith("l") else text)
    for path in ("test", "test/**/*.*"):
        corpus = corpus_of(path, val_tokens=None)
        assert (texts_of(corpus.sources[0]), texts_of(corpus.validation)) == (["a"], ["b"])
        assert corpus.held_out.num_tokens == 2
    assert texts_of(corpus_of("test").sources[0]) == ["a"]
    assert texts_of(corpus_of("test", val_paths=["test"]).validation) == ["b"]
    assert len(whole_source(DataConfig(paths=("test",)), ("test",)).items) == 1
    assert len(whole_source(DataConfig(paths=("test",))).items) == 3


@pytest.mark.parametrize(
    "names", [("train.py", "test_a.py", "test/b.py"), ("test.txt", "val.txt"), ("The Train.txt", "The Test.txt")]
)
def test_other_folders_are_read_whole(names):
    for name in names:
        write(f"d/{name}", name)
    assert sorted(texts_of(corpus_of("d").sources[0])) == sorted(names)


def test_a_path_without_splits_still_gives_validation_text():
    write("d/train.txt", noise(500)), write("d/val.txt", "X" * 9), write("book.txt", noise(9000, 1))
    held_out = corpus_of("d", "book.txt", val_tokens=None).held_out
    assert [part.num_tokens for part in held_out.parts] == [pytest.approx(475, abs=30), 10]


def test_repeated_documents_are_not_scored_and_are_counted(caplog):
    docs = [noise(5 + i * 7 % 300, i) for i in range(600)]
    docs += docs[::4]
    random.Random(0).shuffle(docs)
    caplog.set_level("INFO", "oxjax")
    size = sum(len(doc) + 1 for doc in docs[-100:])
    corpus = corpus_of(write("a.jsonl", json_lines(docs)), val_tokens=size)
    repeated = [doc for doc in docs[-100:] if doc in docs[:-100]]
    assert len(repeated) > 20 and scored_text(corpus) == "".join(x[1:] for x in docs[-100:] if x not in repeated)
    assert f"{sum(map(len, repeated)):,} of the {size - 100:,} validation tokens are also in the" in caplog.text


def test_a_sample_of_the_validation_data_gets_the_masks_of_the_whole():
    docs = [noise(5 + i * 7 % 900, i) for i in range(300)]
    path = write("a.jsonl", json_lines(random.Random(0).choices(docs, k=300)))
    settings = {"data.paths": [path], "data.val_fraction": 0.3, "tokenizer.path": "bytes", "train.seq_len": 16}
    whole, some = (
        corpus_module.prepare_corpus(Source(None).load(settings | {"eval.max_tokens": n}).config) for n in (None, 400)
    )
    masks = [some.scored[i].loss_mask[1:].tolist() for i in some.chosen]
    assert len(masks) == 25 and 0.2 < np.mean(masks) < 0.8
    assert masks == [whole.scored[i].loss_mask[1:].tolist() for i in some.chosen]


def test_a_copy_is_refused_with_both_names():
    text = noise(30_000)
    write("d/book.txt", text), write("d/book (1).txt", "Second edition\n" + text), write("valid.txt", text[999:3000])
    with pytest.raises(UserError, match=r"since d/book.*\.txt has the same text as d/book.*\.txt"):
        corpus_of("d", val_tokens=None)
    with pytest.raises(UserError, match=r"since valid\.txt has the same text as d/book\.txt"):
        corpus_of("d/book.txt", val_paths=["valid.txt"])


def test_a_file_that_only_repeats_itself_trains_and_reports_no_loss(caplog):
    corpus = corpus_of(write("a.jsonl", json_lines(["Ada", "Bo"] * 2000)), val_tokens=None)
    assert not scored_text(corpus) and "a.jsonl repeats itself" in caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_exactly_the_shared_passages_and_documents_are_found(seed, monkeypatch):
    monkeypatch.setattr(validation, "BLOCK", 50_001)
    rng = np.random.default_rng(seed)
    train, ours = rng.integers(1, 60_000, [3000, 2_000_000][seed % 2]), rng.integers(1, 60_000, 3000)
    want = np.full(len(ours), -1)
    for at, size in ((0, 64), (500, 333), (1200, 20), (2900, 100)):
        start = at + len(train) // 4000 * 1000
        ours[at : at + size] = train[start : start + size]
        want[at : at + size] = np.arange(start, start + size) if size >= 32 else -1
    train[2000:2005] = ours[2000:2005] = [0, 7, 8, 9, 0]
    train[2100:2104], ours[2100:2105] = [0, 5, 6, 0], [0, 4, 5, 6, 0]
    want[2001:2005] = 2001

    def stream(name, ids):
        path = write(name, ids.astype("<u2").tobytes())
        return TokenStream.of([TokenFile(path, np.dtype("<u2"), len(ids), delimiter=Delimiter(0))], 60_000)

    assert validation.find_in_training(stream("a", ours), stream("b", train), 32).tolist() == want.tolist()


@pytest.mark.parametrize("val_tokens", [None, 500])
def test_a_text_file_of_rendered_conversations_is_held_out_from_like_any_text(val_tokens, caplog):
    text = "".join(f"<|im_start|>user\n{noise(40, i)}<|im_end|>\n" for i in range(200))
    corpus = corpus_of(write("chats.txt", text), tokenizer=str(CHAT), val_tokens=val_tokens)
    assert corpus.held_out.num_tokens == pytest.approx(500, rel=0.1) and corpus.train.num_tokens > 9000
    assert "--seq-len" not in caplog.text


def test_the_docs_of_a_folder_of_source_code_name_no_splits():
    names = ["a.py", "b.py", "c.py", "d.py", "docs/testing.md", "docs/training.md", "requirements-dev.txt"]
    for i, name in enumerate(names):
        write(f"d/{name}", noise(200, i))
    corpus = corpus_of("d", val_tokens=None)
    assert len(corpus.sources[0].inputs) == len(names) and not corpus.validation
    write("d/docs/training.md", noise(9000))  # Now the scripts only come with the data.
    assert corpus_of("d", val_tokens=None).validation.name == "d/requirements-dev.txt"


def test_validation_shards_of_replaced_data_are_not_used(cli):
    write("a.txt", noise(900)), write("b.txt", noise(90, 1)), write("c.txt", noise(900, 2))
    cli("preprocess", "a.txt", "--val-data=b.txt", "--tokenizer=bytes", "-o", "out")
    assert texts_of(corpus_of("out", val_tokens=None).validation) == [noise(90, 1)]
    cli("preprocess", "c.txt", "--tokenizer=bytes", "-o", "out", "--force")
    assert not corpus_of("out", val_tokens=None).validation

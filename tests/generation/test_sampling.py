import random

import numpy as np
import pytest

from oxjax.inference.request import Detokenizer
from oxjax.inference.sampling import Sampler, TokenScore
from oxjax.tokenizer import Tokenizer


def probabilities(logits, prompt=(0,), answer=(), **settings):
    sampler = Sampler(**{"temperature": 1, "top_k": 0, "top_p": 1} | settings)
    return np.bincount(*sampler.candidates(sampler.penalised(logits, prompt, answer)), len(logits))


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({}, [2, 4, 1, 3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [4, 16, 1, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": -1}, [2, 4, 1, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 99}, [2, 4, 1, 3]),
        ({"top_p": 0.75}, [2, 4, 0, 3]),
        ({"top_p": 1e-30}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
        ({"repetition_penalty": 2, "answer": [1, 1]}, [0.4, 1.6, 1, 3]),
        ({"frequency_penalty": np.log(2), "answer": [1, 1, 3]}, [2, 1, 1, 1.5]),
        ({"presence_penalty": np.log(2), "answer": [1, 1, 3]}, [2, 2, 1, 1.5]),
    ],
)
def test_probabilities(settings, want):
    assert probabilities(np.log([0.2, 0.4, 0.1, 0.3]), **settings) == pytest.approx(np.divide(want, sum(want)))


@pytest.mark.parametrize("size", [3, 7, 49, 1000])
def test_equal_logits_leave_a_token_to_draw(size):
    assert probabilities(np.zeros(size), top_p=1e-30).tolist() == [1] + [0] * (size - 1)
    assert probabilities(np.zeros(size), top_k=1).argmax() == 0


@pytest.mark.torch
def test_probabilities_are_those_of_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    rng = np.random.default_rng(0)
    for _ in range(200):
        logits, seen = rng.normal(0, rng.uniform(0.1, 5), 300), rng.integers(300, size=40).tolist()
        settings = {
            "repetition_penalty": rng.uniform(0.5, 2),
            "temperature": rng.uniform(0.1, 2),
            "top_k": int(rng.integers(1, 600)),
            "top_p": rng.uniform(),
            "min_p": rng.uniform() ** 4,
        }
        kinds = (
            "RepetitionPenaltyLogitsProcessor",
            *(f"{x}LogitsWarper" for x in ("Temperature", "TopK", "TopP", "MinP")),
        )
        scores = torch.tensor(logits[None])
        for kind, value in zip(kinds, settings.values(), strict=True):
            scores = getattr(transformers, kind)(value)(torch.tensor([seen]), scores)
        assert probabilities(logits, seen[:20], seen[20:], **settings) == pytest.approx(scores.softmax(-1)[0].numpy())


def test_scores():
    p = np.array([0.125, 0.25, 0.125, 0.5])
    scored = TokenScore.of(2, np.log(p) + 9, top=2, vocab_size=3)
    assert (scored.logprob, scored.entropy) == pytest.approx((np.log(0.125), 1.75 * np.log(2)))
    assert dict(scored.top) == pytest.approx({1: np.log(0.25), 0: np.log(0.125)})


def test_a_stream_splits_no_character_and_never_shows_the_start_of_a_stop_string():
    rng, tokenizer, letters = random.Random(0), Tokenizer.load("bytes"), "ab é😀"
    for _ in range(500):
        text = "".join(rng.choices(letters, k=30))
        stops = ["".join(rng.choices(letters, k=rng.randint(2, 4))) for _ in range(rng.randrange(4))]
        transcript, ids, shown = Detokenizer(tokenizer, stops), tokenizer.encode(text), ""
        for i, token in enumerate(ids, 1):
            shown += transcript.add(token, last=i == len(ids))
            if transcript.stopped:
                break
        ends = sorted((text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text)
        assert (shown, transcript.stopped) == ((text[: ends[0][1]], True) if ends else (text, False))

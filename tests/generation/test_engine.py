import dataclasses
import random

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from scipy.special import log_softmax

import oxjax
from oxjax.inference import engine as engines
from oxjax.inference.engine import Engine, Slots, for_decoding, run_request
from oxjax.inference.generate import make_request
from oxjax.inference.request import Request
from oxjax.inference.sampling import Sampler, token_logprobs
from oxjax.model.sharding import MESH_AXES
from tests.generation.models import CASES, EOS, finish, hybrid, of_mixer
from tests.helpers import assert_close, random_params

pytestmark = pytest.mark.xdist_group("generation")


def request(model, length, seed=0, max_tokens=12, **options):
    prompt = random.Random(seed).choices(range(256), k=length)
    sampler = Sampler(max_tokens=max_tokens, temperature=seed % 2, seed=seed)
    return Request(model, prompt, sampler, **{"top": 2, "bias": {EOS: -100}} | options)


def full_pass(trained, ids, length=192):
    model, padded = trained.model, np.array([ids + [0] * (length - len(ids))])
    return np.asarray(_logprobs(model, trained.params, padded))[0, : len(ids) - 1]


@jax.jit(static_argnums=0)
def _logprobs(model, params, ids):
    return jax.nn.log_softmax(model.logits(params, model(params, ids[..., None], jax.numpy.ones_like(ids)).hidden))


@pytest.fixture
def compiled():
    """Grows by one for each function that is made ready to compile."""
    events = []

    def listen(name, *_, **__):
        events.extend([name] * name.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def check_crowd(model, chunk, tolerance=1e-4):
    """Slots are reused, prompts end on and beside the edges of chunks and blocks, and the last block is partial."""
    engine, lengths = Engine(model, 4, 190, chunk), [170, 1, 31, 32, 33, 2, 120, 65, 7]

    def requests():
        return [request(model, n, i, 5 + i, score_prompt=i % 3 == 0) for i, n in enumerate(lengths)]

    together = finish(engine, *(crowd := requests()))
    assert together == [finish(engine, one)[0] for one in requests()]  # Every log-probability, to the bit.
    for one, updates in zip(crowd, together, strict=True):
        ids, scores = one.prompt + one.answer, [score for update in updates for score in update.scores]
        assert [score.id for score in scores] == ids[0 if one.score_prompt else len(one.prompt) :]
        got, want = [s.logprob for s in scores if s.logprob is not None], full_pass(model, ids)
        assert_close(got, want[np.arange(len(want)), ids[1:]][-len(got) :], tolerance)


@pytest.mark.older_jax
def test_a_crowd_changes_no_bit_and_follows_the_full_pass():
    check_crowd(hybrid(), None)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case not in ("mla", "mamba2")])
def test_every_mixer_in_a_crowd_with_several_prompts_to_a_chunk(case):
    check_crowd(of_mixer(case), (2, 16))


def test_a_long_prompt_stalls_nobody_and_a_slot_that_is_left_is_used_again():
    model = hybrid()
    engine, first, long, short = Engine(model, 4, 190), request(model, 3), request(model, 170), request(model, 3)
    for one in (first, long, short, *(others := [request(model, 3) for _ in range(3)])):
        engine.add(one)
    for _ in range(4):
        engine.step()
    assert (len(first.answer), long.in_prefill, len(short.answer), len(engine.waiting)) == (4, True, 2, 2)
    engine.remove(long)
    engine.remove(others[2])
    engine.step()
    assert set(engine.running) == {first, short, *others[:2]}
    assert not engine.waiting


def test_nothing_compiles_after_the_start(compiled):
    model = hybrid()
    engine = Engine(model, 4, 190)
    engine.compile()
    compiled.clear()
    finish(engine, *(request(model, n, score_prompt=n % 2 == 0) for n in (1, 2, 32, 33, 100, 177)))
    assert not compiled
    jax.jit(lambda: 0)()
    assert compiled


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1, "seed": 3, "stop": "e"}])
def test_each_of_a_list_of_prompts_gets_its_own_text(settings, monkeypatch):
    monkeypatch.setattr(engines, "MAX_SLOTS", 2)  # So that some wait for a slot.
    model, conversation = hybrid(), [{"role": "user", "content": "Hi"}]
    prompts = ["a", "The cat " * 6, conversation, "a", "def f("]
    texts = oxjax.generate(model, prompts, max_tokens=10, **settings)
    assert texts == [oxjax.generate(model, prompt, max_tokens=10, **settings) for prompt in prompts]
    assert len(set(texts)) == 4
    assert oxjax.generate(model, [conversation], max_tokens=10, **settings) == [texts[2]]
    with pytest.raises(oxjax.UserError, match="stream takes one"):
        oxjax.stream(model, prompts)


def test_logits_of_a_batch_are_those_of_each_sequence():
    model, rng = hybrid(), np.random.default_rng(0)
    batch = [rng.integers(320, size=length).tolist() for length in (3, 1, 190, 130, 64)]
    batch += [np.array(batch[0])]
    for ids, got in zip(batch, oxjax.logits(model, batch), strict=True):
        assert got.shape == (len(ids), 320) and got.dtype == np.float32
        assert_close(log_softmax(got, -1), full_pass(model, [*ids, 0]), 1e-4)
    assert oxjax.count_parameters(model) == sum(weight.size for weight in model.model.weights.values())


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([], "ids is empty"),
        ("text", "list of lists"),
        (7, "list of lists"),
        ([1, 2], r"ids\[0\]=1 must be a list"),
        (["text"], "must be a list"),
        ([[1], []], r"ids\[1\] is empty"),
        ([[1.0]], "holds 1.0"),
        ([[True]], "holds True"),
        ([[320]], "no token 320"),
        ([[-1]], "no token -1"),
        ([[1] * 201], "201 tokens, beyond the model's context length of 200"),
    ],
)
def test_mistakes_in_the_ids_of_logits(ids, cause):
    with pytest.raises(oxjax.UserError, match=cause):
        oxjax.logits(dataclasses.replace(hybrid(), context=200), ids)


def test_token_logprobs_are_the_same_on_the_host_and_under_grad():
    logits, tokens = 50 * np.random.default_rng(0).normal(size=(3, 7)).astype(np.float32), np.array([[0], [6], [2]])
    want = np.take_along_axis(log_softmax(logits, -1), tokens, -1)
    assert_close(token_logprobs(logits, tokens), want, 1e-6)
    total, gradient = jax.jit(jax.value_and_grad(lambda z: token_logprobs(z, tokens).sum()))(logits)
    assert_close(total, want.sum(), 1e-6)
    assert_close(gradient, np.eye(7)[tokens[:, 0]] - np.exp(log_softmax(logits, -1)), 1e-5)


def test_greedy_text_skips_padding_ids_and_stops():
    model, greedy = hybrid(), Sampler(temperature=0, max_tokens=12)
    one = Request(model, list(b"The cat"), greedy)
    assert list(run_request(model, one))[-1].finish == "length"
    logprobs = full_pass(model, one.prompt + one.answer)[len(one.prompt) - 1 :]
    assert one.answer == logprobs[:, :257].argmax(-1).tolist() != logprobs.argmax(-1).tolist()

    ending = dataclasses.replace(model, stop_ids=frozenset({end := one.answer[3]}))
    updates = list(run_request(ending, short := Request(ending, one.prompt, greedy)))
    assert short.answer == one.answer[: one.answer.index(end) + 1]
    assert updates[-1].finish == "stop"
    assert "".join(update.text for update in updates) == model.tokenizer.decode(short.answer[:-1])


@pytest.mark.slow
def test_the_state_grows_with_the_text(monkeypatch):
    model = of_mixer("gqa")
    monkeypatch.setattr(engines, "GROWTH", 8)
    (small,), (large,) = (finish(Engine(model, 1, room, (1, 1)), request(model, 5, 0, 40)) for room in (8, 64))
    assert_close([u.scores[0][:2] for u in small], [u.scores[0][:2] for u in large], 1e-6)


@pytest.mark.parametrize("kind", ["numpy", pytest.param("sharded", marks=pytest.mark.slow)])
def test_new_weights_compile_nothing_and_are_left_alone(kind, compiled):
    model, mesh = hybrid(), Mesh(np.reshape(jax.devices(), (1, 2, 1, 2)), MESH_AXES)
    texts, shardings = [], {name: w.sharding(mesh) for name, w in model.model.weights.items()}
    for seed in (0, 1):
        params = random_params(model.model.weights, seed)
        given = jax.device_put(params, shardings) if kind == "sharded" else params
        compiled.clear()
        texts.append(oxjax.generate(dataclasses.replace(model, params=given), "ab" * (1 + seed), seed=1))
        assert len(compiled) <= (0 if seed else 2)
        assert_close(given, random_params(model.model.weights, seed), 0)
    assert texts[1] != texts[0] == oxjax.generate(model, "ab", seed=1)


@pytest.mark.slow
@pytest.mark.older_jax
def test_bfloat16_holds_its_matrices_in_that_type():
    model = of_mixer("gqa", "bfloat16")
    held = Slots(model, 1, 8).params
    assert {name for name, w in held.items() if w.dtype == "float32"} == {name for name in held if "norm" in name}
    assert all(w is held[name] for name, w in for_decoding(model).params.items())
    check_crowd(model, None, 0.2)


def test_logits_that_are_not_finite_end_one_request_and_spoil_no_other():
    model = hybrid()
    table = model.params["embed_tokens.weight"].copy()
    table[EOS] = np.nan
    broken = dataclasses.replace(model, params=model.params | {"embed_tokens.weight": table})
    engine, bad = Engine(broken, 4, 190), Request(broken, [1] * 20 + [EOS], Sampler())
    (want,) = finish(engine, request(broken, 3))
    assert finish(engine, bad, request(broken, 3)) == [[("", [], "error")], want]
    with pytest.raises(oxjax.UserError, match="not finite"):
        list(run_request(broken, Request(broken, [EOS], Sampler())))


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        ("", {}, "empty"),
        ("\ud800", {}, "UTF-8"),
        (7, {}, "a prompt is text"),
        (["a", {"role": "user", "content": "b"}], {}, "a message has a role"),
        ([], {}, "at least one message"),
        (["a", ""], {}, "empty"),
        ("a", {"stop": ""}, "stop=''"),
        ("a", {"min_p": 2}, "min_p=2"),
        ("a", {"temperature": float("nan")}, "finite"),
        ("abc", {"max_tokens": 198}, "context of 200"),
    ],
)
def test_mistakes_are_reported_before_any_text_is_asked_for(prompt, settings, cause):
    with pytest.raises(oxjax.UserError, match=cause):
        oxjax.generate(dataclasses.replace(hybrid(), context=200), prompt, **settings)


def test_a_text_ends_with_the_context_of_training_unless_another_is_given():
    trained, settings = dataclasses.replace(hybrid(), context=None), {"temperature": 0, "ignore_eos": True}

    def length(prompt, **more):
        one = make_request(trained, prompt, settings | more)
        list(run_request(trained, one))
        return len(one.prompt) + len(one.answer)

    assert length("abc") == length("abc", max_tokens=60) == trained.seq_len == 32
    assert (length("abc", context=150), length([{"role": "user", "content": "a"}], context=150)) == (103, 150)
    with pytest.raises(oxjax.UserError, match=r"context of 32 tokens.*--context"):
        oxjax.generate(trained, "a" * 32)
    assert [trained.conventions(seq_len)["context"] for seq_len in (16, 64)] == [32, None]


@pytest.mark.parametrize(
    ("data", "settings", "cause"),
    [([], {}, "no data"), ("random", {"seq_len": 0}, "seq_len=0"), ("random", {"batch_size": 2.5}, "batch_size=2.5")],
)
def test_mistakes_in_an_evaluation(data, settings, cause):
    with pytest.raises(oxjax.UserError, match=cause):
        oxjax.evaluate(hybrid(), data, **settings)

"""The public names. Programs are written against these: a release may add to them, and change or remove none."""

import dataclasses
import inspect

import pytest

import oxjax

SIGNATURES = {
    "load_config": "(source, overrides=None)",
    "default_config": "(preset=None)",
    "train": "(config, *, resume='auto', headless=False)",
    "load_metrics": "(workdir)",
    "load_model": "(path, *, checkpoint=None, dtype='auto', tokenizer=None)",
    "generate": "(model, prompt, *, max_tokens=None, temperature=None, top_k=None, top_p=None, min_p=None, "
    "repetition_penalty=None, frequency_penalty=0.0, presence_penalty=0.0, stop=None, seed=None)",
    "stream": "(model, prompt, **settings)",
    "evaluate": "(model, data, *, seq_len=None, batch_size=4, split=None, column=None, separator=None)",
    "evaluate_tasks": "(model, tasks, *, limit=None, num_fewshot=None, include_path=None, seq_len=None, "
    "batch_size=None)",
    "export": "(model, folder, *, dtype=None)",
}
FIELDS = {
    "TrainResult": ["workdir", "step", "steps_taken", "validation"],
    "Evaluation": ["loss", "perplexity", "bits_per_byte", "tokens"],
}


def test_the_names():
    assert set(dir(oxjax)) >= {*SIGNATURES, *FIELDS, "Config", "TrainedModel", "UserError", "__version__"}
    assert all(getattr(oxjax, name) for name in oxjax.__all__) and issubclass(oxjax.UserError, ValueError)
    for name, fields in FIELDS.items():
        assert [field.name for field in dataclasses.fields(getattr(oxjax, name))][: len(fields)] == fields


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_call_that_was_valid_stays_valid(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name][1:-1]}: None")).parameters
    present = inspect.signature(getattr(oxjax, name)).parameters
    kept = [p.replace(annotation=p.empty) for p in present.values() if p.name in released]
    assert kept == list(released.values())
    added = [p for p in present.values() if p.name not in released]
    assert all(p.kind is p.KEYWORD_ONLY and p.default is not p.empty for p in added)


@pytest.mark.parametrize("name", ["generate", "stream", "evaluate", "evaluate_tasks", "export"])
def test_a_path_in_place_of_a_model_is_explained(name):
    with pytest.raises(oxjax.UserError, match=r"model is a str: .*load_model"):
        getattr(oxjax, name)("runs/nano", "x")


def test_other_slips_are_explained(tmp_path):
    for config in ("nano", oxjax.default_config()):
        with pytest.raises(oxjax.UserError, match="load_config"):
            oxjax.train(config)
    with pytest.raises(oxjax.UserError, match=r"has no metrics\.jsonl"):
        oxjax.load_metrics(tmp_path)

"""Models that transformers made, in oxjax and in transformers."""

import json
import math

import numpy as np
import pytest

import oxjax
from oxjax.errors import UserError
from tests.helpers import assert_close, prose, shared
from tests.importing import folders
from tests.importing.folders import LLAMA, LLAMA3, logits

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("imports")]

IDS = np.random.default_rng(0).integers(384, size=60)
MAMBA = {"vocab_size": 384, "hidden_size": 32, "num_hidden_layers": 2, "layer_norm_epsilon": 0.01, "conv_kernel": 3}
MODELS = {  # With every setting off its default.
    "llama": LLAMA | {"head_dim": 16, "rms_norm_eps": 0.01, "rope_parameters": LLAMA3 | {"rope_theta": 300.0}},
    "qwen3": LLAMA
    | {"head_dim": 16, "tie_word_embeddings": True, "rope_theta": 50.0, "rms_norm_eps": 0.01}
    | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 0},
    "mamba": MAMBA | {"expand": 3, "state_size": 5, "time_step_rank": 3, "tie_word_embeddings": False},
    "mamba2": MAMBA | {"expand": 1, "num_heads": 4, "head_dim": 8, "state_size": 8, "n_groups": 2, "chunk_size": 16},
}


def their_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor(np.array([ids]))).logits[0].numpy()


@pytest.mark.parametrize("model_type", MODELS)
def test_logits_of_each_class(model_type, tmp_path):
    config = transformers.AutoConfig.for_model(**MODELS[model_type] | {"model_type": model_type})
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    weights = dict(theirs.named_parameters())
    for name, x in folders.draw({name: tuple(w.shape) for name, w in weights.items()}).items():
        weights[name].data = torch.tensor(x)
    theirs.save_pretrained(tmp_path, max_shard_size="40KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    ours, batch = oxjax.load_model(tmp_path, dtype="float32"), [IDS[:5], IDS, IDS[7:8], IDS[3:20]]
    for ids, got in zip(batch, oxjax.logits(ours, batch), strict=True):
        assert_close(got, their_logits(theirs, ids), 2e-5)
    assert oxjax.count_parameters(ours) == theirs.num_parameters()


def test_an_export_that_transformers_changed_and_saved_again(tmp_path):
    export = oxjax.export(oxjax.load_model(folders.llama(tmp_path / "llama")), tmp_path / "export")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    tokenizer.add_tokens([f"<new {i}>" for i in range(400 - len(tokenizer))])
    for part in (theirs, tokenizer):
        part.save_pretrained(tmp_path / "tuned")
    with pytest.raises(UserError, match="has 400 tokens, the model only 384"):
        oxjax.load_model(tmp_path / "tuned")
    theirs.resize_token_embeddings(400, mean_resizing=False)
    theirs.save_pretrained(tmp_path / "tuned")
    assert "oxjax" in json.loads((tmp_path / "tuned/config.json").read_text())
    ours, text = oxjax.load_model(tmp_path / "tuned", dtype="float32"), "The <new 3> cat"
    assert ours.prompt_ids(text) == tokenizer(text).input_ids
    assert_close(logits(ours, IDS), their_logits(theirs, IDS), 2e-5)


def test_lm_eval_gets_the_same_answers_as_from_its_own_backend(tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from oxjax.evaluation.lm_eval import Adapter

    # With no spare rows, which stand for no text and which only transformers would draw.
    folder = folders.llama(tmp_path / "llama", vocab_size=folders.tokenizer().vocab_size)
    names = folders.write_tasks(tmp_path / "tasks")
    settings = {"task_manager": TaskManager(include_path=tmp_path / "tasks", include_defaults=False), "tasks": names}
    model = oxjax.load_model(folder, dtype="float32")
    ours, theirs = (
        lm_eval.simple_evaluate(backend, bootstrap_iters=0, **settings)
        for backend in (Adapter(model, model.context), HFLM(str(folder), device="cpu", dtype="float32"))
    )
    for name in names:
        got, want = ([sample["filtered_resps"] for sample in side["samples"][name]] for side in (ours, theirs))
        if name == "go_on":
            assert got == want
            assert len({text for (text,) in got}) > 4
        else:
            np.testing.assert_allclose(np.array(got, float), np.array(want, float), rtol=1e-5)
        got, want = (
            {k: x for k, x in side["results"][name].items() if isinstance(x, float)} for side in (ours, theirs)
        )
        assert got and got == pytest.approx(want, rel=1e-3)


def test_smollm2(tmp_path):
    """A short piece of what benchmarks/imported.py compares."""
    name, text = "HuggingFaceTB/SmolLM2-135M", shared("corpus/wikitext2/test.txt").read_text("utf-8")[:400]
    try:
        ours = oxjax.load_model(name, dtype="float32")
    except UserError as error:
        if "the Hub did not give it" not in str(error):
            raise
        pytest.skip(str(error))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)  # Which follows tokenizer.json.
    ids = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    assert ours.prompt_ids(text) == ids[:-1]

    want = their_logits(theirs, ids[:-1])
    assert_close(logits(ours, ids[:-1]), want, 2e-5)
    (tmp_path / "piece.txt").write_text(text, "utf-8")
    loss = torch.nn.functional.cross_entropy(torch.tensor(want), torch.tensor(ids[1:])).item()
    result = oxjax.evaluate(ours, tmp_path / "piece.txt", seq_len=128)
    assert (result.tokens, result.perplexity) == (len(want), pytest.approx(math.exp(loss), rel=1e-4))

    prompt = tokenizer(prose(1), return_tensors="pt")
    greedy = theirs.generate(**prompt, max_new_tokens=12, do_sample=False)[0, -12:]
    assert oxjax.generate(ours, prose(1), max_tokens=12, temperature=0) == tokenizer.decode(greedy)

"""The PyTorch models that exports carry, as transformers loads them, on weights far from their initial values."""

import ast
import dataclasses
import functools
import sys

import numpy as np
import pytest

import oxjax
from oxjax.config.fields import flatten
from oxjax.config.model import ModelConfig
from oxjax.config.schema import ExportConfig
from oxjax.formats import hf
from oxjax.formats.verify import exact_logits
from tests.exports.twins import OWN, STOCK, config_of, perturbed, private_modules
from tests.helpers import assert_close

pytestmark = pytest.mark.xdist_group("modelling")
IDS = np.random.default_rng(0).integers(300, size=(2, 150))
every_model = pytest.mark.parametrize("case", OWN)


@pytest.fixture(scope="module")
def torch(tmp_path_factory):
    with private_modules(tmp_path_factory.mktemp("modules")):
        yield sys.modules["torch"]


@pytest.fixture(scope="module")
def load(torch, tmp_path_factory):
    from transformers import AutoModelForCausalLM

    @functools.cache
    def folder(case):
        return oxjax.export(perturbed(case), tmp_path_factory.mktemp(case) / "model")

    def load(case, dtype="float32", exact=True):
        model = AutoModelForCausalLM.from_pretrained(folder(case), dtype=dtype, trust_remote_code=case in OWN)
        if exact:
            model.residual_dtype = torch.float32
        return model.requires_grad_(False)

    return load


@functools.cache
def wanted(case):
    return exact_logits(perturbed(case), IDS)


def test_the_cases_change_every_setting():
    """A new field fails here until a case sets it, and then below until the PyTorch model follows it."""
    defaults, changed = dict(flatten(dataclasses.asdict(ModelConfig()))), set()
    for cfg in map(config_of, OWN):
        used = (name for name in flatten(dataclasses.asdict(cfg)) if name[0].rpartition(".")[0] in ("", *cfg.kinds))
        changed |= {name for name, value in used if value != defaults[name]}
    assert changed == defaults.keys()


def test_the_source_needs_only_torch_and_transformers():
    nodes = [node for path in hf.SOURCES for node in ast.walk(ast.parse(path.read_bytes()))]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"torch", "transformers"}


def test_the_class_file_imports_every_other():
    contents = hf.modeling_files(ExportConfig(arch_name="Mine"))
    for name in ("modeling_oxjax.py", hf.SUBCLASS_FILE):
        imported = {f"{node.module}.py" for node in ast.parse(contents[name]).body if getattr(node, "level", 0)}
        assert imported | {name} >= {path.name for path in hf.SOURCES}


@pytest.mark.torch
@pytest.mark.parametrize("case", OWN | STOCK)
def test_logits_agree_at_every_position(case, load, torch):
    model = load(case)
    assert type(model).__name__ == (case if case in STOCK else "OxjaxForCausalLM")
    assert np.abs(model(torch.tensor(IDS)).logits.numpy() - wanted(case)).max() < 1e-4


@pytest.mark.torch
@every_model
def test_any_split_and_any_padding_equal_the_whole(case, load, torch):
    model, rng = load(case), np.random.default_rng(1)
    real = np.stack([rng.permutation(200) < 150, np.arange(200) >= 50, np.arange(200) < 150])
    ids = rng.integers(300, size=real.shape)
    ids[real], want = IDS[[0, 1, 0]].ravel(), wanted(case)[[0, 1, 0]].reshape(450, -1)
    ids, mask = torch.tensor(ids), torch.tensor(real).long()
    assert_close(model(ids, mask, use_cache=False).logits[real], want, 2e-5)
    cache, logits, ends = None, [], [1, 2, 5, 75, 76, 77, 160, 161, 200]
    for start, end in zip([0, *ends], ends, strict=False):
        out = model(ids[:, start:end], mask[:, :end], cache=cache)
        cache = out.cache
        logits.append(out.logits)
    assert_close(torch.cat(logits, 1)[real], want, 2e-5)


@pytest.mark.torch
@every_model
def test_packed_equals_separate(case, load, torch):
    model, lengths, ids = load(case), [1, 62, 1, 1, 64, 21], torch.tensor(IDS)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    separate = torch.cat([model(document).logits for document in ids.split(lengths, 1)], 1)
    first = model(ids[:, :140], position_ids=positions[:, :140])
    assert_close(torch.cat([first.logits, model(ids[:, 140:], cache=first.cache).logits], 1), separate, 2e-5)


@pytest.mark.torch
@every_model
@pytest.mark.parametrize("beams", [1, 3])
def test_cached_batches_generate_what_single_rows_do_without_a_cache(case, beams, load, torch):
    model, ids = load(case), torch.tensor(IDS[[0, 1, 0], :12])
    mask = torch.tensor([[1] * 12, [0] * 7 + [1] * 5, [1] * 3 + [0] * 9])
    options = {"max_new_tokens": 8, "num_beams": beams}
    together = model.generate(ids, attention_mask=mask, **options)[:, 12:]
    alone = [
        model.generate(row[real > 0][None], use_cache=False, **options) for row, real in zip(ids, mask, strict=True)
    ]
    assert together.tolist() == [row[0, -8:].tolist() for row in alone]


@pytest.mark.torch
@every_model
def test_labels_give_the_loss_and_every_weight_a_gradient(case, load, torch):
    model, ids = load(case).requires_grad_().train(), torch.tensor(IDS)
    padded = torch.nn.functional.pad(ids, (3, 4), value=-100)

    def gradients(**inputs):
        loss = model(**inputs).loss
        want = torch.nn.functional.cross_entropy(torch.tensor(wanted(case))[:, :-1].mT, ids[:, 1:])
        assert loss.item() == pytest.approx(want.item(), abs=1e-5)
        return torch.autograd.grad(loss, list(model.parameters()))

    plain = gradients(input_ids=ids, labels=ids)
    assert [name for (name, _), g in zip(model.named_parameters(), plain, strict=True) if not g.norm() > 0] == []
    model.gradient_checkpointing_enable()
    assert_close(gradients(input_ids=padded.clamp(min=0), attention_mask=padded >= 0, labels=padded), plain, 1e-3)


@pytest.mark.torch
def test_extreme_decays_keep_values_and_gradients(load, torch):
    model, ids = load("recurrent"), torch.tensor(IDS[:, :70])
    for name, weight in model.named_parameters():
        if name.endswith(("dt_bias", "dt_proj.bias")):
            weight.copy_(torch.linspace(-20, 60, len(weight)))
    steps = [model(ids[:, :1])]
    steps += [model(token, cache=steps[0].cache) for token in ids[:, 1:].split(1, 1)]
    out = model.requires_grad_()(ids, labels=ids)
    assert_close(out.logits.detach(), torch.cat([step.logits for step in steps], 1), 1e-3)
    assert all(g.isfinite().all() for g in torch.autograd.grad(out.loss, list(model.parameters())))


@pytest.mark.torch
@every_model
@pytest.mark.parametrize("how", ["bfloat16", "float16", "autocast"])
def test_half_precision_stays_near(case, how, load, torch):
    model, ids = load(case, "float32" if how == "autocast" else how, exact=False), torch.tensor(IDS[:, :70])
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        first = model.requires_grad_()(ids[:, :69], labels=ids[:, :69])
        logits = torch.cat([first.logits, model(ids[:, 69:], cache=first.cache).logits], 1)
    assert logits.element_size() == 2
    errors = np.abs(logits.detach().float().numpy() - wanted(case)[:, :70])
    assert np.median(errors) < 0.03 and np.median(errors[:, -1]) < 0.05  # A router may choose otherwise here and there.
    assert all(g.isfinite().all() for g in torch.autograd.grad(first.loss, list(model.parameters())))


@pytest.mark.torch
def test_the_residual_stream_has_the_type_that_it_was_trained_in(load, torch):
    stream = load("recurrent", exact=False)(torch.tensor(IDS), output_hidden_states=True).hidden_states
    assert len(stream) == 5 and all(torch.equal(x, x.bfloat16().float()) for x in stream[:-1])


@pytest.mark.torch
@pytest.mark.parametrize("case", ["attention", "plain"])
def test_a_changed_model_is_saved_for_transformers_and_for_oxjax(case, load, torch, tmp_path):
    from transformers import AutoModelForCausalLM

    model, ids = load(case), torch.tensor(IDS)
    model.resize_token_embeddings(310, mean_resizing=False)
    model.layers[0].mixer_norm.weight.mul_(2)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    again = AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True).requires_grad_(False)
    assert_close(again(ids).logits, model(ids).logits, 1e-6)
    assert (again.lm_head.weight is again.embed_tokens.weight) == config_of(case).tie_embeddings
    ours = oxjax.load_model(tmp_path)
    assert ours.model.cfg.vocab_size == 310
    assert_close(ours.params, {name: model.state_dict()[name] for name in ours.model.weights}, 0)


@pytest.mark.torch
def test_the_trainer_evaluates_and_fine_tunes(load, tmp_path):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": row[:20], "labels": row[:20]} for row in IDS.tolist()]
    settings = TrainingArguments(tmp_path, max_steps=4, learning_rate=0.01, report_to=[], use_cpu=True)
    trainer = Trainer(load("plain").requires_grad_(), settings, train_dataset=rows)
    before = trainer.predict(rows)
    assert_close(before.predictions, wanted("plain")[:, :20], 2e-5)
    trainer.train()
    assert trainer.predict(rows).metrics["test_loss"] < before.metrics["test_loss"] - 0.5


@pytest.mark.torch
def test_a_recurrent_model_is_one_graph_for_the_compiler(torch):
    from oxjax.formats.pytorch.modeling_oxjax import OxjaxConfig, OxjaxForCausalLM

    cfg = dataclasses.replace(config_of("recurrent"), pattern=("mamba2", "mamba3", "gdn2", "gqa+mlp"))
    model, ids = (
        OxjaxForCausalLM(OxjaxConfig({"model": dataclasses.asdict(cfg)}, vocab_size=300)),
        torch.tensor(IDS)[:, :40],
    )
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert compiled(ids, labels=ids).loss.item() == pytest.approx(model(ids, labels=ids).loss.item())

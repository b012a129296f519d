"""The model card. Names that users chose are escaped, so that they stay text in Markdown and in YAML."""

import dataclasses
import hashlib
import json
import re
from typing import Any

import yaml

from oxjax import costs
from oxjax.config.schema import Config
from oxjax.console import printable
from oxjax.exports import curve, modelling
from oxjax.exports.history import META, History, Results
from oxjax.trained import TrainedModel

FILE = "README.md"
KINDS = {
    "gqa": "Grouped-query attention",
    "mla": "Multi-head latent attention",
    "mamba1": "Mamba",
    "mamba2": "Mamba-2",
    "mamba3": "Mamba-3",
    "gdn2": "Gated DeltaNet-2",
    "mlp": "SwiGLU MLP",
    "moe": "Mixture of experts",
}
Rows = dict[str, str | None]


def contents(model: TrainedModel, history: History, config: dict[str, Any], has_tokenizer: bool) -> dict[str, bytes]:
    settings, results = history.settings, history.results
    facts = {
        "license": settings.license and settings.license.lower(),
        "library_name": "transformers" if config["model_type"] != "oxjax" or "auto_map" in config else None,
        "pipeline_tag": "text-generation",
        "tags": ["oxjax", *sorted(model.model.cfg.kinds)],
        "datasets": list(history.datasets),
    }
    origin = "trained" if history.recipe else "exported"
    sections = [
        f"---\n{yaml.safe_dump({key: x for key, x in facts.items() if x}, sort_keys=False)}---",
        f"# {_escaped(settings.model_name or config['architectures'][0])}",
        f"A language model of {costs.parameters(model.model):,} parameters, {origin} with oxjax.",
        "## Use",
        _usage(history, config, has_tokenizer),
        "## Architecture",
        _table(_architecture(model, settings.dtype)),
    ]
    if history.recipe:
        sections += ["## Training", _table(_training(history.recipe, results, model.step))]
        sections += [f"`{META}` has the whole recipe."] * settings.write_training_meta
    drawn = {}
    if results.curve or results.val_curve:
        sections += ["## Results", _table(_scores(results)), f"![The loss by step]({curve.FILE})"]
        drawn = {curve.FILE: curve.draw(results.curve, results.val_curve).encode()}
    body = "\n\n".join([*sections, ""]).encode(errors="backslashreplace")
    return {FILE: body + _seal(body), **drawn}


def is_edited(card: bytes) -> bool:
    text, length = card.replace(b"\r\n", b"\n"), len(_seal(b""))
    return text[-length:] != _seal(text[:-length])


def _seal(body: bytes) -> bytes:
    digest = hashlib.sha256(body).hexdigest()[:12]
    return f"<!-- oxjax writes this card anew with each export, until it is edited. {digest} -->\n".encode()


def _usage(history: History, config: dict[str, Any], has_tokenizer: bool) -> str:
    place, own = history.repo or "path/to/this/folder", config["model_type"] == "oxjax"
    command = f'```sh\noxjax generate {place} --prompt "The"{"" if has_tokenizer else " --tokenizer TOKENIZER"}\n```'
    if own and not history.settings.write_modeling_files:
        return command
    trust = ", trust_remote_code=True" if "auto_map" in config else ""
    lines = ["from transformers import AutoModelForCausalLM, AutoTokenizer", "", f"name = {json.dumps(place)}"]
    lines.append(f"model = AutoModelForCausalLM.from_pretrained(name{trust})")
    if own and not trust:
        lines[0] = "from transformers import AutoTokenizer, dynamic_module_utils"
        reference = modelling.class_reference(history.settings)
        lines[-1] = f'model_class = dynamic_module_utils.get_class_from_dynamic_module("{reference}", name)'
        lines.append("model = model_class.from_pretrained(name)")
    if has_tokenizer:
        lines += [
            f"tokenizer = AutoTokenizer.from_pretrained(name{trust})",
            'ids = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=40)',
            "print(tokenizer.decode(ids[0], skip_special_tokens=True))",
        ]
    notes = ["The model's code is in this folder, and needs only PyTorch and transformers 5."] * own
    notes += ["The tokenizer that made its token ids is not included."] * (not has_tokenizer)
    return "\n\n".join(["\n".join(["```python", *lines, "```"]), *notes, "Or in JAX:", command])


def _architecture(model: TrainedModel, dtype: str) -> Rows:
    cfg, active = model.model.cfg, costs.active_parameters(model.model)
    rows: Rows = {
        "Layers": f"{cfg.num_layers}, in the pattern `{' '.join(cfg.pattern)}`",
        "Width": f"{cfg.hidden_size:,}",
        "Vocabulary": f"{cfg.vocab_size:,}" + ", with the embedding as the head" * cfg.tie_embeddings,
        "Context": f"{model.context or model.seq_len:,} tokens",
        "Active parameters": f"{active:,} for each token" if "moe" in cfg.kinds else None,
        "Attention residuals": f"Blocks of {cfg.attn_res_block} sublayers" if cfg.attn_res_block else None,
    }
    for kind in sorted(cfg.kinds, key=list(KINDS).index):
        fields = dataclasses.asdict(getattr(cfg, kind))
        if fields.get("rope_factor") == 1:
            fields = {name: x for name, x in fields.items() if name == "rope_theta" or not name.startswith("rope_")}
        rows[KINDS[kind]] = ", ".join(f"`{name}={x}`" for name, x in fields.items() if x is not None and x is not False)
    return rows | {"Weights": dtype}


def _training(recipe: Config, results: Results, step: int) -> Rows:
    data, train, optim, tst = recipe.data, recipe.train, recipe.optim, recipe.tst
    shares = [f" ({weight / sum(data.weights):.0%})" for weight in data.weights] or [""] * len(data.paths)
    sources = ", ".join(_escaped(path) + share for path, share in zip(data.paths, shares, strict=True))
    muon = f"Muon (`{optim.muon_variant}`) at {optim.muon_rate:g} and " if optim.name == "muon" else ""
    logged = f" by step {results.step:,}" if results.step != step else ""
    return {
        "Data": sources or "The source of Python's standard library",
        "Started from": recipe.init.path and _escaped(recipe.init.path),
        "Steps": f"{step:,}, of {train.batch_size * train.grad_accum:,} rows of {train.seq_len:,} tokens",
        "Tokens": f"{results.tokens:,}{logged}" if results.tokens else None,
        "Optimiser": f"{muon}AdamW at {optim.adamw_rate:g}, on the `{recipe.schedule.name}` schedule",
        "Token superposition": f"Bags of {tst.bag_size} for {tst.phase_fraction:.0%} of the steps" * (tst.bag_size > 1),
    }


def _scores(results: Results) -> Rows:
    scores = {
        f"Training loss at step {results.step:,}": results.loss,
        f"Validation loss at step {results.val_step:,}": results.val_loss,
        "Validation perplexity": results.val_perplexity,
        "Validation bits per byte": results.val_bits_per_byte,
    }
    return {name: f"{score:,.3f}" for name, score in scores.items() if score is not None}


def _table(rows: Rows) -> str:
    return "\n".join(["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items() if value)])


def _escaped(text: str) -> str:
    text = " ".join(printable(text).split())
    return re.sub(r"[\\`*\[\]<>&|~#$!:]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", text)

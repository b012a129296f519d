"""An imported model in oxjax and in transformers, both in float32: logits, greedy text, perplexity, lm-eval's scores on
tasks made from the text, and the first loss of continued training. Needs PyTorch, transformers, accelerate and lm-eval.

Exits with 1 if the two differ by more than rounding, or by 0.1% in perplexity.
"""

import argparse
import functools
import json
import math
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import transformers

import oxjax

PARTS = ("logits", "greedy", "perplexity", "tasks", "training")
Row = tuple[str, Any, Any, bool]  # What is compared, oxjax's, transformers', and whether they agree.


@functools.cache  # Two tokenizers that differ in a few ids share most rows.
@torch.no_grad()
def their_nats(model: Any, ids: tuple[int, ...]) -> float:
    row = torch.tensor(ids)
    return torch.nn.functional.cross_entropy(model(row[None, :-1]).logits[0], row[1:], reduction="sum").item()


class Comparison:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        self.ours = oxjax.load_model(args.model, dtype="float32")
        self.theirs = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        # The first follows tokenizer.json, as oxjax does. The second may rebuild it by its class's own rules.
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(args.model)
        self.auto_tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        self.text = args.text.read_text("utf-8")
        self.text = self.piece(args.tokens) if args.tokens else self.text

    def piece(self, tokens: int) -> str:
        ends = self.tokenizer(self.text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
        return self.text[: ends[min(tokens, len(ends)) - 1][1]]

    def ids(self, text: str, tokenizer: Any = None) -> list[int]:
        """Of a document, as oxjax stores one."""
        return [*(tokenizer or self.tokenizer)(text, add_special_tokens=False).input_ids, self.tokenizer.eos_token_id]

    def their_loss(self, ids: list[int], seq_len: int) -> float:
        rows = (tuple(ids[start : start + seq_len + 1]) for start in range(0, len(ids) - 1, seq_len))
        return sum(their_nats(self.theirs, row) for row in rows) / (len(ids) - 1)

    @torch.no_grad()
    def logits(self) -> list[Row]:
        ids, model = np.array([self.ids(self.piece(512))]), self.ours.model
        forward = jax.jit(lambda p: model.logits(p, model(p, ids[..., None], np.ones_like(ids, np.int32)).hidden))
        got, want = np.asarray(forward(self.ours.params)), self.theirs(torch.tensor(ids)).logits.numpy()
        error, size = np.abs(got - want).max(), np.abs(want).max()
        return [(f"largest logit; they differ by {error:.1e} at most", np.abs(got).max(), size, error < 1e-4 * size)]

    def greedy(self) -> list[Row]:
        prompt = self.tokenizer(text := self.piece(40), return_tensors="pt")
        new = self.theirs.generate(**prompt, max_new_tokens=64, do_sample=False)[0, prompt.input_ids.shape[1] :]
        want = self.tokenizer.decode(new, skip_special_tokens=True)
        got = oxjax.generate(self.ours, text, max_tokens=64, temperature=0)
        return [("characters of greedy text, which must be the same", len(got), len(want), got == want)]

    def perplexity(self) -> Iterator[Row]:
        (path := self.folder / "text.txt").write_text(self.text, "utf-8", newline="")
        got, seq_len = oxjax.evaluate(self.ours, path, seq_len=self.args.seq_len), self.args.seq_len
        ids, auto_ids = self.ids(self.text), self.ids(self.text, self.auto_tokenizer)
        yield "predicted tokens", got.tokens, len(ids) - 1, got.tokens == len(ids) - 1
        for what, some in ((f"perplexity in rows of {seq_len}", ids), ("the same on AutoTokenizer's ids", auto_ids)):
            yield close(what, got.perplexity, math.exp(self.their_loss(some, seq_len)), 1e-3)

    def tasks(self) -> list[Row]:
        """The words that follow twelve others in a line: choosing them, writing them, and the whole line's loss."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM
        from lm_eval.tasks import TaskManager

        lines = [words for line in self.text.splitlines() if len(words := re.findall(r" \S+", line)) >= 16]
        starts, ends = (["".join(words[part]) for words in lines[: self.args.examples]] for part in np.s_[:12, 12:16])
        with (data := self.folder / "data.jsonl").open("w") as file:
            for i, start in enumerate(starts):
                print(json.dumps({"start": start, "ends": [ends[i - back] for back in range(3)]}), file=file)
        common = {"dataset_path": "json", "test_split": "test", "doc_to_text": "{{start}}", "target_delimiter": ""}
        common["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(self.folder / "cache")}
        writing = {"generation_kwargs": {"until": ["."], "max_gen_toks": 6}, "metric_list": [{"metric": "chrf"}]}
        tasks = {
            "choose": {"output_type": "multiple_choice", "doc_to_choice": "ends", "doc_to_target": 0},
            "write": {"output_type": "generate_until", "doc_to_target": "{{ends[0]}}", **writing},
            "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{start}}"},
        }
        for name, task in tasks.items():
            (self.folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
        got = oxjax.evaluate_tasks(self.ours, list(tasks), include_path=self.folder)["results"]
        manager = TaskManager(include_path=self.folder, include_defaults=False)
        backend = HFLM(self.theirs, tokenizer=self.auto_tokenizer)
        want = simple_evaluate(backend, tasks=list(tasks), task_manager=manager, bootstrap_iters=0)["results"]
        scores = [(name, key) for name in tasks for key in want[name] if "," in key and "stderr" not in key]
        return [close(f"lm-eval {name}: {key}", got[name][key], want[name][key], 1e-4) for name, key in scores]

    def training(self) -> list[Row]:
        """One step on one row, of which the loss is taken before the weights move."""
        (path := self.folder / "row.txt").write_text(text := self.piece(128), "utf-8", newline="")
        ids, run = self.ids(text), self.folder / "run"
        settings = {"init.path": self.args.model, "init.architecture": True, "workdir": run, "optim.name": "adamw"}
        settings |= {"data.paths": [path], "data.val_tokens": 0, "sample.max_tokens": 0, "train.dtype": "float32"}
        settings |= {"train.seq_len": len(ids) - 1, "train.batch_size": 1, "train.max_steps": 1}
        oxjax.train(oxjax.load_config("nano", settings))
        records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        got = next(record["loss"] for record in records if "loss" in record)
        return [close("first loss of continued training", got, self.their_loss(ids, len(ids)), 1e-4)]


def close(what: str, got: float, want: float, tolerance: float) -> Row:
    return what, got, want, math.isclose(got, want, rel_tol=tolerance)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as WikiText-2's test set")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, help="use only the first so many of the text (default: all)")
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--examples", type=int, default=50, help="of each task")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args, agree = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(args, Path(folder))
        print(f"{'':<56}{'oxjax':>14}{'transformers':>14}")
        for part in args.only:
            for what, got, want, same in getattr(comparison, part)():
                print(f"{what:<56}{got:>14.7g}{want:>14.7g}{'' if same else '  DIFFERENT'}", flush=True)
                agree &= bool(same)
    sys.exit(not agree)


if __name__ == "__main__":
    main()

"""Compiles nano's real train step for absent H100s, and prints what is in it. Run in a process of its own."""

import json
import re

import oxjax
from kernels_pallas import aot
from oxjax.training.plan import make_plan

if __name__ == "__main__":
    results = []
    for count in (1, 8):
        config = oxjax.load_config("nano", {"train.batch_size": 24, "train.seq_len": 512, "mesh.fsdp": min(count, 2)})
        plan = make_plan(config, config.tokenizer.vocab_size, aot.devices("h100", count))
        compiled = plan.compile_step()
        gathered = re.findall(r"= (.*?) all-gather(?:-start)?\(", compiled.as_text())
        shapes = [shape.split(",") for text in gathered for shape in re.findall(r"\[([\d,]+)\]", text)]
        activations = [shape for shape in shapes if {"512", str(24 * 512), str(6 * 512)} & set(shape)]
        results.append(
            {"dtype": plan.model.dtype, "kernels": sorted(aot.kernel_names(compiled)), "gathered": activations}
        )
    print(json.dumps(results))

"""The peer of `train_speed.py`: whole AdamW steps of a transformers model under `torch.compile`, on the CPU.

Prints tokens per second and the parameter count as JSON. It imports nothing of oxjax, so it runs in any environment.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
import transformers

COMMON = {"vocab_size": 8192, "hidden_size": 384, "num_hidden_layers": 8, "tie_word_embeddings": True}
SHAPES = {
    "dense": transformers.LlamaConfig(num_attention_heads=6, num_key_value_heads=2, intermediate_size=1024, **COMMON),
    # Chunks of 64 are much faster on a CPU than the default of 256.
    "mamba2": transformers.Mamba2Config(num_heads=12, head_dim=64, state_size=64, n_groups=1, chunk_size=64, **COMMON),
}


def make_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, dtype: str) -> Callable[[torch.Tensor], float]:
    """The step takes rows of T + 1 tokens, and returns its seconds. The first one compiles."""
    compiled = torch.compile(model.train())

    def step(rows: torch.Tensor) -> float:
        started, ids, targets = time.perf_counter(), rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = compiled(input_ids=ids, labels=ids, shift_labels=targets, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - started

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"{', '.join(SHAPES)}, or the folder of an export")
    parser.add_argument("dtype", choices=("bfloat16", "float32"))
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args()

    auto = transformers.AutoModelForCausalLM
    if args.model in SHAPES:
        model = auto.from_config(SHAPES[args.model])
    else:
        model = auto.from_pretrained(args.model, trust_remote_code=True, dtype=torch.float32)
    step = make_step(model, torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True), args.dtype)
    times = [
        step(rows) for rows in torch.randint(model.config.vocab_size, (args.steps + 1, args.rows, args.seq_len + 1))
    ]
    speed = args.rows * args.seq_len / statistics.median(times[1:])
    print(json.dumps({"tokens_per_second": speed, "parameters": model.num_parameters()}))


if __name__ == "__main__":
    main()

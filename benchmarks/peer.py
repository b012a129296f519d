"""The peer of `train_speed.py`: whole AdamW steps of a transformers model under `torch.compile`, on the CPU.

Prints tokens per second and the parameter count as JSON. It imports nothing of oxjax, so it runs in any environment.
"""

import argparse
import json
import statistics
import time

import torch
import transformers

BATCH, SEQ_LEN = 4, 512
COMMON = {"vocab_size": 8192, "hidden_size": 384, "num_hidden_layers": 8, "tie_word_embeddings": True}
SHAPES = {
    "dense": transformers.LlamaConfig(num_attention_heads=6, num_key_value_heads=2, intermediate_size=1024, **COMMON),
    # Chunks of 64 are much faster on a CPU than the default of 256.
    "mamba2": transformers.Mamba2Config(num_heads=12, head_dim=64, state_size=64, n_groups=1, chunk_size=64, **COMMON),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("dtype", choices=("bfloat16", "float32"))
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=20, help="stop timing early after this long")
    args = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_config(SHAPES[args.shape]).train()
    optimizer, compiled = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True), torch.compile(model)

    def step() -> float:
        ids, started = torch.randint(COMMON["vocab_size"], (BATCH, SEQ_LEN)), time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=args.dtype == "bfloat16"):
            loss = compiled(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - started

    step()  # Compiles.
    times: list[float] = []
    while len(times) < args.steps and sum(times) < args.seconds:
        times.append(step())
    speed = BATCH * SEQ_LEN / statistics.median(times)
    print(json.dumps({"tokens_per_second": speed, "parameters": model.num_parameters()}))


if __name__ == "__main__":
    main()

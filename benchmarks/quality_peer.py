"""The peer of `time_to_quality.py`: a transformers Llama with AdamW and a cosine schedule, for a given time.

It takes the rows of tokens that oxjax trains and validates on, and prints its validation's bits per byte as JSON.
Only its steps count towards the time: not its start, its compilation or its validation.
"""

import argparse
import json
import math

import numpy as np
import torch
import transformers
from peer import make_step

WARMUP, FLOOR = 0.05, 0.1  # A share of the time, and of the peak rate.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", help="an .npz file with `train`, `held_out` and each token's `byte_counts`")
    parser.add_argument("llama", type=json.loads, help="the arguments of LlamaConfig")
    parser.add_argument("dtype", choices=("bfloat16", "float32"))
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    args = parser.parse_args()

    torch.manual_seed(0)
    data = {name: torch.from_numpy(array).long() for name, array in np.load(args.rows).items()}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**args.llama))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.0, betas=(0.9, 0.95), fused=True)
    step = make_step(model, optimizer, args.dtype)
    step(data["train"][: args.batch_size])

    seconds, steps = 0.0, 0
    while seconds < args.seconds:
        for rows in torch.utils.data.DataLoader(data["train"], args.batch_size, shuffle=True, drop_last=True):
            if (done := seconds / args.seconds) >= 1:
                break
            cosine = (1 + math.cos(math.pi * (done - WARMUP) / (1 - WARMUP))) / 2
            for group in optimizer.param_groups:
                group["lr"] = args.rate * (done / WARMUP if done < WARMUP else FLOOR + (1 - FLOOR) * cosine)
            seconds, steps = seconds + step(rows), steps + 1

    nats = 0.0
    with torch.no_grad():
        for rows in data["held_out"].split(args.batch_size):
            logits = model.eval()(input_ids=rows[:, :-1]).logits
            nats += torch.nn.functional.cross_entropy(logits.mT, rows[:, 1:], reduction="sum").item()
    bits = nats / math.log(2) / data["byte_counts"][data["held_out"][:, 1:]].sum().item()
    print(json.dumps({"bits_per_byte": bits, "steps": steps, "parameters": model.num_parameters()}))


if __name__ == "__main__":
    main()

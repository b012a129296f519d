"""The peer of `serve_speed.py`: transformers' greedy `generate` on the CPU, once for each line of standard input.

It imports nothing of oxjax, so it runs in any environment.
"""

import json
import sys
import time

import transformers


def main() -> None:
    name, dtype, tokens, prompt = sys.argv[1:]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for _ in sys.stdin:
        start, inputs = time.perf_counter(), tokenizer(prompt, return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=int(tokens), do_sample=False)[0, inputs["input_ids"].shape[1] :]
        text = tokenizer.decode(new)
        print(json.dumps({"tokens": len(new), "seconds": time.perf_counter() - start, "text": text}), flush=True)


if __name__ == "__main__":
    main()

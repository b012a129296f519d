"""Many clients at one server, some of which leave early or send nonsense.

    python -m benchmarks.serve_load MODEL [--requests 1000] [--clients 32]

It fails on any unexpected status, any hang, any greedy text that differs from the same request's alone, and growth of
the server's memory after the first quarter of the requests.
"""

import argparse
import collections
import contextlib
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.served import Served, served

PROMPTS = [("The river carries the lantern. " * n)[: 9 * n] for n in (1, 2, 3, 5, 8, 13, 21)]
MALFORMED = [
    b"",
    b'{"prompt": "a"',
    b"[]",
    b"\xff\xfe",
    b"[" * 100_000,
    b'{"prompt": "\\ud800"}',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "a", "top_p": 1e999}',
    b'{"prompt": "a", "max_tokens": 1' + b"0" * 5000 + b"}",
    b'{"prompt": "a", "max_tokens": 1000000000}',
    b'{"prompt": [-1]}',
    b'{"prompt": {"a": 1}}',
    b'{"prompt": "a", "tools": [{}]}',
]
EXPECTED = {"greedy": 200, "stream": 200, "chat": 200, "scores": 200, "malformed": 400, "oversized": 413}
EXPECTED |= dict.fromkeys(("leaves in mid-stream", "leaves while waiting", "leaves in mid-body"), "left")
WEIGHTS = [4, 4, 3, 1, 3, 0.3, 2, 1, 0.7]
GROWTH_MEGABYTES = 30  # Beyond what the allocator's own ups and downs explain.


@dataclass
class Result:
    outcomes: collections.Counter[tuple[str, object]]
    megabytes: list[float]  # After each quarter.

    @property
    def faults(self) -> list[str]:
        found = [f"{kind}: {x} ({n} times)" for (kind, x), n in self.outcomes.items() if x != EXPECTED[kind]]
        growth = self.megabytes[-1] - self.megabytes[0]
        return found + [f"memory grew by {growth:.0f} MB"] * (growth > GROWTH_MEGABYTES)


def load(server: Served, requests: int, clients: int, tokens: int = 12) -> Result:
    def greedy(prompt: str, stream: bool = False) -> tuple[int, str]:
        body = {"prompt": prompt, "temperature": 0, "max_tokens": tokens, "stream": stream}
        status, raw = server.post("/v1/completions", body)
        if status != 200:
            return status, ""
        parts = [line[6:] for line in raw.splitlines() if line.startswith(b"data: {")] if stream else [raw]
        replies = list(map(json.loads, parts))
        return (500, "") if "error" in replies[-1] else (200, "".join(x["choices"][0]["text"] for x in replies))

    def leave(kind: str, prompt: str) -> object:
        body = json.dumps({"prompt": prompt, "max_tokens": 20 * tokens, "stream": "stream" in kind}).encode()
        with contextlib.closing(server.connect()) as connection:
            sent = body[: len(body) // 2] if "body" in kind else body
            connection.request("POST", "/v1/completions", sent, {"Content-Length": str(len(body))})
            if "stream" not in kind:
                time.sleep(0.05)
                return "left"
            with connection.getresponse() as response:
                return "left" if response.status == 200 and response.readline() else response.status

    def outcome(kind: str, rng: random.Random) -> object:
        prompt = rng.choice(PROMPTS)
        if kind in ("greedy", "stream"):
            status, text = greedy(prompt, kind == "stream")
            return status if status != 200 or text == alone[prompt] else "another text"
        if kind == "chat":
            body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "n": 2, "stop": "."}
            return server.post("/v1/chat/completions", body)[0]
        if kind == "scores":
            return server.post("/v1/completions", {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 3})[0]
        if kind in ("malformed", "oversized"):
            body = rng.choice(MALFORMED) if kind == "malformed" else iter([b" " * (1 << 16)] * 17)
            return server.post("/v1/completions", body)[0]
        return leave(kind, prompt)

    def one(seed: int) -> tuple[str, object]:
        rng = random.Random(seed)
        (kind,) = rng.choices(list(EXPECTED), WEIGHTS)
        try:
            return kind, outcome(kind, rng)
        except OSError as error:
            return kind, "hang" if isinstance(error, TimeoutError) else type(error).__name__

    alone, result = {prompt: greedy(prompt)[1] for prompt in PROMPTS}, Result(collections.Counter(), [])
    with ThreadPoolExecutor(clients) as pool:
        for done, found in enumerate(pool.map(one, range(requests)), 1):
            result.outcomes[found] += 1
            if done * 4 // requests > len(result.megabytes):
                result.megabytes.append(server.megabytes())
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=32)
    args = parser.parse_args()

    with served(args.model, "--context", 4096) as server:
        result = load(server, args.requests, args.clients)
        log = server.log.read_text()
    print("| request | outcome | count |\n|---|---|---|")
    for (kind, outcome), count in sorted(result.outcomes.items(), key=str):
        print(f"| {kind} | {outcome} | {count} |")
    print("\nResident MB after each quarter:", ", ".join(f"{x:,.0f}" for x in result.megabytes))
    if result.faults or "Traceback" in log:
        sys.exit("\n".join([log, *result.faults]))


if __name__ == "__main__":
    main()

"""Continuous batching (Orca, OSDI 2022): requests join and leave a running batch, a slot each.

A step reads one chunk of some prompts and then one token for everyone else, so a long prompt stalls nobody. How a
product is summed depends on its shape. So a step always has the same shape, however many slots are in use, and a
prompt is always cut at the same places: a request's logits are the same to the bit, alone and in a crowd.
"""

import collections
from collections.abc import Iterator

import jax

from oxjax.errors import UserError
from oxjax.generation.request import NOT_FINITE, Request, Update
from oxjax.generation.slots import Slots
from oxjax.trained import TrainedModel

# Prompts × tokens that are read at once. A CPU has nothing to gain from more, and would pay for the padding.
CPU_CHUNK, ACCELERATOR_CHUNK = (1, 32), (4, 128)
FIRST_CAPACITY, GROWTH = 256, 4
CHEAP = 1e9  # Weights × tokens that are read one token at a time sooner than another program is compiled.


class Engine:
    def __init__(self, model: TrainedModel, slots: int, capacity: int, chunk: tuple[int, int] | None = None) -> None:
        rows, tokens = chunk or (CPU_CHUNK if jax.default_backend() == "cpu" else ACCELERATOR_CHUNK)
        self.slots, self.chunk = Slots(model, slots, capacity), (min(rows, slots), tokens)
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: dict[Request, int] = {}  # With their slots. The first has waited longest for a chunk.

    def compile(self) -> None:
        """Runs every program that a step can need."""
        for shape in (self.chunk, (self.slots.count, 1)):
            self.slots.read(shape, {})[1].every(0)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if self.running.pop(request, None) is None and request in self.waiting:
            self.waiting.remove(request)

    def reset(self) -> None:
        """A step that failed may have consumed the state."""
        self.running.clear()
        self.slots.clear()

    def step(self) -> list[tuple[Request, Update]]:
        free = sorted(set(range(self.slots.count)) - set(self.running.values()), reverse=True)
        while free and self.waiting:
            self.running[self.waiting.popleft()] = free.pop()
        chunked = [request for request in self.running if request.in_prompt and self.chunk[1] > 1]
        stepping = [request for request in self.running if request not in chunked]
        return [*self._read(self.chunk, chunked[: self.chunk[0]]), *self._read((self.slots.count, 1), stepping)]

    def _read(self, shape: tuple[int, int], requests: list[Request]) -> Iterator[tuple[Request, Update]]:
        if not requests:
            return
        runs = {self.running[request]: (request.position, request.unread(shape[1])) for request in requests}
        while any(before + len(run) > self.slots.capacity for before, run in runs.values()):
            self.slots.grow(GROWTH * self.slots.capacity)
        rows, reading = self.slots.read(shape, runs)
        for request, row in zip(requests, rows, strict=True):
            slot = self.running[request] = self.running.pop(request)
            count, scored = len(runs[slot][1]), request.score_prompt and request.in_prompt
            if update := request.advance(reading.every(row)[:count] if scored else reading.last[row, None], count):
                if update.finish:
                    del self.running[request]
                if update.finish == "error":
                    self.slots.scrub()
                yield request, update


def alone(model: TrainedModel, request: Request) -> Iterator[Update]:
    """Runs one request in an engine of its own, which compiles as little as it can."""
    length, capacity = len(request.prompt), FIRST_CAPACITY
    while capacity < length + min(request.sampler.max_tokens, 1024):  # An answer rarely takes all that it may.
        capacity *= GROWTH
    short = length <= CPU_CHUNK[1] and length * sum(w.size for w in model.params.values()) <= CHEAP
    engine = Engine(model, 1, capacity, (1, 1) if short else None)
    engine.add(request)
    while engine.waiting or engine.running:
        for _, update in engine.step():
            if update.finish == "error":
                raise UserError(NOT_FINITE)
            yield update

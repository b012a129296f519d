"""Continuous batching (Orca, OSDI 2022): requests join and leave a running batch, a slot each.

A step reads one chunk of some prompts and then one token for everyone else, so a long prompt stalls nobody. How a
product is summed depends on its shape. So a step always has the same shape, however many slots are in use, and a
prompt is always cut at the same places: a request's logits are the same to the bit, alone and in a crowd.

The engine's side on the device: a decoding state with a row for each slot, and the programs that advance it.
"""

import collections
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array, Bool, Float, Int

from oxjax.errors import UserError
from oxjax.inference.request import NOT_FINITE, Request, Update
from oxjax.model.cache import KVCache
from oxjax.model.decoder import Cache, Model
from oxjax.model.params import Params, Role
from oxjax.model.trained import TrainedModel

_HELD: weakref.WeakKeyDictionary[TrainedModel, Params] = weakref.WeakKeyDictionary()


def for_decoding(model: TrainedModel) -> TrainedModel:
    """With its weights on the device and its matrices in the compute type. Those of `model` are left as they are."""
    if model not in _HELD:
        weights, narrow = model.model.weights, (Role.MATRIX, Role.EMBEDDING)
        params = {name: jnp.asarray(w) for name, w in model.params.items()}
        _HELD[model] = {n: w.astype(model.model.dtype) if weights[n].role in narrow else w for n, w in params.items()}
    return dataclasses.replace(model, params=_HELD[model])


class Reading(NamedTuple):
    last: Float[np.ndarray, "B V"]  # The logits after each row's last token.
    every: Callable[[int], Float[np.ndarray, "T V"]]  # Computes those after all tokens of a row.


class Slots:
    def __init__(self, model: TrainedModel, count: int, capacity: int) -> None:
        self.model, self.params, self.count, self.capacity = model.model, for_decoding(model).params, count, capacity
        # Were the state's sharding left to the compiler, it could change from call to call, with a new program each.
        sharding = self.model.head(self.params).sharding
        self.sharding = (
            NamedSharding(sharding.mesh, PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding
        )
        self.clear()

    def clear(self) -> None:
        self.cache: Any = None  # Frees the old state before the new one is made.
        self.cache = _programs(self.model, self.sharding).empty(self.count, self.capacity)

    def grow(self, capacity: int) -> None:
        def longer(x: Any) -> Any:
            room = ((0, 0), (0, 0), (0, capacity - self.capacity), (0, 0))
            return x._replace(entries=tuple(jnp.pad(e, room) for e in x.entries)) if _is_kv(x) else x

        self.cache = jax.device_put(jax.tree.map(longer, self.cache, is_leaf=_is_kv), self.sharding)
        self.capacity = capacity

    def scrub(self) -> None:
        """A slot's next user gives its old keys and values no weight, but 0 · NaN is NaN."""
        self.cache = jax.device_put(jax.tree.map(jnp.nan_to_num, self.cache), self.sharding)

    def read(self, shape: tuple[int, int], runs: Mapping[int, tuple[int, Sequence[int]]]) -> tuple[list[int], Reading]:
        """Gives each slot in `runs` the tokens that follow those it has read, of which 0 starts it afresh.

        Returns the row of the result that belongs to each. There is one program for each `shape` of rows × tokens.
        """
        whole = shape[0] == self.count
        used = list(runs if whole else range(len(runs)))
        tokens, counts, fresh = np.zeros(shape, np.int32), np.zeros(shape[0], np.int32), np.zeros(shape[0], bool)
        rows = np.full(shape[0], self.count, np.int32)  # What a spare row writes falls outside the state.
        for row, (slot, (before, run)) in zip(used, runs.items(), strict=True):
            tokens[row, : len(run)], counts[row], fresh[row], rows[row] = run, len(run), before == 0, slot
        programs = _programs(self.model, self.sharding)
        last, hidden, self.cache = programs.read(
            self.params, self.cache, None if whole else rows, tokens, counts, fresh
        )
        return used, Reading(np.asarray(last), lambda row: np.asarray(programs.logits(self.params, hidden, row)))


class Programs(NamedTuple):
    empty: Callable[..., Any]
    read: Callable[..., Any]
    logits: Callable[..., Any]


@functools.cache
def _programs(model: Model, sharding: Sharding) -> Programs:
    def read(
        params: Params,
        cache: Cache,
        rows: Int[Array, " B"] | None,
        tokens: Int[Array, "B T"],
        counts: Int[Array, " B"],
        fresh: Bool[Array, " B"],
    ) -> tuple[Float[Array, "B V"], Float[Array, "B T D"], Cache]:
        def take(x: Any) -> Any:
            if _is_kv(x):
                return KVCache(x.entries, take(x.length), rows)
            return _where(fresh, jnp.zeros((), x.dtype), x if rows is None else x[rows])

        def put_back(old: Any, new: Any) -> Any:
            if _is_kv(old):
                return KVCache(new.entries, put_back(old.length, new.length))
            # Padding may move a state's last bits, and how often a slot sits out depends on the others.
            return _where(counts == 0, old, new) if rows is None else old.at[rows].set(new, mode="drop")

        real = jnp.arange(tokens.shape[1]) < counts[:, None]
        out = model(params, tokens[..., None], real.astype(jnp.int32), jax.tree.map(take, cache, is_leaf=_is_kv))
        last = model.logits(params, out.hidden[jnp.arange(len(tokens)), counts - 1, None])[:, 0]
        return last, out.hidden, jax.tree.map(put_back, cache, out.cache, is_leaf=_is_kv)

    def logits(params: Params, hidden: Float[Array, "B T D"], row: Array) -> Float[Array, "T V"]:
        return model.logits(params, hidden[row, None])[0]

    return Programs(
        jax.jit(model.init_cache, static_argnums=(0, 1), out_shardings=sharding),
        jax.jit(read, donate_argnums=1, out_shardings=sharding),
        jax.jit(logits, out_shardings=sharding),
    )


def _where(chosen: Bool[Array, " B"], a: Array, b: Array) -> Array:
    return jnp.where(chosen.reshape(-1, *[1] * (b.ndim - 1)), a, b)


def _is_kv(x: Any) -> bool:
    return isinstance(x, KVCache)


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


def run_request(model: TrainedModel, request: Request) -> Iterator[Update]:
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

"""Text from a prompt, one token at a time, on the mixers' decoding states."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from oxjax.config.values import Natural, NonNegative, Rule, build
from oxjax.errors import UserError
from oxjax.model import Cache, Model
from oxjax.params import Params
from oxjax.trained import TrainedModel

PREFILL = 32  # A prompt is read in runs of this many tokens and then singly: two programs for any length.
MIN_CAPACITY = 256


@dataclass(frozen=True, kw_only=True)
class Sampler:
    max_tokens: Natural = 100
    temperature: NonNegative = 0.7  # 0 is greedy.
    top_k: Natural = 40  # 0 is off.
    top_p: Annotated[float, Rule(lambda p: 0 < p <= 1, "above 0 and at most 1")] = 0.9  # 1 is off.
    seed: Natural | None = None

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Temperature first, then the k likeliest, then the fewest of those that hold `top_p` of their mass."""
        order = np.argsort(-logits, kind="stable")[: 1 if self.temperature == 0 else self.top_k or None]
        p = np.exp((logits[order].astype(np.float64) - logits[order[0]]) / (self.temperature or 1))
        p[p.cumsum() - p >= self.top_p * p.sum()] = 0
        return np.bincount(order, p / p.sum(), len(logits))


def generate(
    model: TrainedModel,
    prompt: str,
    *,
    max_tokens: int = Sampler.max_tokens,
    temperature: float = Sampler.temperature,
    top_k: int = Sampler.top_k,
    top_p: float = Sampler.top_p,
    seed: int | None = None,
) -> Iterator[str]:
    """Streams the continuation of `prompt`, up to the end-of-text token. `"".join(...)` gives all of it."""
    settings = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    sampler, tokenizer = build(Sampler, settings), model.tokenizer
    if tokenizer is None:
        raise UserError("the model was trained on bare token ids: give the --tokenizer that made them")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise UserError("the prompt is not valid UTF-8") from None
    if not (ids := tokenizer.encode(prompt)):
        raise UserError("the prompt is empty: the model needs at least one token to continue from")
    return tokenizer.stream(continuation(model, ids, sampler, tokenizer.vocab_size, tokenizer.eos_id))


def continuation(
    model: TrainedModel, prompt: Sequence[int], sampler: Sampler, vocab_size: int, eos_id: int
) -> Iterator[int]:
    """Ids from `vocab_size` on only pad the embedding, and are never drawn."""
    rng, pending = np.random.default_rng(sampler.seed), list(prompt)
    capacity = max(MIN_CAPACITY, 1 << (len(prompt) + sampler.max_tokens - 1).bit_length())
    cache = _empty_cache(model.model, capacity)
    for _ in range(sampler.max_tokens):
        while pending:
            count = PREFILL if len(pending) >= PREFILL else 1
            logits, cache = _read(model.model, model.params, np.array([pending[:count]], np.int32), cache)
            del pending[:count]
        scores = np.asarray(logits)[:vocab_size]
        if not np.isfinite(scores).all():
            raise UserError("the model's logits are not finite: its weights have diverged, or need --dtype float32")
        token = int(rng.choice(vocab_size, p=sampler.probabilities(scores)))
        if token == eos_id:
            return
        yield token
        pending = [token]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _empty_cache(model: Model, capacity: int) -> Cache:
    return model.init_cache(1, capacity)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _read(model: Model, params: Params, tokens: Int[Array, "1 T"], cache: Cache) -> tuple[Float[Array, " V"], Cache]:
    out = model(params, tokens[..., None], jnp.ones_like(tokens), cache)
    assert out.cache
    return model.logits(params, out.hidden[:, -1:])[0, 0], out.cache

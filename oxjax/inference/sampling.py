"""Sampling, and the log-probabilities of tokens. Sampling runs on the host, so no setting needs compiling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from oxjax.config.fields import Natural, NonNegative, Rule, Share, Text
from oxjax.errors import UserError

Penalty = Annotated[float, Rule(lambda x: -2 <= x <= 2, "between -2 and 2")]


@dataclass(frozen=True, kw_only=True)
class Sampler:
    max_tokens: Natural = 100
    temperature: NonNegative = 0.7  # 0 is greedy.
    top_k: Annotated[int, Rule(lambda k: k >= -1, "at least -1")] = 40  # 0 and -1 are off.
    top_p: Share = 0.9  # 1 is off, and 0 is greedy.
    min_p: Share = 0.0  # As a share of the likeliest token's probability.
    # Divides the positive logits of the prompt's and the answer's tokens, and multiplies the others (arXiv 1909.05858).
    repetition_penalty: Annotated[float, Rule(lambda x: 0.1 <= x <= 10, "between 0.1 and 10")] = 1.0
    frequency_penalty: Penalty = 0.0  # It is subtracted from a logit for each use of its token in the answer.
    presence_penalty: Penalty = 0.0  # It is subtracted once if the token is in the answer.
    stop: tuple[Text, ...] = ()
    seed: Natural | None = None
    # These are vLLM's.
    stop_token_ids: tuple[Natural, ...] = ()
    ignore_eos: bool = False
    min_tokens: Natural = 0  # Nothing ends the text before this many.
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        if self.min_tokens > self.max_tokens:
            raise UserError(f"min_tokens={self.min_tokens} is more than max_tokens={self.max_tokens}")

    def penalised(self, logits: np.ndarray, prompt: Sequence[int], answer: Sequence[int]) -> np.ndarray:
        logits = logits.astype(np.float64)
        if self.repetition_penalty != 1:
            seen = np.array([*prompt, *answer])
            logits[seen] *= self.repetition_penalty ** -np.sign(logits[seen])
        if self.frequency_penalty or self.presence_penalty:
            used, counts = np.unique(np.array(answer, int), return_counts=True)
            logits[used] -= self.presence_penalty + self.frequency_penalty * counts
        return logits

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns tokens and their probabilities after temperature, top-k, top-p and min-p, in that order."""
        if self.temperature == 0:
            return logits.argmax(keepdims=True), np.ones(1)
        ids = likeliest(logits, self.top_k) if self.top_k > 0 else np.arange(len(logits))
        with np.errstate(over="ignore"):
            p = np.exp((logits[ids] - logits.max()) / self.temperature)
        if self.top_p < 1:
            total = p.sum()
            # Sorting a whole vocabulary is slow, and those below this bound cannot add up to 1 − top_p.
            order = np.flatnonzero(p >= (1 - self.top_p) * total / len(p))
            order = order[np.argsort(-p[order], kind="stable")]
            order = order[: 1 + p[order].cumsum().searchsorted(self.top_p * total)]
            ids, p = ids[order], p[order]
        ids, p = ids[p >= self.min_p], p[p >= self.min_p]
        return ids, p / p.sum()


def likeliest(logits: np.ndarray, count: int) -> np.ndarray:
    """Returns the top-k ids in falling order. In a tie, the lowest id comes first."""
    count = min(count, len(logits))
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count]) if count else np.arange(0)
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def token_logprobs(logits: Any, tokens: Any) -> Any:
    """Returns log softmax(logits) at `tokens`: [..., V] and [..., K] give [..., K].

    It takes NumPy arrays on the host, or JAX arrays, also under `jit` and `grad`.
    """
    xp = logits.__array_namespace__()
    shifted = logits - logits.max(-1, keepdims=True)
    return xp.take_along_axis(shifted, tokens, axis=-1) - xp.log(xp.exp(shifted).sum(-1, keepdims=True))


class TokenScore(NamedTuple):
    """A token under the model's own distribution, before penalties and temperature. The first has only an id."""

    id: int
    logprob: float | None = None
    entropy: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # The likeliest ids, and their log-probabilities.

    @classmethod
    def of(cls, token: int, logits: np.ndarray, top: int, vocab_size: int) -> "TokenScore":
        logprobs = token_logprobs(logits, np.arange(len(logits)))
        best = tuple((int(i), float(logprobs[i])) for i in likeliest(logits[:vocab_size], top))
        return cls(token, float(logprobs[token]), float(-(np.exp(logprobs) * logprobs).sum()), best)

"""One text in the making: what it has read, how it draws its next token, and when it ends.

From tokens to text, as they come.
"""

import codecs
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from oxjax.errors import UserError
from oxjax.inference.sampling import Sampler, TokenScore
from oxjax.model.trained import TrainedModel
from oxjax.tokenizer import Tokenizer


class Detokenizer:
    """Holds back half a character, and whatever may yet become a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = ()) -> None:
        self._tokenizer, self._stop, self._held = tokenizer, stop, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.stopped = False

    def add(self, token: int | None, last: bool = False) -> str:
        """The text that is now certain. A special token has none."""
        silent = token is None or not self._tokenizer.byte_counts[token]
        text = self._held + self._decoder.decode(b"" if silent else self._tokenizer.spellings[token or 0], last)
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped = True
            return text[: min(found)]
        unsure = (i for i in range(len(text)) if not last and any(stop.startswith(text[i:]) for stop in self._stop))
        end = next(unsure, len(text))
        self._held = text[end:]
        return text[:end]


NOT_FINITE = "the model's logits are not finite: its weights have diverged, or need --dtype float32"


class TooLongError(UserError):
    """A prompt and its answer would not fit in the context."""


def require_known(ids: Sequence[int], vocab_size: int) -> None:
    if unknown := [token for token in ids if not 0 <= token < vocab_size]:
        raise UserError(f"there is no token {unknown[0]}: ids run from 0 to {vocab_size - 1}")


class Update(NamedTuple):
    """What one more token brought."""

    text: str
    scores: list[TokenScore]  # If asked for. Those of the prompt come with the first update.
    finish: Literal["stop", "length", "error"] | None


class Request:
    def __init__(
        self,
        model: TrainedModel,
        prompt: Sequence[int],
        sampler: Sampler,
        *,
        choice: int = 0,  # Each has its own random numbers from the one seed.
        bias: Mapping[int, float] | None = None,  # Added to logits.
        top: int | None = None,  # Score each new token, along with this many of the likeliest.
        score_prompt: bool = False,
    ) -> None:
        tokenizer = model.require_tokenizer()
        self.prompt, self.sampler, self.bias, self.top = list(prompt), sampler, bias or {}, top
        self.score_prompt, self.vocab_size = score_prompt, tokenizer.vocab_size
        if not prompt:
            raise UserError("the prompt is empty: the model needs at least one token to continue from")
        if model.context and len(prompt) + sampler.max_tokens > model.context:
            raise TooLongError(
                f"the prompt's {len(prompt)} tokens and max_tokens={sampler.max_tokens} exceed the context of "
                f"{model.context} tokens: shorten one of them"
            )
        require_known([*prompt, *self.bias], self.vocab_size)
        special = tokenizer.codec.special  # These leave no text to find a stop string in.
        self._ends = model.stop_ids | {special[stop] for stop in sampler.stop if stop in special}
        self._rng = np.random.default_rng(np.random.SeedSequence(sampler.seed, spawn_key=(choice,)))
        self._transcript, self._scores = Detokenizer(tokenizer, sampler.stop), [TokenScore(prompt[0])] * score_prompt
        self.answer: list[int] = []  # With the token that ended it, if one did.
        self.position = 0  # Tokens that the model has read.

    @property
    def in_prompt(self) -> bool:
        return self.position < len(self.prompt)

    def unread(self, most: int) -> list[int]:
        return self.prompt[self.position : self.position + most] or self.answer[-1:]

    def advance(self, logits: np.ndarray, count: int) -> Update | None:
        """The model has read `count` tokens. `logits` follow the last of them, or each if the prompt is scored."""
        if not np.isfinite(logits).all():
            return Update("", [], "error")
        if self.score_prompt:
            following = self.prompt[self.position + 1 : self.position + 1 + count]
            self._scores += map(self._score, following, logits)
        self.position += count
        return None if self.in_prompt else self._draw(logits[-1])

    def _draw(self, logits: np.ndarray) -> Update:
        scores, self._scores = self._scores, []
        if not self.sampler.max_tokens:
            return Update("", scores, "length")
        # Ids past the tokenizer's only pad the embedding.
        adjusted = self.sampler.penalised(logits[: self.vocab_size], self.prompt, self.answer)
        adjusted[list(self.bias)] += list(self.bias.values())
        ids, p = self.sampler.candidates(adjusted)
        self.answer.append(token := int(self._rng.choice(ids, p=p)))
        if self.top is not None:
            scores.append(self._score(token, logits))
        ended, full = token in self._ends, len(self.answer) == self.sampler.max_tokens
        text = self._transcript.add(None if ended else token, last=ended or full)
        return Update(text, scores, "stop" if ended or self._transcript.stopped else "length" if full else None)

    def _score(self, token: int, logits: np.ndarray) -> TokenScore:
        return TokenScore.of(token, logits, self.top or 0, self.vocab_size)

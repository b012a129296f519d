"""One sequence in the engine: its position, how it samples its next token, how tokens become text, and when it ends."""

import codecs
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from oxjax.errors import UserError
from oxjax.inference.sampling import Sampler, TokenScore
from oxjax.model.trained import TrainedModel
from oxjax.tokenizer import Tokenizer

NOT_FINITE = "the model's logits are not finite: its weights have diverged, or need --dtype float32"


class Detokenizer:
    """Turns tokens into text as they come. It holds back half a character, and whatever may become a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), keep_stop: bool = False) -> None:
        self._tokenizer, self.stop, self._keep_stop, self._held = tokenizer, stop, keep_stop, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.stopped = False

    def add(self, token: int | None, last: bool = False, special: bool = False) -> str:
        """Returns the text that is now certain. A special token has none, or with `special` its name."""
        piece = b""
        if token is not None and (special or self._tokenizer.byte_counts[token]):
            piece = self._tokenizer.spellings[token]
        text = self._held + self._decoder.decode(piece, last)
        if found := [(text.index(stop), len(stop)) for stop in self.stop if stop in text]:
            self.stopped = True
            start, length = min(found)
            return text[: start + length if self._keep_stop else start]
        unsure = (i for i in range(len(text)) if not last and any(stop.startswith(text[i:]) for stop in self.stop))
        end = next(unsure, len(text))
        self._held = text[end:]
        return text[:end]


class TooLongError(UserError):
    """A prompt and its answer would not fit in the context."""


def require_known(ids: Sequence[int], vocab_size: int) -> None:
    if unknown := [token for token in ids if not 0 <= token < vocab_size]:
        raise UserError(f"there is no token {unknown[0]}: ids run from 0 to {vocab_size - 1}")


class Update(NamedTuple):
    """The result of one more token."""

    text: str
    scores: list[TokenScore]  # Empty unless they were asked for. The prompt's come with the first update.
    finish: Literal["stop", "length", "error"] | None


class Request:
    def __init__(
        self,
        model: TrainedModel,
        prompt: Sequence[int],
        sampler: Sampler,
        *,
        choice: int = 0,  # Each choice gets its own random numbers from the same seed.
        bias: Mapping[int, float] | None = None,  # It is added to the logits.
        top: int | None = None,  # Score each new token, along with this many of the likeliest.
        score_prompt: bool = False,
    ) -> None:
        tokenizer = model.require_tokenizer()
        self.prompt, self.sampler, self.bias, self.top = list(prompt), sampler, bias or {}, top
        self.score_prompt, self.vocab_size = score_prompt, tokenizer.vocab_size
        if not prompt:
            raise UserError("the prompt is empty: the model needs at least one token to continue from")
        if len(prompt) + sampler.max_tokens > model.context_length:
            raise TooLongError(
                f"the prompt's {len(prompt)} tokens and max_tokens={sampler.max_tokens} exceed the context of "
                f"{model.context_length} tokens: shorten one of them, or give a larger --context"
            )
        require_known([*prompt, *self.bias, *sampler.stop_token_ids], self.vocab_size)
        special = tokenizer.codec.special  # A special token leaves no text in which to find a stop string.
        self._stop_ids = {*sampler.stop_token_ids, *(special[stop] for stop in sampler.stop if stop in special)}
        if not sampler.ignore_eos:
            self._stop_ids |= {token for token in model.stop_ids if token < self.vocab_size}
        if sampler.min_tokens and len(self._stop_ids) == self.vocab_size:
            raise UserError("stop_token_ids leaves no token with which to reach min_tokens")
        self._rng = np.random.default_rng(np.random.SeedSequence(sampler.seed, spawn_key=(choice,)))
        self._detokenizer = Detokenizer(tokenizer, keep_stop=sampler.include_stop_str_in_output)
        self._scores = [TokenScore(prompt[0])] if score_prompt else []
        self.answer: list[int] = []  # It includes the EOS that ended it, if one did.
        self.position = 0  # The number of tokens in the cache.

    @property
    def in_prefill(self) -> bool:
        return self.position < len(self.prompt)

    def next_tokens(self, most: int) -> list[int]:
        return self.prompt[self.position : self.position + most] or self.answer[-1:]

    def advance(self, logits: np.ndarray, count: int) -> Update | None:
        """Moves past `count` tokens. `logits` follow the last of them, or each of them if the prompt is scored."""
        if not np.isfinite(logits).all():
            return Update("", [], "error")
        if self.score_prompt:
            following = self.prompt[self.position + 1 : self.position + 1 + count]
            self._scores += map(self._score, following, logits)
        self.position += count
        return None if self.in_prefill else self._sample(logits[-1])

    def _sample(self, logits: np.ndarray) -> Update:
        scores, self._scores = self._scores, []
        if not self.sampler.max_tokens:
            return Update("", scores, "length")
        # Ids past the tokenizer's only pad the embedding.
        adjusted = self.sampler.penalised(logits[: self.vocab_size], self.prompt, self.answer)
        adjusted[list(self.bias)] += list(self.bias.values())
        if len(self.answer) < self.sampler.min_tokens:
            adjusted[list(self._stop_ids)] = -np.inf
        else:
            self._detokenizer.stop = self.sampler.stop
        ids, p = self.sampler.candidates(adjusted)
        token = int(self._rng.choice(ids, p=p))
        self.answer.append(token)
        if self.top is not None:
            scores.append(self._score(token, logits))
        ended, full = token in self._stop_ids, len(self.answer) == self.sampler.max_tokens
        shown = token if not ended or self.sampler.include_stop_str_in_output else None
        text = self._detokenizer.add(shown, last=ended or full, special=not self.sampler.skip_special_tokens)
        if ended or self._detokenizer.stopped:
            return Update(text, scores, "stop")
        return Update(text, scores, "length" if full else None)

    def _score(self, token: int, logits: np.ndarray) -> TokenScore:
        return TokenScore.of(token, logits, self.top or 0, self.vocab_size)

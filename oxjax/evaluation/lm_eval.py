"""An oxjax model behind lm-eval's interface. Texts are tokenized and truncated as in its transformers backend."""

import dataclasses
import logging
import random
from collections.abc import Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from oxjax.config.fields import build
from oxjax.errors import UserError
from oxjax.inference.engine import run_request
from oxjax.inference.request import Request
from oxjax.inference.sampling import Sampler
from oxjax.inference.scoring import likelihoods
from oxjax.model.trained import TrainedModel

SAMPLING: dict[str, Any] = {"top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}  # As in transformers.
log = logging.getLogger(__name__)


class Adapter(TemplateLM):
    def __init__(self, model: TrainedModel, max_length: int, batch_size: int | None = None) -> None:
        super().__init__()
        self._model, self._tokenizer = dataclasses.replace(model, context=max_length), model.require_tokenizer()
        self.max_length, self.batch_size = max_length, batch_size

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.codec.special[self._prefix]

    @property
    def _prefix(self) -> str:
        """The token that precedes a text with no context: BOS, or else EOS."""
        return self._tokenizer.roles.get("bos_token", self._tokenizer.roles["eos_token"])

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        add_bos = not string.startswith(self._prefix) if add_special_tokens is None else add_special_tokens
        return [*(self._model.start_ids if add_bos else ()), *self._tokenizer.encode(string, special=True)]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        texts, truncated = [], 0
        for _text, context, continuation in requests:
            self._require_room(len(continuation), "an answer")
            # A context of white space alone has been moved into the continuation.
            ids = (*(context or [self.prefix_token_id]), *continuation)
            texts.append((ids[-self.max_length - 1 :], len(continuation)))
            truncated += len(ids) > self.max_length + 1
        self._warn_truncated(truncated, len(texts))
        results = [(0.0, True)] * len(texts)  # An empty continuation keeps this score.
        scores = likelihoods(self._model, texts, self.batch_size)
        for i, logprob, greedy in tqdm(scores, "Scoring", len(texts), leave=False, disable=None):
            results[i] = logprob, greedy
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for i, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(i)
                context, continuation = make_disjoint_window(window)
                windows.append((None, context, continuation))
        totals = [0.0] * len(requests)
        for i, (logprob, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[i] += logprob
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        answers = [self._answer(*request.args) for request in tqdm(requests, "Generating", leave=False, disable=None)]
        self._warn_truncated(sum(truncated for _, truncated in answers), len(answers))
        return [text for text, _ in answers]

    def _answer(self, prompt: str, settings: dict[str, Any]) -> tuple[str, bool]:
        """Returns the generated text, and whether the prompt was truncated."""
        given: dict[str, Any] = dict(normalize_gen_kwargs(settings))
        until, max_tokens = [x for x in given.pop("until") if x], given.pop("max_gen_toks")
        temperature = given.pop("temperature", 1.0)
        if not given.pop("do_sample"):
            temperature = 0.0
        sampling = {name: given.pop(name, default) for name, default in SAMPLING.items()}
        if given:
            raise UserError(f"the task's generation_kwargs have {', '.join(given)}, which oxjax does not take")
        self._require_room(max_tokens + 1, "a prompt and max_gen_toks")
        whole = self.tok_encode(prompt) or [self.prefix_token_id]
        ids = whole[max_tokens - self.max_length :]
        sampling |= {"temperature": temperature, "seed": random.getrandbits(32)}  # lm-eval has seeded `random`.
        request = Request(self._model, ids, build(Sampler, sampling | {"max_tokens": max_tokens, "stop": until}))
        text = "".join(update.text for update in run_request(self._model, request))
        text = text.removeprefix(" ") if self._tokenizer.adds_space else text
        return postprocess_generated_text(text, until, None), len(ids) < len(whole)

    def _require_room(self, tokens: int, what: str) -> None:
        if tokens > self.max_length:
            raise UserError(f"the model sees {self.max_length} tokens, and {what} can take {tokens}: raise --seq-len")

    def _warn_truncated(self, truncated: int, total: int) -> None:
        if truncated:
            log.warning(
                "%d of %d texts are truncated from the left to %d tokens (--seq-len)", truncated, total, self.max_length
            )

"""An oxjax model as lm-eval sees one. Texts are tokenised and cut just as its transformers backend does.

The log-probabilities of many short continuations. Texts are packed into rows of a few lengths, as documents.
"""

import bisect
import dataclasses
import functools
import logging
import random
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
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
from oxjax.model.decoder import Model
from oxjax.model.params import Params
from oxjax.model.trained import TrainedModel

SHORTEST_ROW = 256  # Longer rows are powers of two, and each length is one program.
BATCH_TOKENS = 2048
PIECE = 128  # Positions whose logits exist at once.
Ids = tuple[int, ...]


def likelihoods(
    model: TrainedModel, texts: Sequence[tuple[Ids, int]], batch_size: int | None
) -> Iterator[tuple[int, float, bool]]:
    """Of the last so many tokens of each text: its index, their log-probability, and whether all are the likeliest."""
    readers: dict[Ids, list[int]] = {}  # Choices of one token each have the same input, which is read once.
    for i, (ids, _) in enumerate(texts):
        readers.setdefault(ids[:-1], []).append(i)
    for rows, shape in _batches(list(readers), batch_size):
        tokens, segments = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        scored: list[tuple[int, int, int]] = []  # The text, the place in the batch, and the token that follows there.
        for r, row in enumerate(rows):
            end = 0
            for segment, inputs in enumerate(row, 1):
                start, end = end, end + len(inputs)
                tokens[r, start:end], segments[r, start:end] = inputs, segment
                for i in readers[inputs]:
                    ids, count = texts[i]
                    scored += [(i, r * shape[1] + end - back, ids[-back]) for back in range(1, count + 1)]
        if not scored:
            continue
        hidden = _hidden(model.model, model.params, tokens, segments)
        owners, places, targets = np.array(scored, np.int32).T
        pieces = (np.pad(x, (0, -len(x) % PIECE)).reshape(-1, PIECE) for x in (places, targets))
        results = [_scores(model.model, model.params, hidden, *piece) for piece in zip(*pieces, strict=True)]
        log_p, greedy = (np.concatenate(x)[: len(owners)] for x in zip(*results, strict=True))
        for i in np.unique(owners):
            yield int(i), float(log_p[owners == i].sum(dtype=np.float64)), bool(greedy[owners == i].all())


def _batches(inputs: list[Ids], batch_size: int | None) -> Iterator[tuple[list[list[Ids]], tuple[int, int]]]:
    """The longest first, so that a lack of memory shows at once."""
    inputs.sort(key=len)
    while inputs:
        length = max(SHORTEST_ROW, 1 << (len(inputs[-1]) - 1).bit_length())
        rows: list[list[Ids]] = [[] for _ in range(batch_size or max(1, BATCH_TOKENS // length))]
        for row in rows:
            room = length
            while fitting := bisect.bisect_right(inputs, room, key=len):  # The longest that still fits.
                row.append(inputs.pop(fitting - 1))
                room -= len(row[-1])
        yield rows, (len(rows), length)


@functools.partial(jax.jit, static_argnums=0)
def _hidden(model: Model, params: Params, tokens: Int[Array, "B T"], segments: Int[Array, "B T"]) -> Array:
    return model(params, tokens[..., None], segments).hidden.reshape(tokens.size, -1)


@functools.partial(jax.jit, static_argnums=0)
def _scores(
    model: Model, params: Params, hidden: Float[Array, "N D"], places: Int[Array, " P"], targets: Int[Array, " P"]
) -> tuple[Array, Array]:
    logits = model.logits(params, hidden[None, places])[0]
    return jax.nn.log_softmax(logits)[jnp.arange(len(targets)), targets], logits.argmax(-1) == targets


SAMPLING: dict[str, Any] = {"top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}  # As in transformers.
log = logging.getLogger(__name__)


class Adapter(TemplateLM):
    def __init__(self, model: TrainedModel, max_length: int, batch_size: int | None = None) -> None:
        super().__init__()
        # `max_length` takes the place of the declared context.
        self._model, self._tokenizer = dataclasses.replace(model, context=None), model.require_tokenizer()
        self.max_length, self.batch_size = max_length, batch_size
        # Whether transformers reads the name of a special token as that token. oxjax's tokenizers tell it not to.
        self._special = model.foreign or self._tokenizer.chat_template is not None

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.codec.special[self._prefix]

    @property
    def _prefix(self) -> str:
        """What a text with no context follows."""
        return self._tokenizer.roles.get("bos_token", self._tokenizer.roles["eos_token"])

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        begin = not string.startswith(self._prefix) if add_special_tokens is None else add_special_tokens
        return [*(self._model.start_ids if begin else ()), *self._tokenizer.encode(string, self._special)]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        texts, cut = [], 0
        for _text, context, continuation in requests:
            self._require_room(len(continuation), "an answer")
            # A context of white space alone has been moved into the continuation.
            ids = (*(context or [self.prefix_token_id]), *continuation)
            texts.append((ids[-self.max_length - 1 :], len(continuation)))
            cut += len(ids) > self.max_length + 1
        self._report_cut(cut, len(texts))
        results = [(0.0, True)] * len(texts)  # That of an empty continuation.
        scores = likelihoods(self._model, texts, self.batch_size)
        for i, log_p, greedy in tqdm(scores, "Scoring", len(texts), leave=False, disable=None):
            results[i] = log_p, greedy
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
        for i, (log_p, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[i] += log_p
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        answers = [self._answer(*request.args) for request in tqdm(requests, "Generating", leave=False, disable=None)]
        self._report_cut(sum(cut for _, cut in answers), len(answers))
        return [text for text, _ in answers]

    def _answer(self, prompt: str, settings: dict[str, Any]) -> tuple[str, bool]:
        """And whether the prompt was cut."""
        given: dict[str, Any] = dict(normalize_gen_kwargs(settings))
        until, max_tokens = [x for x in given.pop("until") if x], given.pop("max_gen_toks")
        temperature = given.pop("temperature", 1.0) * bool(given.pop("do_sample"))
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

    def _report_cut(self, cut: int, total: int) -> None:
        if cut:
            log.warning("%d of %d texts lose their start to fit in %d tokens (--seq-len)", cut, total, self.max_length)

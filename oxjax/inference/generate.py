"""`generate` and `stream`. The same engine serves the command line, training's samples and the server."""

from collections.abc import Iterator, Sequence
from typing import Any

from oxjax.config.fields import build
from oxjax.errors import UserError
from oxjax.inference.engine import run_request, run_requests
from oxjax.inference.request import Request
from oxjax.inference.sampling import Sampler
from oxjax.model.trained import TrainedModel, require_model
from oxjax.tokenizer.chat import Messages, chat_ids


def generate(
    model: TrainedModel,
    prompt: str | Messages | Sequence[str | Messages],
    *,
    max_tokens: int = Sampler.max_tokens,
    temperature: float = Sampler.temperature,
    top_k: int = Sampler.top_k,
    top_p: float = Sampler.top_p,
    min_p: float = Sampler.min_p,
    repetition_penalty: float = Sampler.repetition_penalty,
    frequency_penalty: float = Sampler.frequency_penalty,
    presence_penalty: float = Sampler.presence_penalty,
    stop: str | Sequence[str] | None = None,
    seed: int | None = None,
) -> Any:
    """Returns the continuation of a text, or the answer to a list of messages, each with a "role" and a "content".

    A list of texts or of conversations is decoded as one batch, and gives a list of strings. Each text ends before EOS
    or the first of `stop`.
    """
    settings = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "frequency_penalty": frequency_penalty,
        "presence_penalty": presence_penalty,
        "stop": stop,
        "seed": seed,
    }
    prompts: Any = prompt if _is_batch(prompt) else [prompt]
    requests = [_request(model, one, settings) for one in prompts]
    texts = dict.fromkeys(requests, "")
    for request, update in run_requests(model, requests):
        texts[request] += update.text
    return list(texts.values()) if _is_batch(prompt) else texts[requests[0]]


def stream(model: TrainedModel, prompt: str | Messages, **settings: Any) -> Iterator[str]:
    """Yields the text that `generate` returns for one prompt, in pieces as it is decoded."""
    if _is_batch(prompt):
        raise UserError("stream takes one text or one conversation: give a list of prompts to generate")
    request = _request(model, prompt, settings)
    return (update.text for update in run_request(model, request) if update.text)


def _is_batch(prompt: object) -> bool:
    """A list that holds a message is one conversation."""
    if isinstance(prompt, str) or not isinstance(prompt, Sequence):
        return False
    return len(prompt) > 0 and all(isinstance(item, Sequence) for item in prompt)


def _request(model: TrainedModel, prompt: str | Messages, settings: dict[str, Any]) -> Request:
    require_model(model)
    stop = settings.get("stop")
    sampler = build(Sampler, settings | {"stop": [stop] if isinstance(stop, str) else stop or ()})
    return Request(model, encode_prompt(model, prompt), sampler)


def encode_prompt(model: TrainedModel, prompt: str | Messages) -> list[int]:
    if isinstance(prompt, str):
        return model.prompt_ids(prompt)
    return chat_ids(model.require_tokenizer(), prompt)

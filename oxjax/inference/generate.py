"""`generate` and `stream`. The same engine serves the command line, training's samples and the server."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from oxjax.config.fields import Count, Natural, build, convert
from oxjax.errors import UserError
from oxjax.inference.engine import run_request, run_requests
from oxjax.inference.request import Request
from oxjax.inference.sampling import Sampler
from oxjax.model.trained import TrainedModel, require_model
from oxjax.tokenizer.chat import Messages, chat_ids

log = logging.getLogger(__name__)


def generate(
    model: TrainedModel,
    prompt: str | Messages | Sequence[str | Messages],
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    frequency_penalty: float = Sampler.frequency_penalty,
    presence_penalty: float = Sampler.presence_penalty,
    stop: str | Sequence[str] | None = None,
    seed: int | None = None,
    context: int | None = None,
) -> Any:
    """Returns the continuation of a text, or the answer to a list of messages, each with a "role" and a "content".

    A list of texts or of conversations is decoded as one batch, and gives a list of strings. Each text ends before EOS
    or the first of `stop`. A setting that is None is the model's own, or else oxjax's default. `context` replaces the
    model's context length.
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
        "context": context,
    }
    prompts: Any = prompt if _is_batch(prompt) else [prompt]
    requests = [make_request(model, one, settings) for one in prompts]
    texts = dict.fromkeys(requests, "")
    for request, update in run_requests(model, requests):
        texts[request] += update.text
    return list(texts.values()) if _is_batch(prompt) else texts[requests[0]]


def stream(model: TrainedModel, prompt: str | Messages, **settings: Any) -> Iterator[str]:
    """Yields the text that `generate` returns for one prompt, in pieces as it is decoded."""
    if _is_batch(prompt):
        raise UserError("stream takes one text or one conversation: give a list of prompts to generate")
    request = make_request(model, prompt, settings)
    return (update.text for update in run_request(model, request) if update.text)


def _is_batch(prompt: object) -> bool:
    """A list that holds a message is one conversation."""
    if isinstance(prompt, str) or not isinstance(prompt, Sequence):
        return False
    return len(prompt) > 0 and all(isinstance(item, Sequence) for item in prompt)


def make_request(model: TrainedModel, prompt: str | Messages, settings: dict[str, Any], **options: Any) -> Request:
    require_model(model)
    given = {name: x for name, x in settings.items() if x is not None}
    if "context" in given:
        model = dataclasses.replace(model, context=convert(Count, given.pop("context"), "context"))
    ids = encode_prompt(model, prompt)
    sampler = sampler_for(model, given, len(ids), is_chat=not isinstance(prompt, str))
    room = model.context_length - len(ids)
    if not model.context and 0 < room < sampler.max_tokens:  # A length that was declared or asked for refuses this.
        log.warning("The model's context leaves room for %d tokens, not %d (--context)", room, sampler.max_tokens)
        sampler = dataclasses.replace(sampler, max_tokens=room)
    return Request(model, ids, sampler, **options)


def sampler_for(model: TrainedModel, given: dict[str, Any], prompt_tokens: int, is_chat: bool) -> Sampler:
    """Completes the `given` settings with the model's own. By default a chat runs to its end or the context's."""
    source = "generation_config.json's "
    own = {name: x for name, x in model.sampling.items() if hasattr(Sampler, name) and name not in given}
    build(Sampler, own, source)  # So that a mistake in the file is not blamed on the caller.
    most = max(1, model.context_length - prompt_tokens)
    most = min(most, convert(Natural, model.sampling.get("max_new_tokens", most), f"{source}max_new_tokens"))
    stop = given.get("stop")
    defaults = {"max_tokens": most if is_chat else min(most, Sampler.max_tokens)}
    return build(Sampler, defaults | own | given | {"stop": [stop] if isinstance(stop, str) else stop or ()})


def encode_prompt(model: TrainedModel, prompt: str | Messages) -> list[int]:
    if isinstance(prompt, str):
        return model.prompt_ids(prompt)
    return chat_ids(model.require_tokenizer(), prompt)

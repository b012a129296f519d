"""Text from a model. One engine serves `generate`, the command line, training's samples and the server."""

from collections.abc import Iterator, Sequence
from typing import Any

from oxjax.config.fields import build
from oxjax.inference.engine import run_request
from oxjax.inference.request import Request
from oxjax.inference.sampling import Sampler
from oxjax.model.trained import TrainedModel, require_model
from oxjax.tokenizer.chat import Messages, chat_ids


def generate(
    model: TrainedModel,
    prompt: str | Messages,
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
) -> str:
    """The continuation of a text, or the answer to a list of messages, each with a "role" and a "content".

    It ends before the end-of-text token or the first of `stop`.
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
    return "".join(stream(model, prompt, **settings))


def stream(model: TrainedModel, prompt: str | Messages, **settings: Any) -> Iterator[str]:
    """What `generate` gives for the same arguments, in pieces as it is written."""
    require_model(model)
    stop = settings.get("stop")
    settings["stop"] = [stop] if isinstance(stop, str) else stop or ()
    request = Request(model, encode_prompt(model, prompt), build(Sampler, settings))
    return (update.text for update in run_request(model, request) if update.text)


def encode_prompt(model: TrainedModel, prompt: str | Messages) -> list[int]:
    if isinstance(prompt, str):
        return model.prompt_ids(prompt)
    return chat_ids(model.require_tokenizer(), prompt, model.start_ids)

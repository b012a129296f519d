"""What a request may say. A field is honoured, or cannot change the result, or is refused."""

import dataclasses
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
import pydantic_core
from pydantic import AliasChoices, Field

from oxjax.config.values import build
from oxjax.generation.sampling import Sampler
from oxjax.serving.refusal import RefusalError

# Of OpenAI's interface: fields that say nothing about the text, and those of which only the default is offered.
HARMLESS = {"model", "user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls", "annotations"}
HARMLESS |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "include_obfuscation"}
DEFAULT_ONLY: dict[str, list[Any]] = {
    "best_of": [1],
    "suffix": [""],
    "store": [False],
    "tools": [[]],
    "tool_calls": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
}
T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]  # Or a long list would get an error for each item.
Top = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Id = Annotated[str, Field(pattern="^[0-9]{1,9}$")]


class Body(pydantic.BaseModel, strict=True, extra="forbid", allow_inf_nan=False):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {k: x for k, x in fields.items() if k not in HARMLESS and x not in (None, *DEFAULT_ONLY.get(k, ()))}

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:  # This parser refuses NaN, lone surrogates and deep nesting, all of which Python's lets through.
            fields = pydantic_core.from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            raise RefusalError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise RefusalError(400, "the body must be a JSON object")
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            problem = max(error.errors(include_url=False), key=lambda problem: len(problem["loc"]))
        # pydantic also names the alternatives of a union, such as `list[int]`.
        param = ".".join(str(x) for x in problem["loc"] if x not in ("str", "constrained-str") and "[" not in str(x))
        cause = "it is not supported: leave it out" if problem["type"] == "extra_forbidden" else problem["msg"]
        for name, field in cls.model_fields.items():
            if param in getattr(field.validation_alias, "choices", ()) and problem["type"] == "extra_forbidden":
                cause = f"it is another name for {name}: send only one of them"
        raise RefusalError(400, f"{param}: {cause}", param=param)


class StreamOptions(Body):
    include_usage: bool = False


class Generation(Body):
    """`Sampler` has the defaults and ranges of its own fields."""

    max_tokens: int | None = Field(None, validation_alias=AliasChoices("max_tokens", "max_completion_tokens"))
    temperature: float | None = Field(None, le=2)
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    stop: Stop | Annotated[List[Stop], Field(max_length=16)] = []
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: dict[Id, Annotated[float, Field(ge=-100, le=100)]] = {}
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampler(self, room: int) -> Sampler:
        """Left unsaid, `max_tokens` gives way to the `room` that the context has left."""
        given = self.model_dump(include={field.name for field in dataclasses.fields(Sampler)}, exclude_none=True)
        given["stop"] = [self.stop] if isinstance(self.stop, str) else self.stop
        sampler = build(Sampler, {"max_tokens": max(1, min(Sampler.max_tokens, room))} | given | {"seed": None})
        return dataclasses.replace(sampler, seed=None if self.seed is None else self.seed % 2**64)


class Completion(Generation):
    prompt: str | List[str] | List[int] | List[List[int]]
    echo: bool = False
    logprobs: Top | None = None

    @property
    def prompts(self) -> list[Any]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if single else list(self.prompt)


class Part(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | List[Part]
    name: str | None = None

    def plain(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class Chat(Generation):
    messages: List[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Top = 0


class Tokenize(Body):
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    messages: List[Message] | None = None


class Detokenize(Body):
    tokens: List[int]

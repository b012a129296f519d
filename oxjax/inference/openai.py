"""OpenAI's protocol: the bodies of requests, replies and errors.

A field of a request is honoured, or cannot change the result, or is refused. A whole reply is a gathered stream.
"""

import abc
import dataclasses
import itertools
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic
import pydantic_core
from fastapi.responses import JSONResponse
from pydantic import AliasChoices, Field

from oxjax.inference.request import Detokenizer, Request, Update
from oxjax.inference.sampling import Sampler, TokenScore
from oxjax.tokenizer import Tokenizer
from oxjax.tokenizer.chat import chat_ids

KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
MAX_MESSAGE = 400  # A message may quote the request.
# These fields of OpenAI's cannot change the text. Of those in DEFAULT_ONLY, only the default is supported.
HARMLESS = {"model", "user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls", "annotations"}
HARMLESS |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "include_obfuscation"}
HARMLESS |= {"request_id", "cache_salt", "cache_prompt"}  # vLLM's and llama.cpp's.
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
    "use_beam_search": [False],
    "length_penalty": [1],
    "bad_words": [[]],
    "priority": [0],
    "continue_final_message": [False],
    "return_token_ids": [False],
}
T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]  # Or a long list would get an error for each item.
Top = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Id = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
Json = dict[str, Any]
Updates = AsyncIterator[tuple[int, Update]]


class APIError(Exception):
    """An HTTP status other than 200, with OpenAI's error object."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = KINDS.get(status, "invalid_request_error")
        error = {"message": message[:MAX_MESSAGE], "type": kind, "param": param and param[:MAX_MESSAGE], "code": code}
        self.body: dict[str, Any] = {"error": error}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, HEADERS.get(self.status))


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
            raise APIError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise APIError(400, "the body must be a JSON object")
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
        raise APIError(400, f"{param}: {cause}", param=param)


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
    stop_token_ids: List[int] | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    logit_bias: dict[Id, Annotated[float, Field(ge=-100, le=100)]] = {}
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(self) -> Json:
        """Returns the fields of `Sampler` that the request gives."""
        given = self.model_dump(include={field.name for field in dataclasses.fields(Sampler)}, exclude_none=True)
        return given if self.seed is None else given | {"seed": self.seed % 2**64}


class Completion(Generation):
    prompt: str | List[str] | List[int] | List[List[int]]
    add_special_tokens: bool = True  # Whether a text gets the tokenizer's BOS.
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


class Templated(Body):
    add_generation_prompt: bool = True
    chat_template_kwargs: Json = {}

    def chat_ids(self, tokenizer: Tokenizer, messages: list[Message]) -> list[int]:
        plain, variables = [message.plain() for message in messages], self.chat_template_kwargs
        return chat_ids(tokenizer, plain, add_generation_prompt=self.add_generation_prompt, variables=variables)


class Chat(Generation, Templated):
    messages: List[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Top = 0


class Tokenize(Templated):
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    messages: List[Message] | None = None
    add_special_tokens: bool = True


class Detokenize(Body):
    tokens: List[int]


class Reply(abc.ABC):
    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # The `object` of a whole reply, and of a streamed chunk.

    def __init__(self, name: str, tokenizer: Tokenizer, requests: list[Request], n: int) -> None:
        self.tokenizer, self.requests, self.n = tokenizer, requests, n
        self.head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        self.started: set[int] = set()

    async def whole(self, updates: Updates) -> Json:
        gathered: list[list[Update]] = [[] for _ in self.requests]
        async for index, update in updates:
            gathered[index].append(update)
        joined = (
            Update("".join(u.text for u in some), [score for u in some for score in u.scores], some[-1].finish)
            for some in gathered
        )
        choices = [self._choice(index, update, streamed=False) for index, update in enumerate(joined)]
        return self.head | {"object": self.objects[0], "choices": choices, "usage": self._usage()}

    async def events(self, updates: Updates, with_usage: bool) -> AsyncIterator[str]:
        head = self.head | {"object": self.objects[1]} | ({"usage": None} if with_usage else {})

        def chunk(index: int, update: Update) -> str:
            return _event(head | {"choices": [self._choice(index, update, streamed=True)]})

        try:
            async for index, update in updates:
                if update.text or update.scores or index not in self.started:
                    yield chunk(index, update._replace(finish=None))
                if update.finish:
                    yield chunk(index, Update("", [], update.finish))
        except APIError as error:  # The status has gone out already.
            yield _event(error.body)
            return
        if with_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, index: int, update: Update, streamed: bool) -> Json:
        scored = self.requests[index].top is not None
        choice = {"index": index, **self._text(index, update.text, streamed), "finish_reason": update.finish}
        self.started.add(index)
        return choice | {"logprobs": self._logprobs(index, update.scores) if scored else None}

    def _usage(self) -> Json:
        prompt = sum(len(request.prompt) for request in self.requests[:: self.n])
        completion = sum(len(request.answer) for request in self.requests)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _token_text(self, token: int) -> str:
        try:
            return self.tokenizer.spellings[token].decode()
        except UnicodeDecodeError:  # Part of a character.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.tokenizer.spellings[token])

    @abc.abstractmethod
    def _text(self, index: int, text: str, streamed: bool) -> Json: ...

    @abc.abstractmethod
    def _logprobs(self, index: int, scores: list[TokenScore]) -> Json: ...


class CompletionReply(Reply):
    prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, name: str, tokenizer: Tokenizer, requests: list[Request], body: Completion) -> None:
        super().__init__(name, tokenizer, requests, body.n)
        prompts = [x if isinstance(x, str) else tokenizer.decode(x) for x in body.prompts]
        self.echoes = [prompt if body.echo else "" for prompt in prompts]
        # An offset counts characters from the start of the prompt, where the tokenizer may have put a space.
        start = -1 if tokenizer.adds_space else 0
        self.offsets = [start if body.echo else len(prompt) for prompt in prompts for _ in range(body.n)]
        self.detokenizers = [Detokenizer(tokenizer) for _ in requests]
        # Whether the text spells each scored token if it is special. An echoed text does, but for the BOS it was given.
        self.spelt = []
        for request in requests:
            added = len(tokenizer.start_ids) if body.add_special_tokens else 0
            echoed = [i >= added and isinstance(body.prompts[0], str) for i in range(len(request.prompt)) if body.echo]
            self.spelt.append(itertools.chain(echoed, itertools.repeat(not request.sampler.skip_special_tokens)))

    def _text(self, index: int, text: str, streamed: bool) -> Json:
        return {"text": text if index in self.started else self.echoes[index // self.n] + text}

    def _logprobs(self, index: int, scores: list[TokenScore]) -> Json:
        def top(score: TokenScore) -> Json | None:
            if score.logprob is None:
                return None
            return {self._token_text(token): logprob for token, logprob in (*score.top, (score.id, score.logprob))}

        offsets = []
        for score in scores:
            offsets.append(max(0, self.offsets[index]))
            self.offsets[index] += len(self.detokenizers[index].add(score.id, special=next(self.spelt[index])))
        return {
            "tokens": [self._token_text(score.id) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": list(map(top, scores)),
            "text_offset": offsets,
        }


class ChatReply(Reply):
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _text(self, index: int, text: str, streamed: bool) -> Json:
        if index in self.started:
            return {"delta": {"content": text} if text else {}}
        return {"delta" if streamed else "message": {"role": "assistant", "content": text}}

    def _logprobs(self, index: int, scores: list[TokenScore]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            return {
                "token": self._token_text(token),
                "logprob": logprob,
                "bytes": list(self.tokenizer.spellings[token]),
            }

        return {"content": [entry(s.id, s.logprob) | {"top_logprobs": [entry(*x) for x in s.top]} for s in scores]}


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"  # In ASCII, since some clients end a line at U+2028.

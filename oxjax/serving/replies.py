"""The engine's updates in OpenAI's shapes. A whole reply is a stream that has been gathered."""

import abc
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any, ClassVar

from oxjax.generation.request import Request, Update
from oxjax.generation.sampling import Scored
from oxjax.generation.transcript import Transcript
from oxjax.serving.refusal import RefusalError
from oxjax.tokenizer import Tokenizer

Json = dict[str, Any]
Updates = AsyncIterator[tuple[int, Update]]


class Reply(abc.ABC):
    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # Of a whole reply, and of a chunk.

    def __init__(self, name: str, tokenizer: Tokenizer, requests: list[Request], n: int) -> None:
        self.tokenizer, self.requests, self.n = tokenizer, requests, n
        self.head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        self.begun: set[int] = set()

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
        try:
            async for index, update in updates:
                if update.text or update.scores or index not in self.begun:
                    yield _event(head | {"choices": [self._choice(index, update._replace(finish=None), streamed=True)]})
                if update.finish:
                    yield _event(
                        head | {"choices": [self._choice(index, Update("", [], update.finish), streamed=True)]}
                    )
        except RefusalError as refusal:  # The status has gone out already.
            yield _event(refusal.body)
            return
        if with_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, index: int, update: Update, streamed: bool) -> Json:
        scored = self.requests[index].top is not None
        choice = {"index": index, **self._text(index, update.text, streamed), "finish_reason": update.finish}
        self.begun.add(index)
        return choice | {"logprobs": self._logprobs(index, update.scores) if scored else None}

    def _usage(self) -> Json:
        read, written = sum(len(r.prompt) for r in self.requests[:: self.n]), sum(len(r.answer) for r in self.requests)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _spelt(self, token: int) -> str:
        try:
            return self.tokenizer.spellings[token].decode()
        except UnicodeDecodeError:  # Part of a character.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.tokenizer.spellings[token])

    @abc.abstractmethod
    def _text(self, index: int, text: str, streamed: bool) -> Json: ...

    @abc.abstractmethod
    def _logprobs(self, index: int, scores: list[Scored]) -> Json: ...


class CompletionReply(Reply):
    prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(
        self, name: str, tokenizer: Tokenizer, requests: list[Request], n: int, prompts: list[str], echo: bool
    ) -> None:
        super().__init__(name, tokenizer, requests, n)
        self.echoes = [prompt * echo for prompt in prompts]
        # An offset counts characters from the start of the prompt, where the tokenizer may have put a space.
        self.offsets = [-tokenizer.adds_space if echo else len(prompt) for prompt in prompts for _ in range(n)]
        self.transcripts = [Transcript(tokenizer) for _ in requests]

    def _text(self, index: int, text: str, streamed: bool) -> Json:
        return {"text": text if index in self.begun else self.echoes[index // self.n] + text}

    def _logprobs(self, index: int, scores: list[Scored]) -> Json:
        def top(score: Scored) -> Json | None:
            if score.logprob is None:
                return None
            return {self._spelt(token): logprob for token, logprob in (*score.top, (score.id, score.logprob))}

        offsets = []
        for score in scores:
            offsets.append(max(0, self.offsets[index]))
            self.offsets[index] += len(self.transcripts[index].add(score.id))
        return {
            "tokens": [self._spelt(score.id) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": list(map(top, scores)),
            "text_offset": offsets,
        }


class ChatReply(Reply):
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _text(self, index: int, text: str, streamed: bool) -> Json:
        if index in self.begun:
            return {"delta": {"content": text} if text else {}}
        return {"delta" if streamed else "message": {"role": "assistant", "content": text}}

    def _logprobs(self, index: int, scores: list[Scored]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            return {"token": self._spelt(token), "logprob": logprob, "bytes": list(self.tokenizer.spellings[token])}

        return {"content": [entry(s.id, s.logprob) | {"top_logprobs": [entry(*x) for x in s.top]} for s in scores]}


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"  # In ASCII, since some clients end a line at U+2028.

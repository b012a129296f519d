"""The routes. Parsing and tokenizing run on other threads, so that a large request holds up no stream."""

import asyncio
import hmac
import time
from dataclasses import dataclass, field
from typing import Any

import fastapi
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from oxjax.errors import UserError
from oxjax.generation import ids_of
from oxjax.generation.request import Request, TooLongError, require_known
from oxjax.serving import bodies
from oxjax.serving.refusal import RefusalError
from oxjax.serving.replies import ChatReply, CompletionReply, Json, Reply
from oxjax.serving.worker import Job, Worker
from oxjax.tokenizer import Tokenizer
from oxjax.trained import TrainedModel

BODY_SECONDS = 30


@dataclass
class Service:
    name: str
    model: TrainedModel
    tokenizer: Tokenizer
    worker: Worker
    max_body: int
    api_key: str | None = field(repr=False)
    created: int = field(default_factory=lambda: int(time.time()))
    watchers: set[asyncio.Task[None]] = field(default_factory=set)  # The event loop holds its tasks only weakly.

    def app(self) -> fastapi.FastAPI:
        app = fastapi.FastAPI(openapi_url=None, redirect_slashes=False)
        for kind in (RefusalError, UserError, HTTPException, Exception):
            app.add_exception_handler(kind, _refuse)
        app.add_api_route("/health", self.health, methods=["GET", "HEAD"])
        for method, path, endpoint in (
            ("GET", "/v1/models", self.models),
            ("GET", "/v1/models/{name:path}", self.one_model),
            ("POST", "/v1/completions", self.complete),
            ("POST", "/v1/chat/completions", self.chat),
            ("POST", "/tokenize", self.tokenize),
            ("POST", "/detokenize", self.detokenize),
        ):
            app.add_api_route(path, endpoint, methods=[method], dependencies=[fastapi.Depends(self.authorise)])
        return app

    async def authorise(self, http: fastapi.Request) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        offered = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if self.api_key and not hmac.compare_digest(offered, self.api_key.encode()):
            raise RefusalError(401, "give the server's API key as `Authorization: Bearer KEY`", code="invalid_api_key")

    async def health(self) -> Response:
        self.worker.require_room(0)
        return JSONResponse({"status": "ok"})

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card()]})

    async def one_model(self, name: str) -> Response:
        if name != self.name:
            raise RefusalError(404, f"the only model here is {self.name}", code="model_not_found")
        return JSONResponse(self._card())

    async def complete(self, http: fastapi.Request) -> Response:
        def prepare(raw: bytes) -> tuple[bodies.Generation, Reply]:
            body = bodies.Completion.parse(raw)
            self.worker.require_room(len(body.prompts) * body.n)
            ids = [self.model.prompt_ids(x) if isinstance(x, str) else x for x in body.prompts]
            requests = self._requests(body, ids, body.logprobs, score_prompt=body.echo and body.logprobs is not None)
            texts = [x if isinstance(x, str) else self.tokenizer.decode(x) for x in body.prompts]
            return body, CompletionReply(self.name, self.tokenizer, requests, body.n, texts, body.echo)

        return await self._answer(http, *await asyncio.to_thread(prepare, await self._read(http)))

    async def chat(self, http: fastapi.Request) -> Response:
        def prepare(raw: bytes) -> tuple[bodies.Generation, Reply]:
            body = bodies.Chat.parse(raw)
            if body.top_logprobs and not body.logprobs:
                raise RefusalError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
            self.worker.require_room(body.n)
            ids = ids_of(self.model, [message.plain() for message in body.messages])
            requests = self._requests(body, [ids], body.top_logprobs if body.logprobs else None)
            return body, ChatReply(self.name, self.tokenizer, requests, body.n)

        return await self._answer(http, *await asyncio.to_thread(prepare, await self._read(http)))

    async def tokenize(self, http: fastapi.Request) -> Response:
        def work(raw: bytes) -> Response:
            body = bodies.Tokenize.parse(raw)
            if (body.prompt is None) == (body.messages is None):
                raise RefusalError(400, "give either prompt or messages", param="prompt")
            ids = ids_of(self.model, [m.plain() for m in body.messages or ()] if body.prompt is None else body.prompt)
            return JSONResponse({"tokens": ids, "count": len(ids), "max_model_len": self.model.context})

        return await asyncio.to_thread(work, await self._read(http))

    async def detokenize(self, http: fastapi.Request) -> Response:
        def work(raw: bytes) -> Response:
            require_known(ids := bodies.Detokenize.parse(raw).tokens, self.tokenizer.vocab_size)
            return JSONResponse(dict.fromkeys(("prompt", "content"), self.tokenizer.decode(ids)))

        return await asyncio.to_thread(work, await self._read(http))

    def _card(self) -> Json:
        card = {"id": self.name, "object": "model", "created": self.created, "owned_by": "oxjax"}
        return card | {"max_model_len": self.model.context}

    async def _read(self, http: fastapi.Request) -> bytes:
        """A chunked body declares no length, so its bytes are counted as they come."""
        body, declared = bytearray(), int(http.headers.get("content-length", 0))
        try:
            async with asyncio.timeout(BODY_SECONDS):
                chunks = http.stream()
                while max(declared, len(body)) <= self.max_body:
                    if (chunk := await anext(chunks, None)) is None:
                        return bytes(body)
                    body += chunk
        except (TimeoutError, ClientDisconnect):
            raise RefusalError(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
        raise RefusalError(413, f"the body is over the limit of {self.max_body} bytes")

    def _requests(
        self, body: bodies.Generation, prompts: list[list[int]], top: int | None, **more: Any
    ) -> list[Request]:
        bias, context = {int(token): x for token, x in body.logit_bias.items()}, self.worker.engine.slots.capacity
        samplers = [body.sampler(context - len(ids)) for ids in prompts]
        return [
            Request(self.model, ids, sampler, choice=choice, bias=bias, top=top, **more)
            for ids, sampler in zip(prompts, samplers, strict=True)
            for choice in range(body.n)
        ]

    async def _answer(self, http: fastapi.Request, body: bodies.Generation, reply: Reply) -> Response:
        job = self.worker.submit(reply.requests)
        self.watchers.add(watcher := asyncio.create_task(self._watch(http, job)))
        watcher.add_done_callback(self.watchers.discard)
        if not body.stream:
            return JSONResponse(await reply.whole(job.updates()))
        events = reply.events(job.updates(), body.stream_options.include_usage)
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    async def _watch(self, http: fastapi.Request, job: Job) -> None:
        """Frees a job's slots when its client leaves. The end of the response counts as leaving, so this ends."""
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self.worker.end(job, RefusalError(499, "the client has left"))


async def _refuse(http: fastapi.Request, error: Exception) -> Response:
    if isinstance(error, RefusalError):
        return error.response()
    if isinstance(error, UserError):
        code = "context_length_exceeded" if isinstance(error, TooLongError) else None
        return RefusalError(400, str(error), code=code).response()
    if isinstance(error, HTTPException):
        response = RefusalError(error.status_code, error.detail).response()
        response.headers.update(error.headers or {})
        return response
    return RefusalError(500, "the server failed: see its log").response()

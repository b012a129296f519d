"""The HTTP server. `Worker` steps the engine on its own thread, `Service` has the routes, and `Server` runs both.

Parsing and tokenizing run on other threads, so that a large request holds up no stream. The engine compiles before the
first answer, and a signal ends the open requests at once.
"""

import asyncio
import contextlib
import dataclasses
import hmac
import ipaddress
import logging
import re
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import fastapi
import uvicorn
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from oxjax.errors import UserError, first_line
from oxjax.inference import openai
from oxjax.inference.engine import Engine, largest_capacity
from oxjax.inference.generate import sampler_for
from oxjax.inference.openai import APIError, ChatReply, CompletionReply, Json, Reply
from oxjax.inference.request import NOT_FINITE, Request, TooLongError, Update, require_known
from oxjax.inference.server_settings import FIRST_CONTEXT, Settings
from oxjax.model.trained import TrainedModel
from oxjax.tokenizer import Tokenizer

BODY_SECONDS = 30  # The time limit for a request's body to arrive.
GRACE_SECONDS = 5  # The time that clients have to take their last answer when the server stops.
log = logging.getLogger(__name__)


class Job:
    """The sequences of one HTTP request, and the queue that carries their updates to the event loop."""

    def __init__(self, requests: list[Request]) -> None:
        self.index = {request: i for i, request in enumerate(requests)}
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[tuple[int, Update] | APIError] = asyncio.Queue()

    def post(self, item: tuple[int, Update] | APIError) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

    async def updates(self) -> AsyncIterator[tuple[int, Update]]:
        left = len(self.index)
        while left:
            item = await self._queue.get()
            if isinstance(item, APIError):
                raise item
            if item[1].finish:
                left -= 1
            yield item


class Worker:
    def __init__(self, engine: Engine, queue: int) -> None:
        self.engine = engine
        self.limit = engine.slots.count + queue
        self.closed = False
        self._jobs: dict[Request, Job] = {}  # The open requests. Before each step, the engine is synced with them.
        self._changed = threading.Condition()
        self.thread = threading.Thread(target=self._run, name="engine", daemon=True)

    @property
    def load(self) -> int:
        return len(self._jobs)

    def require_room(self, count: int) -> None:
        if self.closed:
            raise APIError(503, "the server is stopping")
        if count > self.limit:
            raise APIError(400, f"the request asks for {count} texts, and the server holds {self.limit}: split it")
        if self.load + count > self.limit:
            raise APIError(429, "the queue is full: try again shortly", code="queue_full")

    def submit(self, requests: list[Request]) -> Job:
        with self._changed:
            self.require_room(len(requests))
            job = Job(requests)
            self._jobs |= dict.fromkeys(requests, job)
            self._changed.notify()
        return job

    def end(self, job: Job, why: APIError) -> None:
        with self._changed:
            removed = [self._jobs.pop(request) for request in job.index if request in self._jobs]
            if removed:
                job.post(why)

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._end_all(APIError(503, "the server is stopping"))
            self._changed.notify()

    def _end_all(self, why: APIError) -> None:
        with self._changed:
            for job in set(self._jobs.values()):
                self.end(job, why)

    def _run(self) -> None:
        try:
            while not self.closed:
                try:
                    self._step()
                except Exception as error:
                    log.warning("A step failed, and with it the requests in hand: %s", first_line(error))
                    self._end_all(APIError(500, "the engine failed: see the server's log"))
                    self.engine.reset()
        finally:
            self.close()

    def _step(self) -> None:
        engine = self.engine
        with self._changed:
            known = {*engine.running, *engine.waiting}
            self._changed.wait_for(lambda: known or self._jobs or self.closed)
            for request in known - self._jobs.keys():
                engine.remove(request)
            for request in self._jobs:
                if request not in known:
                    engine.add(request)
        updates = engine.step()
        with self._changed:
            for request, update in updates:
                if not (job := self._jobs.get(request)):
                    continue
                if update.finish == "error":
                    self.end(job, APIError(500, NOT_FINITE))
                    continue
                if update.finish:
                    del self._jobs[request]
                job.post((job.index[request], update))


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
    rendering: asyncio.Lock = field(default_factory=asyncio.Lock)  # So that slow templates hold only one thread.

    def app(self) -> fastapi.FastAPI:
        app = fastapi.FastAPI(openapi_url=None, redirect_slashes=False)
        for kind in (APIError, UserError, HTTPException, Exception):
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
            raise APIError(401, "give the server's API key as `Authorization: Bearer KEY`", code="invalid_api_key")

    async def health(self) -> Response:
        self.worker.require_room(0)
        return JSONResponse({"status": "ok"})

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card()]})

    async def one_model(self, name: str) -> Response:
        if name != self.name:
            raise APIError(404, f"the only model here is {self.name}", code="model_not_found")
        return JSONResponse(self._card())

    async def complete(self, http: fastapi.Request) -> Response:
        def prepare(raw: bytes) -> tuple[openai.Generation, Reply]:
            body = openai.Completion.parse(raw)
            self.worker.require_room(len(body.prompts) * body.n)
            ids = [self._text_ids(x, body.add_special_tokens) if isinstance(x, str) else x for x in body.prompts]
            requests = self._requests(body, ids, body.logprobs, score_prompt=body.echo and body.logprobs is not None)
            return body, CompletionReply(self.name, self.tokenizer, requests, body)

        return await self._answer(http, *await asyncio.to_thread(prepare, await self._read(http)))

    async def chat(self, http: fastapi.Request) -> Response:
        def prepare(raw: bytes) -> tuple[openai.Generation, Reply]:
            body = openai.Chat.parse(raw)
            if body.top_logprobs and not body.logprobs:
                raise APIError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
            self.worker.require_room(body.n)
            ids = body.chat_ids(self.tokenizer, body.messages)
            requests = self._requests(body, [ids], body.top_logprobs if body.logprobs else None)
            return body, ChatReply(self.name, self.tokenizer, requests, body.n)

        return await self._answer(http, *await self._in_turn(prepare, await self._read(http)))

    async def tokenize(self, http: fastapi.Request) -> Response:
        def work(raw: bytes) -> Response:
            body = openai.Tokenize.parse(raw)
            if (body.prompt is None) == (body.messages is None):
                raise APIError(400, "give either prompt or messages", param="prompt")
            self.worker.require_room(0)
            if body.prompt is None:
                ids = body.chat_ids(self.tokenizer, body.messages or [])
            else:
                ids = self._text_ids(body.prompt, body.add_special_tokens)
            return JSONResponse({"tokens": ids, "count": len(ids), "max_model_len": self.model.context})

        return await self._in_turn(work, await self._read(http))

    async def detokenize(self, http: fastapi.Request) -> Response:
        def work(raw: bytes) -> Response:
            ids = openai.Detokenize.parse(raw).tokens
            require_known(ids, self.tokenizer.vocab_size)
            return JSONResponse(dict.fromkeys(("prompt", "content"), self.tokenizer.decode(ids)))

        return await asyncio.to_thread(work, await self._read(http))

    async def _in_turn(self, work: Callable[[bytes], Any], raw: bytes) -> Any:
        async with self.rendering:
            return await asyncio.to_thread(work, raw)

    def _text_ids(self, text: str, with_bos: bool) -> list[int]:
        return self.model.prompt_ids(text) if with_bos else self.tokenizer.encode(text, special=True)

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
            raise APIError(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
        raise APIError(413, f"the body is over the limit of {self.max_body} bytes")

    def _requests(
        self, body: openai.Generation, prompts: list[list[int]], top: int | None, **more: Any
    ) -> list[Request]:
        bias = {int(token): x for token, x in body.logit_bias.items()}
        samplers = [
            sampler_for(self.model, body.sampling(), len(ids), isinstance(body, openai.Chat)) for ids in prompts
        ]
        return [
            Request(self.model, ids, sampler, choice=choice, bias=bias, top=top, **more)
            for ids, sampler in zip(prompts, samplers, strict=True)
            for choice in range(body.n)
        ]

    async def _answer(self, http: fastapi.Request, body: openai.Generation, reply: Reply) -> Response:
        job = self.worker.submit(reply.requests)
        watcher = asyncio.create_task(self._watch(http, job))
        self.watchers.add(watcher)
        watcher.add_done_callback(self.watchers.discard)
        if not body.stream:
            return JSONResponse(await reply.whole(job.updates()))
        events = reply.events(job.updates(), body.stream_options.include_usage)
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    async def _watch(self, http: fastapi.Request, job: Job) -> None:
        """Frees a job's slots when its client leaves. The end of the response counts as leaving, so this ends."""
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self.worker.end(job, APIError(499, "the client has left"))


async def _refuse(http: fastapi.Request, error: Exception) -> Response:
    if isinstance(error, APIError):
        return error.response()
    if isinstance(error, UserError):
        code = "context_length_exceeded" if isinstance(error, TooLongError) else None
        return APIError(400, str(error), code=code).response()
    if isinstance(error, HTTPException):
        response = APIError(error.status_code, error.detail).response()
        response.headers.update(error.headers or {})
        return response
    return APIError(500, "the server failed: see its log").response()


def guarded(app: ASGIApp, settings: Settings) -> ASGIApp:
    """Keeps web pages out. Any page can make a browser send requests, even to an address that only this machine has."""
    origins = [origin.lower() for origin in settings.allow_origin]
    hosts = {"localhost", *map(str.lower, (settings.host, *settings.allow_host))}
    is_local = _is_loopback(str(socket.getaddrinfo(settings.host, None)[0][4][0]))
    with_cors = CORSMiddleware(app, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin, address = headers.get("origin"), headers.get("host", "localhost").lower()
        host = re.sub(r":\d*$", "", address).strip("[]")
        is_ours = host in hosts or _is_loopback(host)
        answer: ASGIApp = with_cors
        # A page's own name can be made to resolve to this machine. On a network, the server's names are not known.
        if is_local and not is_ours:
            answer = APIError(403, "this Host is not the server's: name it with --allow-host").response()
        elif origin is not None and not {origin, "*"} & {*origins} and not (is_ours and origin == f"http://{address}"):
            answer = APIError(403, "pages of this Origin are not let in: name it with --allow-origin").response()
        await answer(scope, receive, send)

    return guard


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Server(uvicorn.Server):
    def __init__(self, model: TrainedModel, name: str, settings: Settings) -> None:
        tokenizer = model.require_tokenizer()
        context = settings.context or min(
            model.context_length, max(FIRST_CONTEXT, largest_capacity(model, settings.slots))
        )
        model.warn_beyond_context(context)
        if not settings.context and context < model.context_length:
            log.info("Memory allows %d of the model's %d tokens (--slots, --context)", context, model.context_length)
        log.info("Compiling for %d slots of %d tokens", settings.slots, context)
        try:
            engine = Engine(model, settings.slots, settings.context or min(context, FIRST_CONTEXT))
            engine.max_capacity = context
            engine.compile()
        except RuntimeError as error:
            raise UserError(f"the engine cannot start ({first_line(error)}): lower --slots or --context") from None
        limited = dataclasses.replace(model, context=context)
        self.service = Service(
            name, limited, tokenizer, Worker(engine, settings.queue), settings.max_body, settings.api_key
        )
        config = uvicorn.Config(
            guarded(self.service.app(), settings),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,  # Nothing that a client sends is ever written.
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        self.service.worker.thread.start()
        await super().startup(sockets)
        host, port = sockets[0].getsockname()[:2]
        if not self.service.api_key and not _is_loopback(host):
            log.warning("Whoever can reach %s can use the model: set OXJAX_API_KEY to require a key", host)
        log.info("Serving %s at http://%s:%d/v1", self.service.name, f"[{host}]" if ":" in host else host, port)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self.service.worker.closed

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.service.worker.close()
        await super().shutdown(sockets)
        self.service.worker.thread.join()
        if not self.should_exit:
            raise UserError("the engine failed and could not start again: see the log above")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again at the end, and so make a clean stop look like a failure."""
        self.force_exit, self.should_exit = self.should_exit, True

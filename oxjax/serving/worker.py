"""The thread that steps the engine, and what passes between it and the event loop."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator

from oxjax.errors import first_line
from oxjax.generation.engine import Engine
from oxjax.generation.request import NOT_FINITE, Request, Update
from oxjax.serving.refusal import RefusalError

log = logging.getLogger(__name__)


class Job:
    """The choices of one HTTP request."""

    def __init__(self, requests: list[Request]) -> None:
        self.index = {request: i for i, request in enumerate(requests)}
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[tuple[int, Update] | RefusalError] = asyncio.Queue()

    def post(self, news: tuple[int, Update] | RefusalError) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)

    async def updates(self) -> AsyncIterator[tuple[int, Update]]:
        left = len(self.index)
        while left:
            if isinstance(news := await self._news.get(), RefusalError):
                raise news
            left -= news[1].finish is not None
            yield news


class Worker:
    def __init__(self, engine: Engine, queue: int) -> None:
        self.engine, self.limit, self.closed = engine, engine.slots.count + queue, False
        self._jobs: dict[Request, Job] = {}  # What is wanted. Before each step, the engine is brought into line.
        self._changed = threading.Condition()
        self.thread = threading.Thread(target=self._run, name="engine", daemon=True)

    @property
    def load(self) -> int:
        return len(self._jobs)

    def require_room(self, count: int) -> None:
        if self.closed:
            raise RefusalError(503, "the server is stopping")
        if count > self.limit:
            raise RefusalError(400, f"the request asks for {count} texts, and the server holds {self.limit}: split it")
        if self.load + count > self.limit:
            raise RefusalError(429, "the queue is full: try again shortly", code="queue_full")

    def submit(self, requests: list[Request]) -> Job:
        with self._changed:
            self.require_room(len(requests))
            self._jobs |= dict.fromkeys(requests, job := Job(requests))
            self._changed.notify()
        return job

    def end(self, job: Job, why: RefusalError) -> None:
        with self._changed:
            if [request for request in job.index if self._jobs.pop(request, None)]:
                job.post(why)

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._end_all(RefusalError(503, "the server is stopping"))
            self._changed.notify()

    def _end_all(self, why: RefusalError) -> None:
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
                    self._end_all(RefusalError(500, "the engine failed: see the server's log"))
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
                    self.end(job, RefusalError(500, NOT_FINITE))
                    continue
                if update.finish:
                    del self._jobs[request]
                job.post((job.index[request], update))

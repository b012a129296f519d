"""Starting and stopping: the engine compiles before the first answer, and a signal ends what is in hand at once."""

import dataclasses
import ipaddress
import logging
import socket
from types import FrameType

import uvicorn

from oxjax.errors import UserError, first_line
from oxjax.generation.engine import Engine
from oxjax.serving.routes import Service
from oxjax.serving.settings import DEFAULT_CONTEXT, Settings
from oxjax.serving.worker import Worker
from oxjax.trained import TrainedModel

log = logging.getLogger(__name__)
GRACE_SECONDS = 5  # For clients to take their last answer.


class Server(uvicorn.Server):
    def __init__(self, model: TrainedModel, name: str, settings: Settings) -> None:
        tokenizer = model.require_tokenizer()
        context = settings.context or min(model.context or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
        if model.context and context > model.context:
            raise UserError(f"--context {context} is beyond the {model.context} tokens that the model is made for")
        log.info("Compiling for %d slots of %d tokens", settings.slots, context)
        try:
            engine = Engine(model, settings.slots, context)
            engine.compile()
        except RuntimeError as error:
            raise UserError(f"the engine cannot start ({first_line(error)}): lower --slots or --context") from None
        limited, worker = dataclasses.replace(model, context=context), Worker(engine, settings.queue)
        self.service = Service(name, limited, tokenizer, worker, settings.max_body, settings.api_key)
        config = uvicorn.Config(
            self.service.app(),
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
        if not self.service.api_key and not ipaddress.ip_address(host).is_loopback:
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

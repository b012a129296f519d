"""The server's settings and its socket. Neither needs JAX, so a mistake in them is reported at once."""

import errno
import re
import socket
from dataclasses import dataclass, field
from typing import Annotated

from oxjax.config.fields import Count, Natural, Rule, Text
from oxjax.errors import UserError

FIRST_CONTEXT = 4096  # Without `context`, the KV cache starts with at most this many tokens in a slot.
Origin = Annotated[
    str, Rule(lambda x: bool(re.fullmatch(r"\*|[\w+.-]+://[^/\s*]+", x)), "like https://example.com, or *")
]
HostName = Annotated[str, Rule(lambda x: bool(re.fullmatch(r"[\w.-]+", x)), "a name without a port, like example.com")]


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: Text = "127.0.0.1"
    port: Annotated[int, Rule(lambda n: 0 <= n < 1 << 16, "between 0 and 65535")] = 8080
    slots: Count = 8
    context: Count | None = None
    queue: Natural = 256
    max_body: Count = 1 << 20
    allow_origin: tuple[Origin, ...] = ()
    allow_host: tuple[HostName, ...] = ()
    api_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.api_key is not None and not (self.api_key and all("!" <= letter <= "~" for letter in self.api_key)):
            raise UserError("the API key (--api-key or OXJAX_API_KEY) must be ASCII, not empty, and without spaces")

    def listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server((self.host, self.port), family=family, backlog=2048)
        except (OSError, TypeError) as error:  # The second is for a name that cannot be a host's.
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                raise UserError(f"port {self.port} is in use: stop what has it, or give another --port") from None
            raise UserError(f"cannot listen on {self.host}:{self.port} ({error}): check --host and --port") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each event waits for an acknowledgement.
        return listener

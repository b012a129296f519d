"""An answer other than 200, as OpenAI's error object."""

from typing import Any

from fastapi.responses import JSONResponse

KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
MAX_MESSAGE = 400  # A message may quote the request.


class RefusalError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, kind = status, KINDS.get(status, "invalid_request_error")
        error = {"message": message[:MAX_MESSAGE], "type": kind, "param": param and param[:MAX_MESSAGE], "code": code}
        self.body: dict[str, Any] = {"error": error}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, HEADERS.get(self.status))

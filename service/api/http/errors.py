"""Error responses. Each names its cause, in OpenAI's format unless the route's protocol has another."""

import json
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Scope

from latentserve.service.api.http.request_log import RequestLog
from latentserve.service.engine.errors import RequestError

TYPES_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "unavailable_error",
}
HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    415: {"Accept-Encoding": "identity"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
MAX_MESSAGE = 600  # characters, as a message may quote the user's input


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    """An error in OpenAI's format."""

    error: ErrorDetail


class ApiError(Exception):
    """An error that the client is told of. `param` is the request's field at fault, if one is."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        error_type = TYPES_BY_STATUS.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status = status
        self.message = message[:MAX_MESSAGE]
        self.param = param
        self.reason = code or error_type
        self.headers = dict(HEADERS_BY_STATUS.get(status, {}))
        self.body = {"error": {"message": self.message, "type": error_type, "param": param, "code": code}}

    @classmethod
    def from_request_error(cls, error: RequestError) -> "ApiError":
        return cls(400, str(error), error.field, error.code or "invalid_value")

    def add_to_log(self, log: RequestLog) -> None:
        log.status = self.status
        log.reason = self.reason
        log.param = self.param

    def formatted(self, scope: Scope) -> dict[str, Any]:
        """Return the error as JSON, in the request's `ErrorFormat` if the gateway or a stream has set one."""
        return scope["error_format"](self) if "error_format" in scope else self.body

    def response(self, scope: Scope) -> Response:
        return Response(json.dumps(self.formatted(scope)), self.status, self.headers, "application/json")


ErrorFormat = Callable[[ApiError], dict[str, Any]]


def add_error_handlers(app: FastAPI) -> None:
    """Turn every exception that leaves a route into an `ApiError`'s response."""

    @app.exception_handler(ApiError)
    async def api_error(request: Request, error: ApiError) -> Response:
        return _log_and_respond(request, error)

    @app.exception_handler(RequestError)
    async def bad_request(request: Request, error: RequestError) -> Response:
        return _log_and_respond(request, ApiError.from_request_error(error))

    @app.exception_handler(HTTPException)
    async def bad_route(request: Request, cause: HTTPException) -> Response:
        message = f"{cause.detail}: {request.method} {request.scope['path']}. /docs describes the routes."
        error = ApiError(cause.status_code, message, code="no_such_route")
        error.headers.update(cause.headers or {})
        return _log_and_respond(request, error)

    @app.exception_handler(Exception)
    async def server_bug(request: Request, error: Exception) -> Response:
        return ApiError(500, "The server failed on this request. Its log has the cause.").response(request.scope)


def _log_and_respond(request: Request, error: ApiError) -> Response:
    if log := request.scope.get("log"):  # /health, /ready and /metrics are not logged
        error.add_to_log(log)
    return error.response(request.scope)

"""Every error names its cause. It has OpenAI's shape, unless its route's protocol has another."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Scope

from latentserve.service.api.http.request_log import Record
from latentserve.service.engine.errors import RequestError

TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "unavailable_error",
}
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    415: {"Accept-Encoding": "identity"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
MAX_MESSAGE = 600  # a message may quote the user's input


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.headers = dict(HEADERS.get(status, {}))
        kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status, self.param, self.reason = status, param, code or kind
        self.told = message[:MAX_MESSAGE]
        self.body = {"error": {"message": self.told, "type": kind, "param": param, "code": code}}

    def note_in(self, record: Record) -> None:
        record.status, record.reason, record.param = self.status, self.reason, self.param

    def worded(self, scope: Scope) -> dict[str, Any]:
        """As the request's protocol has errors, at this point of its answer."""
        return scope["wording"](self) if "wording" in scope else self.body

    def response(self, scope: Scope) -> Response:
        return Response(json.dumps(self.worded(scope)), self.status, self.headers, "application/json")


Wording = Callable[[ApiError], dict[str, Any]]


def _path(problem: Mapping[str, Any], body: Any) -> str:
    """A problem's place in the body, such as `messages[0].content`, without the names of unions' branches."""
    path, steps, lacking = "", problem["loc"], problem["type"] == "missing" and problem["input"]
    for index, step in enumerate(steps):
        if index == len(steps) - 2 and isinstance(lacking, dict) and lacking.get("type") == step:
            continue  # a branch's name, though a field may have it too
        if isinstance(body, list) and isinstance(step, int):
            path, body = f"{path}[{step}]", body[step] if step < len(body) else None
        elif isinstance(body, dict) and (step in body or (problem["type"] == "missing" and index == len(steps) - 1)):
            path, body = f"{path}.{step}", body.get(step)
    return path.removeprefix(".")


def _relevance(problem: Mapping[str, Any], body: Any) -> tuple[bool, int, bool]:
    return problem["type"] == "too_long", len(_path(problem, body)), not problem["type"].endswith("_type")


def describe(problems: Sequence[Mapping[str, Any]], body: Any) -> ApiError:
    # Each branch of a union reports a problem. The one that the user meant hit a limit, or got furthest.
    rivals = [problem for problem in problems[:64] if problem["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(rivals, key=lambda rival: _relevance(rival, body))
    path, reason = _path(problem, body)[:MAX_MESSAGE], problem["msg"].removeprefix("Value error, ").rstrip(".")
    if problem["type"] == "extra_forbidden":
        reason = "This field is unknown. /docs lists the fields"
    if problem["type"] == "none_required":
        reason = "This field is not supported. Leave it out"
    if problem["type"] == "union_tag_invalid":
        reason = "The type {tag!a:.80} is not supported. Those that are: {expected_tags}".format(**problem["ctx"])
    if isinstance(cause := problem.get("ctx", {}).get("error"), RequestError):
        return ApiError(400, str(cause), cause.field, cause.code or "invalid_value")
    return ApiError(400, f"{path}: {reason}." if path else f"{reason}.", path or None, problem["type"])


def _refuse(request: Request, error: ApiError) -> Response:
    if record := request.scope.get("record"):  # a probe has none
        error.note_in(record)
    return error.response(request.scope)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(ApiError)
    async def ours(request: Request, error: ApiError) -> Response:
        return _refuse(request, error)

    @app.exception_handler(RequestError)
    async def bad_request(request: Request, error: RequestError) -> Response:
        return _refuse(request, ApiError(400, str(error), error.field, error.code or "invalid_value"))

    @app.exception_handler(HTTPException)
    async def bad_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}. /docs describes the routes."
        refusal = ApiError(error.status_code, message, code="no_such_route")
        refusal.headers.update(error.headers or {})
        return _refuse(request, refusal)

    @app.exception_handler(Exception)
    async def our_bug(request: Request, error: Exception) -> Response:
        return ApiError(500, "The server failed on this request. Its log has the cause.").response(request.scope)

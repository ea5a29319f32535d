"""A route that counts its request as load, and parses the body off the event loop, where FastAPI would do it."""

import json
from collections.abc import Callable, Coroutine
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from latentserve.service.api.http.body import MAX_VALUES, SMALL_BODY, check_structure
from latentserve.service.api.http.errors import ApiError, describe
from latentserve.service.api.http.jobs import Job


class Route(APIRoute):
    """An endpoint's body is its parameter `body`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler, model = super().get_route_handler(), get_type_hints(self.endpoint).get("body")
        if model is None:
            return handler

        async def parse_first(request: Request) -> Response:
            service, job = request.app.state.service, request.scope["job"]
            service.admit(job)
            arguments = model, job, engine.max_model_len if (engine := service.engines.generator) else MAX_VALUES
            body, size = _take(*arguments) if len(job.body) <= SMALL_BODY else await job.prepare(_take, *arguments)
            job.hold(size)
            return await handler(_Parsed(request, body))

        return parse_first


class _Parsed(Request):
    """It hands FastAPI a finished model, which pydantic takes as it is."""

    def __init__(self, request: Request, body: BaseModel) -> None:
        # Every body here is JSON, whatever `curl -d` calls it.
        request.scope["headers"] = [(b"content-type", b"application/json"), *request.scope["headers"]]
        super().__init__(request.scope, request.receive)
        self._model = body

    async def body(self) -> bytes:
        return b"{}"

    async def json(self) -> BaseModel:
        return self._model


def _take(model: type[BaseModel], job: Job, context: int) -> tuple[BaseModel, int]:
    """The parsed body, and about how many more bytes it keeps: a character takes 4, a number 40 and a model 400."""
    data, job.body = job.body, bytearray()
    return _parse(model, data, context), 3 * len(data) + 40 * data.count(b",") + 400 * data.count(b"{")


def _parse(model: type[BaseModel], data: bytearray, context: int) -> BaseModel:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ApiError(400, f"The body cannot be read: {error}.", code="invalid_json") from None
    check_structure(text, context)
    try:
        # The parser holds the GIL, except in hooks that are written in Python.
        given = json.loads(text or "null", parse_int=lambda word: int(word), parse_float=lambda word: float(word))
    except ValueError as error:
        raise ApiError(400, f"The body is not JSON: {error}.", code="invalid_json") from None
    if not isinstance(given, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise describe(error.errors(include_url=False), given) from None

"""What a route function is given: its parsed `body`, its model's `Service`, and the request's `Job`."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, ClassVar, get_type_hints

from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

from latentserve.service.api.core.catalog import Catalog, Task
from latentserve.service.api.core.registry import ModelRegistry
from latentserve.service.api.core.service import Service
from latentserve.service.api.http.body import MAX_VALUES, SMALL_BODY_BYTES, parse_body, parsed_size
from latentserve.service.api.http.jobs import Job


async def _registry(request: Request) -> ModelRegistry:
    return request.app.state.registry


async def _service(request: Request) -> Service:
    """Return the model that `BodyRoute` found or, for a route with no body, the one that `?model=` names."""
    if "service" in request.scope:
        return request.scope["service"]
    registry = await _registry(request)
    return await registry.acquire(await _job(request), request.query_params.get("model"), request.scope["route"].task)


async def _job(request: Request) -> Job:
    return request.scope["job"]


RegistryDep = Annotated[ModelRegistry, Depends(_registry)]
ServiceDep = Annotated[Service, Depends(_service)]
JobDep = Annotated[Job, Depends(_job)]


class BodyRoute(APIRoute):
    """A route that admits its request to the queue, parses the endpoint's parameter `body`, and waits for its model.

    FastAPI would parse a body on the event loop, however large it is. This parses a large one on a thread.
    """

    task: ClassVar[Task | None] = "generation"  # what the model must be for. None takes any.

    def model_name(self, body: BaseModel, catalog: Catalog) -> str | None:
        """Return the name of the model that a body is for, or None for the first that suits the task."""
        return getattr(body, "model", None)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()
        model = get_type_hints(self.endpoint).get("body")
        if model is None:
            return handler

        async def parse_and_handle(request: Request) -> Response:
            registry = await _registry(request)
            job = await _job(request)
            registry.state.admit(job)
            max_model_len = _longest_context(registry.catalog)
            if len(job.body) <= SMALL_BODY_BYTES:
                body, num_bytes = _take_body(job, model, max_model_len)
            else:
                body, num_bytes = await job.prepare(_take_body, job, model, max_model_len)
            job.charge(num_bytes)
            request.scope["service"] = await registry.acquire(job, self.model_name(body, registry.catalog), self.task)
            return await handler(_ParsedRequest(request, body))

        return parse_and_handle


def _longest_context(catalog: Catalog) -> int:
    """Return a bound on a prompt's tokens, for a body that has not been parsed and so may be for any model."""
    engines = [entry.service.engines.generator if entry.is_loaded else None for entry in catalog.entries.values()]
    return max(engine.max_model_len if engine else MAX_VALUES for engine in engines)


def _take_body(job: Job, model: type[BaseModel], max_model_len: int) -> tuple[BaseModel, int]:
    """Parse the job's raw body and drop it. Returns the parsed body, and the memory that parsing added."""
    data = job.body
    job.body = bytearray()
    return parse_body(model, data, max_model_len), parsed_size(data)


class _ParsedRequest(Request):
    """A request whose `json` is a finished model, which FastAPI then passes on without validating it again."""

    def __init__(self, request: Request, body: BaseModel) -> None:
        # Every body here is JSON, whatever `curl -d` calls it.
        request.scope["headers"] = [(b"content-type", b"application/json"), *request.scope["headers"]]
        super().__init__(request.scope, request.receive)
        self._model = body

    async def body(self) -> bytes:
        return b"{}"

    async def json(self) -> BaseModel:
        return self._model

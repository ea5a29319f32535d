"""The FastAPI application: the gateway, the error handlers, and every route."""

import asyncio
from importlib.metadata import version
from typing import Any

from anyio import to_thread
from fastapi import FastAPI
from fastapi.responses import RedirectResponse
from fastapi_offline import FastAPIOffline
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from latentserve.service.api.anthropic import messages
from latentserve.service.api.core.registry import ModelRegistry
from latentserve.service.api.diagnostics.routes import add_diagnostics
from latentserve.service.api.encoders import embeddings, rerank
from latentserve.service.api.gateway import Gateway
from latentserve.service.api.http.errors import ErrorBody, add_error_handlers
from latentserve.service.api.http.routing import Access, Router, RouteTable
from latentserve.service.api.native import generate, infill, probes, score, weights
from latentserve.service.api.openai import chat, completions, models, responses, tokenizer
from latentserve.service.api.openai.response_store import ResponseStore
from latentserve.service.api.pages.routes import add_chat_page

ROUTE_MODULES = (generate, infill, score, chat, completions, responses, messages, embeddings, rerank, models, tokenizer)
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "Bad input (400), a wrong key (401) or model (404), or a limit (429)"},
    "503": {"model": ErrorBody, "description": "Loading, shutting down, or the engine has stopped"},
}
DIAGNOSTICS_LINK = "[The diagnostics page](diagnostics) checks, times and pictures the kernels."

docs_router = Router(Access.PUBLIC)


def create_app(registry: ModelRegistry) -> FastAPI:
    state = registry.state
    app = FastAPIOffline(
        title="latentserve",
        version=version("latentserve"),
        summary="An MLA decoder that gives the same bits every time.",
        description=DIAGNOSTICS_LINK if state.options.diagnostics else "",
        responses=ERROR_RESPONSES,
        redoc_url=None,
        static_url="/docs/static",
    )
    app.state.registry = registry
    app.state.response_store = ResponseStore()
    routes = RouteTable(app, has_keys=bool(state.keys.callers))
    app.add_middleware(Gateway, state=state, routes=routes, error_formats={messages.PATH: messages.format_error})
    add_error_handlers(app)

    for module in ROUTE_MODULES:
        routes.include(module.router)
    if any(options.enable_weight_updates for options in registry.catalog.models.named.values()):
        routes.include(weights.router)
    routes.include(probes.router)
    routes.include(docs_router)
    add_chat_page(routes)
    if state.options.diagnostics:
        add_diagnostics(app, routes)
    routes.check_complete()

    _build_schema_on_a_thread(app)
    return app


@docs_router.get("/docs/", include_in_schema=False)
async def docs_with_slash() -> RedirectResponse:
    return RedirectResponse("../docs")  # relative, so that it keeps a proxy's prefix


def _build_schema_on_a_thread(app: FastAPI) -> None:
    """Have the first request for the OpenAPI schema build it on a thread. FastAPI would on the event loop."""
    route = next(route for route in app.routes if isinstance(route, Route) and route.path == app.openapi_url)
    respond = route.app
    lock = asyncio.Lock()

    async def build_and_respond(scope: Scope, receive: Receive, send: Send) -> None:
        async with lock:
            await to_thread.run_sync(app.openapi)  # FastAPI keeps the result
        await respond(scope, receive, send)

    route.app = build_and_respond

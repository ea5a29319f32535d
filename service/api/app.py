"""The FastAPI application: the gateway, the error handlers, and every route."""

import asyncio
from importlib.metadata import version
from typing import Any

from anyio import to_thread
from fastapi import FastAPI, Security
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from latentserve.service.api.anthropic import messages
from latentserve.service.api.core.registry import ModelRegistry
from latentserve.service.api.diagnostics.routes import add_diagnostics
from latentserve.service.api.encoders import embeddings, rerank
from latentserve.service.api.gateway import DOCS_FILES, Gateway
from latentserve.service.api.http.errors import ErrorBody, add_error_handlers
from latentserve.service.api.native import generate, infill, probes, score, weights
from latentserve.service.api.openai import chat, completions, models, responses, tokenizer
from latentserve.service.api.openai.response_store import ResponseStore
from latentserve.service.api.pages.routes import add_chat_page

ROUTE_MODULES = (generate, infill, score, chat, completions, responses, messages, embeddings, rerank, models, tokenizer)
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "Bad input (400), a wrong key (401) or model (404), a full queue (429)"},
    "503": {"model": ErrorBody, "description": "Loading, shutting down, or the engine has stopped"},
}
DIAGNOSTICS_LINK = "[The diagnostics page](diagnostics) checks, times and pictures the kernels."


def create_app(registry: ModelRegistry) -> FastAPI:
    state = registry.state
    app = FastAPIOffline(
        title="latentserve",
        version=version("latentserve"),
        summary="An MLA decoder that gives the same bits every time.",
        description=DIAGNOSTICS_LINK if state.options.diagnostics else "",
        responses=ERROR_RESPONSES,
        redoc_url=None,
        static_url=DOCS_FILES.rstrip("/"),
    )
    app.state.registry = registry
    app.state.response_store = ResponseStore()
    app.add_middleware(Gateway, state=state, error_formats={messages.PATH: messages.format_error})
    add_error_handlers(app)

    # The gateway checks the key, before it reads the body. This only gives /docs a box for it.
    documented_key = [Security(HTTPBearer(auto_error=False))] if state.options.api_key else []
    for module in ROUTE_MODULES:
        app.include_router(module.router, dependencies=documented_key)
    if any(options.enable_weight_updates for options in registry.catalog.models.named.values()):
        app.include_router(weights.router, dependencies=documented_key)
    app.include_router(probes.router)
    add_chat_page(app)
    if state.options.diagnostics:
        add_diagnostics(app, documented_key)

    _build_schema_on_a_thread(app)

    @app.get("/docs/", include_in_schema=False)
    async def docs_with_slash() -> RedirectResponse:
        return RedirectResponse("../docs")  # relative, so that it keeps a proxy's prefix

    return app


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

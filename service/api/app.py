"""The FastAPI application."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Security
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline

from latentserve.service.api.anthropic import messages
from latentserve.service.api.core.service import Service
from latentserve.service.api.diagnostics.routes import add_diagnostics
from latentserve.service.api.encoders import embeddings, rerank
from latentserve.service.api.gateway import DOCS_FILES, Gateway
from latentserve.service.api.http.errors import ErrorBody, handle_errors
from latentserve.service.api.native import generate, probes, score, weights
from latentserve.service.api.openai import chat, completions, models, responses, tokenizer
from latentserve.service.api.openai.response_store import ResponseStore

ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "Bad input (400), a wrong key (401) or model (404), a full queue (429)"},
    "503": {"model": ErrorBody, "description": "Loading, shutting down, or the engine has stopped"},
}


def create_app(service: Service) -> FastAPI:
    summary = "An MLA decoder that gives the same bits every time."
    about = {"title": "latentserve", "version": version("latentserve"), "summary": summary}
    if service.options.diagnostics:
        about["description"] = "[The diagnostics page](diagnostics) checks, times and pictures the kernels."
    app = FastAPIOffline(**about, responses=ERRORS, redoc_url=None, static_url=DOCS_FILES.rstrip("/"))
    app.state.service, app.state.responses = service, ResponseStore()
    app.add_middleware(Gateway, service=service, wordings={messages.PATH: messages.worded})
    handle_errors(app)
    # The gateway checks the key, before it reads the body. This only gives /docs a box for it.
    documented_key = [Security(HTTPBearer(auto_error=False))] if service.options.api_key else []
    optional = [weights] if service.engine_options.enable_weight_updates else []
    for module in (
        generate,
        score,
        chat,
        completions,
        responses,
        messages,
        embeddings,
        rerank,
        models,
        tokenizer,
        *optional,
    ):
        app.include_router(module.router, dependencies=documented_key)
    app.include_router(probes.router)
    if service.options.diagnostics:
        add_diagnostics(app, documented_key)

    @app.get("/", include_in_schema=False)
    async def home() -> RedirectResponse:
        return RedirectResponse("docs")

    @app.get("/docs/", include_in_schema=False)
    async def docs_with_slash() -> RedirectResponse:
        return RedirectResponse("../docs")  # relative, so that it keeps a proxy's prefix

    return app

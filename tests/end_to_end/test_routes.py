"""Who may call each route. A route that is not in this table fails the tests."""

import re
from contextlib import ExitStack

import pytest
from fastapi.routing import iter_route_contexts

from latentserve.service.api import app
from latentserve.service.api.options import KeyOptions
from tests.end_to_end.held import Held
from tests.end_to_end.repository import ROOT

ROUTES = {
    "anyone": [
        "GET /",
        "GET /diagnostics",
        "GET /diagnostics/",
        "GET /diagnostics/static/{file}",
        "GET /docs",
        "GET /docs/",
        "GET /docs/oauth2-redirect",
        "GET /docs/static/{file}",
        "GET /health",
        "GET /metrics",
        "GET /openapi.json",
        "GET /ready",
        "GET /static/{file}",
    ],
    "any key": [
        "DELETE /v1/responses/{response_id}",
        "GET /tokenizer_info",
        "GET /v1/models",
        "GET /v1/models/",
        "GET /v1/models/{name}",
        "GET /v1/responses/{response_id}",
        "POST /detokenize",
        "POST /generate",
        "POST /infill",
        "POST /rerank",
        "POST /score",
        "POST /tokenize",
        "POST /v1/chat/completions",
        "POST /v1/completions",
        "POST /v1/embeddings",
        "POST /v1/messages",
        "POST /v1/messages/count_tokens",
        "POST /v1/rerank",
        "POST /v1/responses",
        "POST /v2/rerank",
    ],
    "an admin": [
        "GET /diagnostics/kernels",
        "POST /diagnostics/attention",
        "POST /diagnostics/benchmark",
        "POST /diagnostics/check",
        "POST /diagnostics/compile",
        "POST /diagnostics/image-attention",
        "POST /diagnostics/mask",
        "POST /diagnostics/trace",
        "POST /reset_prefix_cache",
        "POST /update_weights_from_disk",
        "POST /v1/load_lora_adapter",
        "POST /v1/unload_lora_adapter",
    ],
}
# How a route refuses no key, a wrong key, a user's key and an admin's.
CALLERS = {(None, None, None, None): "anyone", (401, 401, None, None): "any key", (401, 401, 403, None): "an admin"}
KEYS = {"ada": KeyOptions("user"), "ops": KeyOptions("admin", admin=True)}


@pytest.fixture(scope="module")
def held(checkpoint):
    with ExitStack() as stack:
        yield Held(stack, checkpoint("dense"), named_keys=KEYS, engine={"enable_weight_updates": True}).ready()


def all_routes(held):
    """Those in the OpenAPI document, those hidden from it, and the folders of static files."""
    for route in iter_route_contexts(held.server.app.routes):
        if route.methods:
            yield from (f"{method} {route.path_format}" for method in route.methods - {"HEAD"})
        else:
            yield f"GET {route.path}/{{file}}"


def who_may_call(held, route):
    method, path = re.sub(r"{\w+}", "x", route).split()
    headers = [{}, *({"Authorization": f"Bearer {key}"} for key in ("wrong", "user", "admin"))]
    statuses = [held.client.request(method, path, headers=one, content="not JSON").status_code for one in headers]
    return CALLERS[tuple(status if status in (401, 403) else None for status in statuses)]


def test_who_may_call_each_route(held):
    found = {callers: [] for callers in ROUTES}
    for route in sorted(all_routes(held)):
        found[who_may_call(held, route)].append(route)
    assert found == ROUTES


def test_the_openapi_document_says_so_too(held):
    for path, operations in held.client.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            with_key = "an admin" if "403" in operation["responses"] else "any key"
            assert f"{method.upper()} {path}" in ROUTES[with_key if "security" in operation else "anyone"]


def test_without_diagnostics_and_updates_the_other_routes_keep_their_callers(start):
    held = start(named_keys=KEYS, diagnostics=False, root_path="/llm").ready()
    for route in all_routes(held):
        assert "diagnostics" not in route and route in ROUTES[who_may_call(held, route)]


def test_a_route_that_does_not_say_who_may_call_it_stops_the_start(held, monkeypatch):
    monkeypatch.setattr(app, "add_diagnostics", lambda application, _: application.get("/new")(lambda: "new"))
    with pytest.raises(TypeError, match=r"/new.* does not say who may call it"):
        app.create_app(held.server.registry)


def test_the_proxy_denies_every_route_of_an_admins_and_none_of_a_users():
    denied = re.compile(re.search(r"-m reg -i (\S+)", (ROOT / "deploy/haproxy.cfg").read_text())[1])
    routes = ROUTES["any key"] + ROUTES["an admin"]
    assert [route for route in routes if denied.search(route.split()[1])] == ROUTES["an admin"]

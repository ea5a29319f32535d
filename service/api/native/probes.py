"""GET /health, /ready and /metrics. They skip the gateway, so they need no key and never wait in a queue."""

from fastapi import Request, Response

from latentserve.service.api.core.route import RegistryDep
from latentserve.service.api.core.state import DRAINING
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.routing import Access, Router

router = Router(Access.PROBE, tags=["Probes"])


@router.get("/health")
async def health(registry: RegistryDep) -> dict[str, str]:
    """The status is 200 from the moment that the port opens, and 503 once the engine has died or work is stuck."""
    if fault := registry.state.fault():
        raise ApiError(503, fault, code="engine_fault")
    return {"status": "ok"}


@router.get("/ready")
async def ready(registry: RegistryDep) -> dict[str, str]:
    """The status is 200 once the first model has loaded and warmed up, and 503 again while the server drains."""
    if registry.state.draining:
        raise ApiError(503, DRAINING, code="draining")
    registry.state.check_serving()
    return {"status": "ready", "model": registry.catalog.first.name, "backend": registry.state.backend_name}


@router.get("/metrics", response_class=Response)
async def metrics(registry: RegistryDep, request: Request) -> Response:
    """Return the metrics in Prometheus's text format. Only an admin's key gets the series by key."""
    by_key = registry.state.keys.is_admin(request.headers)
    return Response(registry.state.metrics.render(by_key=by_key), media_type="text/plain; version=0.0.4")

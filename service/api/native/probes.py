"""GET /health, /ready and /metrics. They skip the gateway, so they need no key and never wait in a queue."""

from fastapi import APIRouter, Response
from prometheus_client import generate_latest

from latentserve.service.api.core.route import ServiceDep
from latentserve.service.api.core.service import DRAINING
from latentserve.service.api.http.errors import ApiError

router = APIRouter(tags=["Probes"])


@router.get("/health")
async def health(service: ServiceDep) -> dict[str, str]:
    """The status is 200 from the moment that the port opens, and 503 once the engine has died or work is stuck."""
    if fault := service.fault():
        raise ApiError(503, fault, code="engine_fault")
    return {"status": "ok"}


@router.get("/ready")
async def ready(service: ServiceDep) -> dict[str, str]:
    """The status is 200 after loading and warm-up, and 503 again while the server drains."""
    if service.draining:
        raise ApiError(503, DRAINING, code="draining")
    return {"status": "ready", "model": service.model_name, "backend": service.engines.backend.name}


@router.get("/metrics", response_class=Response)
async def metrics(service: ServiceDep) -> Response:
    """Return the metrics in Prometheus's text format."""
    return Response(generate_latest(service.metrics.registry), media_type="text/plain; version=0.0.4")

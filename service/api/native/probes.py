"""Health, readiness and metrics."""

from fastapi import APIRouter, Response
from prometheus_client import generate_latest

from latentserve.service.api.core.service import DRAINING, Served
from latentserve.service.api.http.errors import ApiError

router = APIRouter(tags=["Probes"])


@router.get("/health")
async def health(service: Served) -> dict[str, str]:
    """200 from the moment that the port opens. 503 once the engine has died, or work on a request is stuck."""
    if fault := service.fault():
        raise ApiError(503, fault, code="engine_fault")
    return {"status": "ok"}


@router.get("/ready")
async def ready(service: Served) -> dict[str, str]:
    """200 after loading and warm-up, and 503 again while draining."""
    if service.draining:
        raise ApiError(503, DRAINING, code="draining")
    return {"status": "ready", "model": service.model_name, "backend": service.engines.backend.name}


@router.get("/metrics", response_class=Response)
async def metrics(service: Served) -> Response:
    """Prometheus text."""
    return Response(generate_latest(service.metrics.registry), media_type="text/plain; version=0.0.4")

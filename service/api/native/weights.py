"""POST /update_weights_from_disk."""

import asyncio
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from latentserve.service.api.core.bodies import Body, Text
from latentserve.service.api.core.errors import ApiError
from latentserve.service.api.core.load import trim_memory
from latentserve.service.api.core.route import Route
from latentserve.service.api.core.service import Served, Service

router = APIRouter(tags=["Weights"], route_class=Route)


class UpdateBody(Body):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    model_path: Text = Field(max_length=4096, description="A checkpoint of the same shape, or a peft adapter")
    # SGLang's other fields, at the values that ask for nothing. An update always empties the prefix cache.
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: Literal[False] = False
    is_async: Literal[False] = False
    keep_pause: Literal[False] = False
    manifest: None = None
    flush_cache: bool = True
    torch_empty_cache: bool = False
    recapture_cuda_graph: bool = False
    weight_version: Text | None = None
    token_step: int = 0
    rid: Text | None = None
    http_worker_ipc: None = None


class Updated(BaseModel):
    success: bool = True
    system_fingerprint: str


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(body: UpdateBody, service: Served) -> Updated:
    """It answers once the new weights are in use. Running requests first finish on the old ones."""
    # A client that hangs up does not leave an update half done.
    return Updated(system_fingerprint=await asyncio.shield(_update(service, body.model_path)))


async def _update(service: Service, path: str) -> str:
    engine, worker = service.engine, service.worker
    async with service.updating:
        try:
            loaded = await asyncio.to_thread(engine.load_weights, path)
        except (ValueError, OSError) as error:
            raise ApiError(400, f"The weights were not changed. {error}", "model_path", "update_refused") from None
        switched = await asyncio.wrap_future(worker.call(lambda: engine.switch_to(*loaded)))
        fingerprint = await asyncio.wrap_future(switched)
        await asyncio.to_thread(trim_memory)
        return fingerprint

"""GET /v1/models."""

import time
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from latentserve.service.api.core.service import Served
from latentserve.service.api.http.errors import ApiError
from latentserve.service.engine.fingerprint import Fingerprint

router = APIRouter(tags=["OpenAI"])

STARTED = int(time.time())


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = STARTED
    owned_by: str = "latentserve"
    max_model_len: int
    system_fingerprint: str
    fingerprint_of: Fingerprint = Field(description="All that it covers")
    revision: str | None = Field(description="The hub's commit of the weights being served, if they have one")
    parent: str | None = Field(description="The model that it adapts, if it is an adapter")


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


@router.get("/v1/models/", include_in_schema=False)
@router.get("/v1/models")
async def models(service: Served) -> Models:
    return Models(data=[await model(name, service) for name in service.fingerprints])


@router.get("/v1/models/{name:path}")
async def model(name: str, service: Served) -> Model:
    if not (facts := service.fingerprints.get(name)):
        raise ApiError(404, f"This server has no model {name!r}. /v1/models lists them.", "model", "model_not_found")
    if encoder := dict(service.encoders.values()).get(name):
        context, revision = encoder.encoder.spec.context, encoder.commit
    else:
        context, revision = service.engine.max_model_len, service.engine.weights.active.commit
    return Model(
        id=name,
        max_model_len=context,
        system_fingerprint=facts.name,
        fingerprint_of=facts,
        revision=revision,
        parent=None if encoder or name == service.model_name else service.model_name,
    )

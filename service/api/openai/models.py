"""GET /v1/models."""

import time
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from latentserve.service.api.core.service import Served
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
    revision: str | None = Field(description="The hub's commit that the server started with")


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


@router.get("/v1/models/", include_in_schema=False)
@router.get("/v1/models")
async def models(service: Served) -> Models:
    return Models(data=[await model(service.model_name, service)])


@router.get("/v1/models/{name:path}")
async def model(name: str, service: Served) -> Model:
    service.check_model(name)
    engine = service.engine
    facts, revision = engine.fingerprint, engine.origin.commit if engine.origin else None
    return Model(
        id=name,
        max_model_len=engine.max_model_len,
        system_fingerprint=facts.name,
        fingerprint_of=facts,
        revision=revision,
    )

"""GET /v1/models."""

import time
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from latentserve.service.api.core.route import ServiceDep
from latentserve.service.api.core.service import model_not_found
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.fingerprint import Fingerprint

router = APIRouter(tags=["OpenAI"])

START_TIME = int(time.time())

Capability = Literal["chat", "vision"]


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = START_TIME
    owned_by: str = "latentserve"
    capabilities: list[Capability] = Field(description="Whether it takes chats, and images in them")
    max_model_len: int
    system_fingerprint: str
    fingerprint_of: Fingerprint = Field(description="All that system_fingerprint covers")
    revision: str | None = Field(description="The hub's commit of the weights being served, if they have one")
    parent: str | None = Field(description="The model that it adapts, if it is a LoRA adapter")


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


@router.get("/v1/models/", include_in_schema=False)
@router.get("/v1/models")
async def models(service: ServiceDep) -> Models:
    """List the served models and LoRA adapters."""
    return Models(data=[await model(name, service) for name in service.fingerprints])


@router.get("/v1/models/{name:path}")
async def model(name: str, service: ServiceDep) -> Model:
    """Describe one model or LoRA adapter."""
    fingerprint = service.fingerprints.get(name)
    if not fingerprint:
        raise model_not_found(f"This server has no model {name!r}. /v1/models lists them.")
    embedder = dict(service.encoders.values()).get(name)
    is_adapter = not embedder and name != service.model_name
    return Model(
        id=name,
        capabilities=[] if embedder else _capabilities(service.engine),
        max_model_len=embedder.encoder.spec.context if embedder else service.engine.max_model_len,
        system_fingerprint=fingerprint.name,
        fingerprint_of=fingerprint,
        revision=embedder.commit if embedder else service.engine.weights.active.commit,
        parent=service.model_name if is_adapter else None,
    )


def _capabilities(engine: Engine) -> list[Capability]:
    if engine.tokenizer is None:
        return []
    return ["chat", "vision"] if engine.image_prompter else ["chat"]

"""GET /v1/models."""

import time
from typing import Literal

from pydantic import BaseModel, Field

from latentserve.service.api.core.catalog import CatalogEntry
from latentserve.service.api.core.route import JobDep, RegistryDep
from latentserve.service.api.http.routing import Access, Router
from latentserve.service.engine.embedder import wanted_encoders
from latentserve.service.engine.fingerprint import Fingerprint

router = Router(Access.KEY, tags=["OpenAI"])

START_TIME = int(time.time())

Capability = Literal["chat", "vision"]


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = START_TIME
    owned_by: str = "latentserve"
    loaded: bool = Field(description="If not, a request for it waits while it loads")
    capabilities: list[Capability] = Field(description="Whether it takes chats, and images in them")
    max_model_len: int | None = Field(description="Until it is loaded, the most that it may be. Null if it is broken")
    system_fingerprint: str | None = Field(description="Null until it is loaded, as are the next two")
    fingerprint_of: Fingerprint | None = Field(description="All that system_fingerprint covers")
    revision: str | None = Field(description="The hub's commit of the weights being served, if they have one")
    parent: str | None = Field(description="The model that it adapts, if it is a LoRA adapter")


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


@router.get("/v1/models/", include_in_schema=False)
@router.get("/v1/models")
async def models(registry: RegistryDep, job: JobDep) -> Models:
    """List the models and LoRA adapters that this caller can ask for. This loads none."""
    registry.state.check_serving()
    await registry.catalog.refresh()
    entries = registry.catalog.entries.values()
    allowed = [(entry, name) for entry in entries for name in entry.names() if job.caller.may_use(name)]
    return Models(data=[_describe(entry, name) for entry, name in allowed])


@router.get("/v1/models/{name:path}")
async def model(name: str, registry: RegistryDep, job: JobDep) -> Model:
    """Describe one model or LoRA adapter."""
    return _describe(await registry.catalog.find(job.caller, name, task=None), name)


def _describe(entry: CatalogEntry, name: str) -> Model:
    return _describe_loaded(entry, name) if entry.is_loaded else _describe_from_configs(entry, name)


def _describe_loaded(entry: CatalogEntry, name: str) -> Model:
    service = entry.service
    fingerprint = service.fingerprints[name]
    if embedder := dict(service.encoders.values()).get(name):
        capabilities = []
        max_model_len = embedder.encoder.spec.context
        revision = embedder.commit
    else:
        engine = service.engine
        capabilities = _capabilities(engine.tokenizer is not None, engine.image_prompter is not None)
        max_model_len = engine.max_model_len
        revision = engine.weights.active.commit
    return Model(
        id=name,
        loaded=True,
        capabilities=capabilities,
        max_model_len=max_model_len,
        system_fingerprint=fingerprint.name,
        fingerprint_of=fingerprint,
        revision=revision,
        parent=None if embedder or name == entry.name else entry.name,
    )


def _describe_from_configs(entry: CatalogEntry, name: str) -> Model:
    options = entry.options
    capabilities = []
    max_model_len = None
    if prepared := entry.prepared:
        task_by_name = {encoder: task for task, encoder in wanted_encoders(options).items()}
        if task := task_by_name.get(name, prepared.task):
            max_model_len = prepared.encoders[task].context
        else:
            capabilities = _capabilities(prepared.has_tokenizer, prepared.vision is not None)
            max_model_len = options.max_model_len or prepared.spec.max_positions
    return Model(
        id=name,
        loaded=False,
        capabilities=capabilities,
        max_model_len=max_model_len,
        system_fingerprint=None,
        fingerprint_of=None,
        revision=None,
        parent=entry.name if name in options.adapters else None,
    )


def _capabilities(has_tokenizer: bool, has_tower: bool) -> list[Capability]:
    if not has_tokenizer:
        return []
    return ["chat", "vision"] if has_tower else ["chat"]

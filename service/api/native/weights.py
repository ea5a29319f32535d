"""What a trainer changes: SGLang's /update_weights_from_disk, and vLLM's routes for adapters and the prefix cache."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from latentserve.service.api.core.bodies import Body, Id, Name, Text
from latentserve.service.api.core.catalog import Catalog
from latentserve.service.api.core.route import BodyRoute, JobDep, RegistryDep, ServiceDep
from latentserve.service.api.core.service import Service, model_not_found
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.jobs import trim_memory
from latentserve.service.api.http.routing import Access, Router
from latentserve.service.engine.weights.registry import WeightSet

MAX_PATH = 4096


class WeightsBody(Body):
    model: Id | None = Field(None, description="The model to change. By default, the first, or the adapter's own")


class UpdateBody(WeightsBody):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    model_path: Text = Field(max_length=MAX_PATH, description="A checkpoint of the same shape, or a peft adapter")
    # SGLang's other fields are accepted, some only at their no-op values. An update always empties the prefix cache.
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: Literal[False] = False
    is_async: Literal[False] = False
    keep_pause: Literal[False] = False
    manifest: None = None
    flush_cache: bool = True
    torch_empty_cache: bool = False
    recapture_cuda_graph: bool = False
    weight_version: Id | None = None
    token_step: int = 0
    rid: Id | None = None
    http_worker_ipc: None = None


class UnloadBody(WeightsBody):
    lora_name: Name = Field(min_length=1)
    lora_int_id: int | None = Field(None, description="vLLM's, and not read")


class LoadBody(UnloadBody):
    lora_path: Text = Field(max_length=MAX_PATH)
    load_inplace: bool = Field(False, description="Replace the adapter that has this name")


class Updated(BaseModel):
    success: bool = True
    model: str = Field(description="The model that was changed")
    system_fingerprint: str


class CacheReset(BaseModel):
    success: bool = True


class WeightsRoute(BodyRoute):
    def model_name(self, body: BaseModel, catalog: Catalog) -> str | None:
        """An adapter that exists already says which model is meant, as vLLM's clients name no other.

        The name returned is that model's, so that a key which is held to an adapter cannot change the model under it.
        """
        name = super().model_name(body, catalog)
        if name is None and isinstance(body, UnloadBody) and body.lora_name in catalog.names("generation"):
            name = body.lora_name
        return next((entry.name for entry in catalog.entries.values() if name in entry.names("generation")), name)


router = Router(Access.ADMIN, tags=["Weights"], route_class=WeightsRoute)


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(body: UpdateBody, service: ServiceDep) -> Updated:
    """Replace the weights, and answer once the new ones are in use. Running requests finish on the old ones."""
    return await _load_and_switch(
        service, partial(service.engine.weights.registry.load_update, body.model_path), "model_path"
    )


@router.post("/v1/load_lora_adapter")
async def load_lora_adapter(body: LoadBody, service: ServiceDep, registry: RegistryDep) -> Updated:
    """Load a LoRA adapter. Requests then choose it by giving its name as their `model`."""
    engine = service.engine
    name = body.lora_name
    other_names = set(registry.catalog.names()) - service.fingerprints.keys()

    def load() -> WeightSet:
        replaces_adapter = body.load_inplace and name in engine.weights.active.adapters
        if name in other_names or (name in service.fingerprints and not replaces_adapter):
            advice = "Choose another or, to replace an adapter, send load_inplace: true."
            raise ApiError(400, f"A model already has the name {name!r}. {advice}", "lora_name", "update_refused")
        return engine.weights.registry.load_adapter(name, body.lora_path)

    return await _load_and_switch(service, load, "lora_path", adapter=name)


@router.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(body: UnloadBody, service: ServiceDep) -> Updated:
    """Unload a LoRA adapter. Requests that are using it finish first."""
    engine = service.engine
    name = body.lora_name

    def unload() -> WeightSet:
        if name not in engine.weights.active.adapters:
            raise ApiError(404, f"No adapter is loaded as {name!r}.", "lora_name", "model_not_found")
        return engine.weights.registry.unload_adapter(name)

    return await _load_and_switch(service, unload, "lora_name")


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(service: ServiceDep, job: JobDep) -> CacheReset:
    """Empty the prefix cache of the first model, or of `?model=`, in memory and on the disk. Running requests go on."""
    if not job.caller.may_use(service.model_name):
        raise model_not_found("An adapter shares its base model's prefix cache, and this key may not use that model.")
    _check_enabled(service, "The prefix cache was not reset.")
    deleting = await asyncio.wrap_future(service.engine_thread.call(service.engine.reset_prefix_cache))
    if deleting:
        try:
            await asyncio.shield(asyncio.wrap_future(deleting))  # a client that disconnects does not cancel it
        except OSError as error:
            problem = f"The cache in memory is empty, but --prefix-cache-dir cannot be emptied: {error.strerror}."
            raise ApiError(500, problem, code="reset_failed") from None
    return CacheReset()


def _check_enabled(service: Service, outcome: str) -> None:
    if not service.engine_options.enable_weight_updates:
        problem = f"{service.model_name!r} is served without enable_weight_updates."
        raise ApiError(400, f"{outcome} {problem}", "model", "update_refused")


async def _load_and_switch(service: Service, load: Callable[[], WeightSet], field: str, adapter: str = "") -> Updated:
    """Call `load` on a thread while requests go on, then have the engine switch to its result. Errors blame `field`."""
    _check_enabled(service, "The weights were not changed.")
    engine = service.engine
    engine_thread = service.engine_thread

    async def update() -> Updated:
        async with service.update_lock:
            try:
                weights = await asyncio.to_thread(load)
            except (ValueError, OSError) as error:
                raise ApiError(400, f"The weights were not changed. {error}", field, "update_refused") from None
            switched = await asyncio.wrap_future(engine_thread.call(partial(engine.switch_to, weights)))
            await asyncio.wrap_future(switched)  # done once the running requests have finished
            await asyncio.to_thread(trim_memory)
            return Updated(model=service.model_name, system_fingerprint=engine.fingerprints[adapter].name)

    task = asyncio.create_task(update())
    # Retrieve any exception, or asyncio would log it as never retrieved if the client has disconnected.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return await asyncio.shield(task)  # a client that disconnects does not leave an update half done

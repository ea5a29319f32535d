"""How much memory a model will take, from its configs alone. `--dry-run` prints it, and a server makes room by it."""

from dataclasses import replace
from typing import NamedTuple

import torch

from latentserve.kernels.backend import Backend
from latentserve.model.pipeline import ModelPart
from latentserve.model.vision.tower import tower_bytes
from latentserve.service.engine import machine
from latentserve.service.engine.kv_cache.page_pool import PAGE_SIZE
from latentserve.service.engine.memory_plan import (
    MemoryPlan,
    free_memory,
    free_within_limit,
    gpu_step_bytes,
    mtp_weight_bytes,
    plan_memory,
    stage_memory,
    weight_bytes,
)
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.preparation import PreparedModel
from latentserve.service.engine.weights.loading import backend_for, check_fit
from latentserve.service.engine.weights.mtp import mtp_obstacle, wants_mtp_head

CPU_OVERHEAD_BYTES = 150_000_000  # for a model's tokenizer, its grammar compiler and its steps' buffers
HOST = torch.device("cpu")


class WeightSizes(NamedTuple):
    """The bytes of a model's weights, but for any MTP head."""

    by_stage: list[int]  # the first stage's include the draft model and the encoders
    tower: int  # which is in the first stage too

    @classmethod
    def of(cls, model: PreparedModel, backend: Backend, parts: list[ModelPart]) -> "WeightSizes":
        by_stage = [weight_bytes(model.spec, backend, part) for part in parts]
        by_stage[0] += sum(weight_bytes(spec, backend) for spec in model.other_specs)
        return cls(by_stage, tower_bytes(model.vision, backend) if model.vision else 0)

    @property
    def with_tower(self) -> list[int]:
        first, *later = self.by_stage
        return [first + self.tower, *later]


def plan_before_loading(
    model: PreparedModel, backend: Backend, options: EngineOptions, parts: list[ModelPart], reclaimable: int = 0
) -> tuple[MemoryPlan, int]:
    """Return the plan that loading would make with `reclaimable` more bytes free, and the bytes of any MTP head."""
    spec = model.spec
    check_fit(options, spec, backend, parts[0] if len(parts) > 1 else None, reclaimable)
    unloaded = WeightSizes.of(model, backend, parts).with_tower
    unloaded[0] -= reclaimable
    bytes_left = free_memory(backend, options) - unloaded[0]
    has_head = wants_mtp_head(spec, options) and not mtp_obstacle(spec, backend, options, bytes_left)
    head_bytes = mtp_weight_bytes(spec, backend) if has_head else 0
    unloaded[0] += head_bytes
    stages = [stage_memory(spec, part, backend, options, size) for part, size in zip(parts, unloaded, strict=True)]
    return plan_memory(spec, backend, options, model.draft, stages, with_mtp_head=has_head), head_bytes


class Footprint(NamedTuple):
    """The memory that a model takes if it is given the KV cache that it would have alone."""

    bytes: int  # once that cache is full
    capacity: int  # the bytes that would be free with no model loaded
    device: torch.device
    options: EngineOptions  # with that cache's sizes stated, so that other models do not shorten the model's context

    def is_free_now(self) -> bool:
        return self.bytes <= free_within_limit(self.device, self.options)


class FootprintEstimator:
    """Estimates models' footprints in a process that may hold others. Make it while the process holds none."""

    def __init__(self) -> None:
        self._host_bytes_when_empty = machine.used_memory(HOST)

    def estimate(self, model: PreparedModel, options: EngineOptions) -> Footprint:
        """Raises `ModelError` if the model would not fit even alone."""
        backend = backend_for(options)
        device = backend.device
        reclaimable = self._held_by_models(device)
        capacity = free_memory(backend, options) + reclaimable
        parts = [ModelPart.whole(model.spec)]
        (size,) = WeightSizes.of(model, backend, parts).with_tower
        if device == HOST:
            size += CPU_OVERHEAD_BYTES
        if model.task:  # an encoder has no cache
            check_fit(options, model.spec, backend, reclaimable=reclaimable)
            return Footprint(size, capacity, device, options)

        plan, head_bytes = plan_before_loading(model, backend, options, parts, reclaimable)
        size += head_bytes + plan.cache_bytes + plan.state_bytes
        if device != HOST:
            size += gpu_step_bytes(model.spec, plan.limits)
        sized = replace(options, kv_cache_tokens=options.kv_cache_tokens or plan.pages.full * PAGE_SIZE)
        return Footprint(size, capacity, device, sized)

    def _held_by_models(self, device: torch.device) -> int:
        if device != HOST:
            return torch.cuda.memory_allocated(device)
        return max(0, machine.used_memory(HOST) - self._host_bytes_when_empty)

"""The memory plan: how large a step can be, how many pages the KV cache gets, and which layers each stage holds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from latentserve.kernels.backend import Backend
from latentserve.kernels.triton.runtime.policy import SCRATCH_BYTES
from latentserve.model.errors import ModelError
from latentserve.model.layers.kv_cache import CacheSize, TokenBytes, kv_source_layer, state_bytes, token_bytes
from latentserve.model.pipeline import ModelPart
from latentserve.model.sizes import sizes_of
from latentserve.model.spec import DeltaNetSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, ParallelMoeSpec, ShortConvSpec
from latentserve.service.engine import machine
from latentserve.service.engine.execution.buckets import padded_tokens
from latentserve.service.engine.execution.input_batch import InputBatch, StepLimits
from latentserve.service.engine.kv_cache.groups import longest_window
from latentserve.service.engine.kv_cache.page_pool import PAGE_SIZE
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.validation import MAX_SPAN_TOKENS

MAX_CPU_CACHE_TOKENS = 65_536  # by default
GPU_CACHE_SHARE = 0.8  # of the memory that the weights and the largest step leave
MIN_NUM_LOGITS = 64
MIN_STAGE_SHARE = 1e-3  # the least `cache_share`, which is a divisor, as a stage may have no cache at all
MAX_SNAPSHOT_BYTES = 2e9  # by default
MAX_SNAPSHOTS = 4096
WINDOW_MARGIN = 4 * PAGE_SIZE  # tokens beside a sequence's window: the pages at its two ends, and draft tokens


class MemoryPlan(NamedTuple):
    """The sizes of what an engine allocates beside its weights."""

    limits: StepLimits
    pages: CacheSize
    cache_bytes: int  # once every page has been written
    state_bytes: int  # of all the recurrent states and their snapshots


class StageMemory(NamedTuple):
    """What one pipeline stage has for its part of the KV cache."""

    free_bytes: int
    cache_share: float  # the part of the whole model's cache that its layers have


def plan_memory(
    spec: ModelSpec,
    backend: Backend,
    options: EngineOptions,
    draft: ModelSpec | None = None,
    stages: Sequence[StageMemory] = (),
    *,
    with_mtp_head: bool = False,
) -> MemoryPlan:
    """Size the KV cache. Every stage has the same pages, so there are as many as the tightest stage can hold."""
    stages = stages or [stage_memory(spec, ModelPart.whole(spec), backend, options)]
    tightest = min(stages, key=lambda stage: stage.free_bytes / stage.cache_share)
    free_bytes = int(tightest.free_bytes / tightest.cache_share)  # as if for the whole model

    int8_cache = options.kv_cache_dtype == "int8"
    per_token = token_bytes(spec, backend, int8_cache)
    per_sequence = state_bytes(spec)
    if draft:  # all of its layers use the full-attention page table, and each of its states has a snapshot
        per_token = per_token._replace(full=per_token.full + sum(token_bytes(draft, backend, int8_cache)))
        per_sequence += 2 * state_bytes(draft)
    if with_mtp_head:
        per_token = per_token._replace(full=per_token.full + _mtp_token_bytes(spec, backend, int8_cache))
        if options.enable_weight_updates:  # the next checkpoint's head is loaded beside this one's
            free_bytes -= _updated_weight_bytes(spec.with_mtp_layer(), backend, ModelPart.mtp_head(spec))

    if per_sequence:  # recurrent states take at most a quarter of the memory
        options = replace(options, max_num_seqs=max(1, min(options.max_num_seqs, free_bytes // 4 // per_sequence)))
    num_seqs = min(options.max_num_seqs, options.max_num_batched_tokens)
    num_snapshots = _num_snapshots(spec, options, free_bytes)
    all_state_bytes = num_seqs * per_sequence + num_snapshots * state_bytes(spec)

    left = StageMemory(free_bytes - all_state_bytes, tightest.cache_share)
    num_tokens = options.kv_cache_tokens or _default_cache_tokens(
        spec, backend, options, draft, with_mtp_head, per_token, left
    )
    max_model_len = min(options.max_model_len or spec.max_positions, num_tokens)
    limits = _step_limits(backend, options, max_model_len)
    num_pages = -(-num_tokens // PAGE_SIZE)
    num_window_pages = 0
    if window_tokens := _max_window_tokens(spec, limits):
        num_window_pages = 1 + min(num_pages, -(-window_tokens // PAGE_SIZE))  # with the null page
    pages = CacheSize(num_pages, num_window_pages, num_seqs + num_snapshots)
    cache_bytes = PAGE_SIZE * per_token.of(num_pages, num_window_pages or num_pages)
    return MemoryPlan(limits, pages, cache_bytes, all_state_bytes)


def stage_memory(
    spec: ModelSpec, part: ModelPart, backend: Backend, options: EngineOptions, unloaded_bytes: int = 0
) -> StageMemory:
    """Measure this stage's memory. `unloaded_bytes` of what is free are for weights that have yet to be loaded."""

    def cache_sizes(layers: range) -> list[int]:
        return [*token_bytes(spec, backend, False, layers), state_bytes(spec, layers)]

    free_bytes = free_memory(backend, options) - unloaded_bytes
    if options.enable_weight_updates:  # the served weights may themselves grow, with the first update
        growth = _updated_weight_bytes(spec, backend, part) - weight_bytes(spec, backend, part)
        free_bytes -= growth + update_bytes(spec, backend, part)
    sizes = zip(cache_sizes(part.layers), cache_sizes(spec.layer_indices), strict=True)
    shares = [held / whole for held, whole in sizes if whole]  # one for each kind of cache that the model has
    return StageMemory(free_bytes, max(MIN_STAGE_SHARE, *shares))


def free_memory(backend: Backend, options: EngineOptions) -> int:
    """Return the free bytes that one stage may count on."""
    return free_within_limit(backend.device, options, stages_sharing_memory(backend, options))


def free_within_limit(device: torch.device, options: EngineOptions, num_sharing: int = 1) -> int:
    """Return this process's share of a device's free bytes, or what `--max-memory-gb` leaves it if that is less."""
    free = machine.free_memory(device) // num_sharing
    if options.max_memory_gb is None:
        return free
    return int(max(0, min(free, 1e9 * options.max_memory_gb - machine.used_memory(device))))


def stages_sharing_memory(backend: Backend, options: EngineOptions) -> int:
    return options.local_stages if backend.device.type == "cpu" else 1


def _step_limits(backend: Backend, options: EngineOptions, max_model_len: int) -> StepLimits:
    num_seqs = min(options.max_num_seqs, options.max_num_batched_tokens)
    num_logits = max(MIN_NUM_LOGITS, num_seqs)
    if backend.graphs:
        num_logits = padded_tokens(num_logits)
    # A span that cannot be chunked is uploaded and sampled as one batch, even if it is past the token budget.
    num_tokens = max(num_logits, options.max_num_batched_tokens + min(MAX_SPAN_TOKENS, max_model_len))
    return StepLimits(num_seqs, num_tokens, max_model_len, num_logits, PAGE_SIZE)


def _mtp_token_bytes(spec: ModelSpec, backend: Backend, int8_cache: bool) -> int:
    """Return what a token takes in the MTP head's KV cache, with its share of its page's fp32 hidden state."""
    row_bytes = token_bytes(spec.with_mtp_layer(), backend, int8_cache, ModelPart.mtp_head(spec).layers).full
    return row_bytes + 4 * spec.hidden_size // PAGE_SIZE


def _max_window_tokens(spec: ModelSpec, limits: StepLimits) -> int:
    """Return the most tokens that sliding-window layers hold at once, or 0 if no sequence can outgrow its window."""
    window = longest_window(spec)
    if not 0 < window < limits.max_model_len:
        return 0
    return limits.max_num_seqs * (window + WINDOW_MARGIN) + limits.max_num_tokens


def _num_snapshots(spec: ModelSpec, options: EngineOptions, free_bytes: int) -> int:
    if not (spec.recurrent and options.enable_prefix_caching):
        return 0
    budget = min(free_bytes / 8, MAX_SNAPSHOT_BYTES) if options.snapshot_gb is None else 1e9 * options.snapshot_gb
    return int(max(0, min(budget / state_bytes(spec), MAX_SNAPSHOTS)))


def _default_cache_tokens(
    spec: ModelSpec,
    backend: Backend,
    options: EngineOptions,
    draft: ModelSpec | None,
    with_mtp_head: bool,
    per_token: TokenBytes,
    memory: StageMemory,
) -> int:
    """Choose `--kv-cache-tokens`: a quarter of a host's free memory, or most of what the largest step leaves a GPU."""
    limits = _step_limits(backend, options, options.max_model_len or spec.max_positions)
    on_cpu = backend.device.type == "cpu"
    if on_cpu:
        budget = memory.free_bytes // 4
    else:
        models = [spec, draft] if draft else [spec]
        step_bytes = sum(int(gpu_step_bytes(model, limits) / memory.cache_share) for model in models)
        if with_mtp_head:  # two buffers of hidden states, and the projection's input and output
            step_bytes += 4 * limits.max_num_tokens * 6 * spec.hidden_size
        budget = int(GPU_CACHE_SHARE * (memory.free_bytes - step_bytes))

    num_tokens = budget // sum(per_token)
    window_tokens = _max_window_tokens(spec, limits)
    if 0 < window_tokens < num_tokens:  # further tokens cost the sliding-window layers nothing
        if per_token.full:
            num_tokens = (budget - window_tokens * per_token.windowed) // per_token.full
        else:
            num_tokens = limits.max_num_seqs * limits.max_model_len
    if num_tokens < PAGE_SIZE:
        advice = "Give it more memory, lower --max-num-seqs or --max-model-len, or use a smaller model."
        second_set = ", and a second set for --enable-weight-updates," if options.enable_weight_updates else ""
        raise ModelError(f"The weights{second_set} leave no memory for the cache. {advice}")
    if on_cpu:
        num_tokens = min(num_tokens, MAX_CPU_CACHE_TOKENS)
    return num_tokens // PAGE_SIZE * PAGE_SIZE


# Activations


def gpu_step_bytes(spec: ModelSpec, limits: StepLimits) -> int:
    """Return a bound on the buffers of the largest step on a GPU, with every activation taken as fp32."""
    per_token = 5 * spec.hidden_size + max(_activation_width(layer, spec.hidden_size) for layer in set(spec.layers))
    if spec.per_layer_embedding:
        per_token += 2 * len(spec.layers) * spec.per_layer_embedding.width
    logits = 3 * limits.max_num_logits * spec.vocab_size  # with their logprobs, and the penalties' counts
    # Graphs have a memory pool of their own, with the largest one's buffers and each one's result.
    graph_tokens = [bucket.tokens for bucket in limits.prompt_buckets]
    in_graphs = max(graph_tokens) * per_token + sum(graph_tokens) * spec.hidden_size
    activation_bytes = 4 * (limits.max_num_tokens * per_token + in_graphs + logits)
    return activation_bytes + 3 * SCRATCH_BYTES + InputBatch.size_in_bytes(spec, limits)


def _activation_width(layer: LayerSpec, hidden_size: int) -> int:
    """Return the most values that a token has inside a layer, beside its hidden state."""
    mixer = layer.mixer
    if isinstance(mixer, DeltaNetSpec):
        mixer_width = 6 * sum(mixer.qkv_widths)
    elif isinstance(mixer, ShortConvSpec):
        mixer_width = 6 * hidden_size
    else:
        shape = mixer.shape
        per_head = 3 * shape.rank + shape.nope_width + 2 * shape.rope_width + shape.value_width
        mixer_width = shape.heads * per_head + 2 * shape.row_width
    return max(mixer_width, _feed_forward_width(layer.feed_forward, hidden_size))


def _feed_forward_width(spec: MlpSpec | MoeSpec | ParallelMoeSpec | None, hidden_size: int) -> int:
    if isinstance(spec, ParallelMoeSpec):
        return _feed_forward_width(spec.mlp, hidden_size) + _feed_forward_width(spec.experts, hidden_size)
    if isinstance(spec, MoeSpec):
        return spec.top_k * (spec.expert.width + hidden_size) + _feed_forward_width(spec.shared, hidden_size)
    return spec.width if spec else 0


# Weights


def weight_bytes(spec: ModelSpec, backend: Backend, part: ModelPart | None = None) -> int:
    return sizes_of(spec, part).bytes(backend.quantization, backend.bytes_per_weight)


def mtp_weight_bytes(spec: ModelSpec, backend: Backend) -> int:
    return weight_bytes(spec.with_mtp_layer(), backend, ModelPart.mtp_head(spec))


def update_bytes(spec: ModelSpec, backend: Backend, part: ModelPart) -> int:
    """Return what a weight update needs: a second set of weights, and the largest matrix in fp32 before packing."""
    return _updated_weight_bytes(spec, backend, part) + 4 * sizes_of(spec, part).largest


def _updated_weight_bytes(spec: ModelSpec, backend: Backend, part: ModelPart) -> int:
    """Return the most that a trainer's weights take. Under float32, that is twice a bf16 checkpoint's size."""
    if backend.quantization:
        return weight_bytes(spec, backend, part)
    return sizes_of(spec, part).bytes(None, max(backend.bytes_per_weight, backend.dtype.itemsize))


def partition_layers(
    spec: ModelSpec, backend: Backend, memories: Sequence[int], *, shared_memory: bool = False
) -> list[ModelPart]:
    """Split a model for pipeline parallelism, so that the fullest stage is as empty as it can be.

    A layer stays on the stage of any layer whose KV cache it reads. With `shared_memory`, the stages share one
    machine's memory, so the split balances their work alone, and the embedding counts for nothing.
    """
    # The units that are shared out are the embedding, each layer, and the LM head. So layer n is unit n + 1.
    units = [
        ModelPart(range(0), has_embedding=not shared_memory, has_lm_head=False),
        *(
            ModelPart(range(number, number + 1), has_embedding=False, has_lm_head=False)
            for number in spec.layer_indices
        ),
        ModelPart(range(0), has_embedding=False, has_lm_head=True),
    ]
    bytes_before = [0, *accumulate(weight_bytes(spec, backend, unit) for unit in units)]
    kv_sources = [kv_source_layer(mixer) for mixer in spec.mixers]
    # A stage may start at a unit if no layer from there on reads the KV cache of an earlier one.
    boundaries = [
        number + 1
        for number in range(len(kv_sources) + 1)
        if all(source is None or source >= number for source in kv_sources[number:])
    ]
    max_stages = len(boundaries) + 1
    if max_stages < len(memories):
        raise ModelError(f"This model's layers make {max_stages} stages at most. Lower --pipeline-parallel-size.")

    @cache
    def best_split(stage: int, start: int) -> tuple[list[float], list[int]]:
        """For this stage and the later ones, return how full they are, the fullest first, and where each ends."""

        def fullness(end: int) -> float:
            return (bytes_before[end] - bytes_before[start]) / memories[stage]

        num_later_stages = len(memories) - 1 - stage
        if not num_later_stages:
            return [fullness(len(units))], [len(units)]
        splits = []
        for end in boundaries[: len(boundaries) - num_later_stages + 1]:
            if end > start:
                later_fullness, later_ends = best_split(stage + 1, end)
                splits.append((sorted([fullness(end), *later_fullness], reverse=True), [end, *later_ends]))
        return min(splits)

    _, ends = best_split(0, 0)
    return [
        ModelPart(
            spec.layer_indices[max(start - 1, 0) : end - 1], has_embedding=start == 0, has_lm_head=end == len(units)
        )
        for start, end in pairwise([0, *ends])
    ]

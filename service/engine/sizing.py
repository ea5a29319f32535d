"""How large a step can be, and how much memory that leaves for the cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from latentserve.kernels.backend import Backend
from latentserve.kernels.triton.runtime.policy import SCRATCH_BYTES
from latentserve.model.errors import ModelError
from latentserve.model.layers.kv_cache import CacheSize, TokenBytes, state_bytes, token_bytes
from latentserve.model.pipeline import ModelPart
from latentserve.model.sizes import sizes_of
from latentserve.model.spec import DeltaNetSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, ParallelMoeSpec, ShortConvSpec
from latentserve.service.engine import machine
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.step.buckets import padded_tokens
from latentserve.service.engine.step.inputs import Limits, StepInputs
from latentserve.service.engine.validation import MAX_CUT_DISTANCE

PAGE_SIZE = 16
CPU_CACHE_TOKENS = 65_536
GPU_SHARE = 0.8
LEAST_ROWS = 64
LEAST_SHARE = 1e-3
SNAPSHOT_BYTES, MOST_SNAPSHOTS = 2e9, 4096
WINDOW_SPARE = 4 * PAGE_SIZE  # tokens beside a sequence's window: the pages at its two ends, and guesses


class Room(NamedTuple):
    limits: Limits
    pages: CacheSize
    cache_bytes: int  # once every page has been written
    state_bytes: int  # of all the seats and snapshots


class Spare(NamedTuple):
    """What a stage has for its cache."""

    free: int
    share: float  # of all the layers' cache, that its own take


def free_memory(backend: Backend, options: EngineOptions) -> int:
    """For one stage."""
    return machine.free_memory(backend.device) // sharers(backend, options)


def sharers(backend: Backend, options: EngineOptions) -> int:
    """How many stages use the same memory."""
    return options.local_stages if backend.device.type == "cpu" else 1


def spare_of(spec: ModelSpec, part: ModelPart, backend: Backend, options: EngineOptions, unloaded: int = 0) -> Spare:
    """`unloaded` bytes of the free memory are for weights."""
    own, whole = (
        [*token_bytes(spec, backend.dtype, False, some), state_bytes(spec, some)] for some in (part.layers, None)
    )
    free = free_memory(backend, options) - unloaded
    if options.enable_weight_updates:  # the served weights may themselves grow, with the first update
        growth = updated_weight_bytes(spec, backend, part) - weight_bytes(spec, backend, part)
        free -= growth + update_bytes(spec, backend, part)
    return Spare(free, max(LEAST_SHARE, *(mine / all_ for mine, all_ in zip(own, whole, strict=True) if all_)))


def room_for(
    spec: ModelSpec,
    backend: Backend,
    options: EngineOptions,
    draft: ModelSpec | None = None,
    spares: Sequence[Spare] = (),
) -> Room:
    """Every stage has the same pages, so they are as many as the one with the least to spare can hold."""
    free, share = min(
        spares or [spare_of(spec, ModelPart.whole(spec), backend, options)], key=lambda one: one.free / one.share
    )
    free = int(free / share)
    each = token_bytes(spec, backend.dtype, options.kv_cache_dtype == "int8")
    if draft:  # all its layers go by the pages of those with no window
        each = each._replace(full=each.full + sum(token_bytes(draft, backend.dtype, options.kv_cache_dtype == "int8")))
    for_seat = state_bytes(spec) + (2 * state_bytes(draft) if draft else 0)
    if for_seat:
        options = replace(options, max_num_seqs=max(1, min(options.max_num_seqs, free // 4 // for_seat)))
    seats, snapshots = min(options.max_num_seqs, options.max_num_batched_tokens), _snapshots(spec, options, free)
    states = seats * for_seat + snapshots * state_bytes(spec)
    tokens = options.kv_cache_tokens or _default_tokens(
        spec, backend, options, draft, each, Spare(free - states, share)
    )
    limits = step_limits(backend, options, min(options.max_model_len or spec.max_positions, tokens))
    full, most = -(-tokens // PAGE_SIZE), _most_in_windows(spec, limits)
    pages = CacheSize(full, 1 + min(full, -(-most // PAGE_SIZE)) if most else 0, seats + snapshots)
    return Room(limits, pages, PAGE_SIZE * each.of(full, pages.windowed or full), states)


def longest_window(spec: ModelSpec) -> int:
    return max(window or 0 for window in spec.windows)


def weight_bytes(spec: ModelSpec, backend: Backend, part: ModelPart | None = None) -> int:
    return sizes_of(spec, part).bytes(backend.quantization, backend.bytes_per_weight)


def updated_weight_bytes(spec: ModelSpec, backend: Backend, part: ModelPart) -> int:
    """The most that a trainer's weights take. Under float32, a bf16 checkpoint's are only half as large."""
    if backend.quantization:
        return weight_bytes(spec, backend, part)
    return sizes_of(spec, part).bytes(None, max(backend.bytes_per_weight, backend.dtype.itemsize))


def update_bytes(spec: ModelSpec, backend: Backend, part: ModelPart) -> int:
    """A second set of weights, and the largest matrix in fp32 before it is packed."""
    return updated_weight_bytes(spec, backend, part) + 4 * sizes_of(spec, part).largest


def step_limits(backend: Backend, options: EngineOptions, context: int) -> Limits:
    sequences = min(options.max_num_seqs, options.max_num_batched_tokens)
    rows = max(LEAST_ROWS, sequences)
    if backend.graphs:
        rows = padded_tokens(rows)
    # Tokens that a mask ties together are sampled from together, whatever the budget.
    tokens = max(rows, options.max_num_batched_tokens + min(MAX_CUT_DISTANCE, context))
    return Limits(sequences, tokens, context, rows, PAGE_SIZE)


def step_bytes(spec: ModelSpec, limits: Limits) -> int:
    """A bound on the buffers of the largest step on a GPU, all taken as fp32."""
    layer_inputs = 2 * len(spec.layers) * spec.layer_inputs.width if spec.layer_inputs else 0
    per_token = (
        5 * spec.hidden_size + layer_inputs + max(_widest(layer, spec.hidden_size) for layer in set(spec.layers))
    )
    logits = 3 * limits.rows * spec.vocab_size  # with their logprobs, and the penalties' tallies
    return 4 * (limits.tokens * per_token + logits) + 3 * SCRATCH_BYTES


def _widest(layer: LayerSpec, hidden: int) -> int:
    def inner(own: MlpSpec | MoeSpec | ParallelMoeSpec | None) -> int:
        if isinstance(own, ParallelMoeSpec):
            return inner(own.mlp) + inner(own.experts)
        if isinstance(own, MoeSpec):
            return own.top_k * (own.each.width + hidden) + inner(own.shared)
        return own.width if own else 0

    if isinstance(layer.mixer, ShortConvSpec | DeltaNetSpec):
        channels = sum(layer.mixer.widths) if isinstance(layer.mixer, DeltaNetSpec) else hidden
        return max(6 * channels, inner(layer.feed_forward))
    heads, rank, nope_width, rope_width, value_width, _ = shape = layer.mixer.shape
    attention = heads * (3 * rank + nope_width + 2 * rope_width + value_width) + 2 * shape.row_width
    return max(attention, inner(layer.feed_forward))


def _most_in_windows(spec: ModelSpec, limits: Limits) -> int:
    """The tokens that layers with a window can hold at once, or 0 if no sequence would ever give a page back."""
    window = longest_window(spec)
    return limits.sequences * (window + WINDOW_SPARE) + limits.tokens if 0 < window < limits.context else 0


def _snapshots(spec: ModelSpec, options: EngineOptions, free: int) -> int:
    budget = min(free / 8, SNAPSHOT_BYTES) if options.snapshot_gb is None else 1e9 * options.snapshot_gb
    if not (spec.recurrent and options.enable_prefix_caching):
        return 0
    return int(max(0, min(budget / state_bytes(spec), MOST_SNAPSHOTS)))


def _default_tokens(
    spec: ModelSpec, backend: Backend, options: EngineOptions, draft: ModelSpec | None, each: TokenBytes, spare: Spare
) -> int:
    limits = step_limits(backend, options, options.max_model_len or spec.max_positions)
    on_cpu, free = backend.device.type == "cpu", spare.free
    for own in () if on_cpu else (spec, draft) if draft else (spec,):
        free -= int((step_bytes(own, limits) + StepInputs.bytes_for(own, limits)) / spare.share)
    budget, most = free // 4 if on_cpu else int(GPU_SHARE * free), _most_in_windows(spec, limits)
    tokens = budget // sum(each)
    if 0 < most < tokens:  # further tokens cost the layers with a window nothing
        tokens = (budget - most * each.windowed) // each.full if each.full else limits.sequences * limits.context
    if tokens < PAGE_SIZE:
        advice = "Give it more memory, lower --max-num-seqs or --max-model-len, or use a smaller model."
        kept = ", and a second set for --enable-weight-updates," * options.enable_weight_updates
        raise ModelError(f"The weights{kept} leave no memory for the cache. {advice}")
    return min(tokens, CPU_CACHE_TOKENS if on_cpu else tokens) // PAGE_SIZE * PAGE_SIZE

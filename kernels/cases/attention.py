"""Cases for each attention path, and for the ops that build its masks."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from latentserve.kernels import masks
from latentserve.kernels.batch import Batch
from latentserve.kernels.caches import IntegerCache, PagedCache
from latentserve.kernels.cases.case import PAGE_SIZE, Case, Inputs, Precision, case, nbytes, sum_or_zero
from latentserve.kernels.masks import FOREVER, Mask
from latentserve.kernels.operands import Seats, TileProbe
from latentserve.kernels.reference.attention import sees

DOCUMENTS = 8
MAX_DENSE_TOKENS = 1024


def causal(length: int) -> Mask:
    return masks.causal()


def documents(length: int) -> Mask:
    return masks.documents(length, range(0, length, -(-length // DOCUMENTS)))


def bidirectional(length: int) -> Mask:
    return masks.bidirectional(length, [(length * 3 // 4, length)])


def checkerboard(length: int) -> Mask:
    """Make a mask that the 2-vec form cannot express. A sequence that is too long for a dense mask stays causal."""
    if length > MAX_DENSE_TOKENS:
        return masks.causal()
    return masks.dense(np.tril(np.add.outer(np.arange(length), np.arange(length)) % 2 == 0))


def _quarter_of_longest(inputs: Inputs) -> int:
    return max(1, max(kv_len for _, kv_len in inputs.lengths) // 4)


def _index_top_k(inputs: Inputs) -> int:
    return inputs.sizes.index_top_k or _quarter_of_longest(inputs)


def _visible_work(batch: Batch, window: int | None) -> tuple[int, int]:
    """Count the (query, key) pairs that the 2-vec mask leaves visible, and the keys that any query sees."""
    end, start = batch.visible_rows[window].unbind(-1)
    return sum_or_zero((end - start).clamp(min=0)), sum_or_zero(end > start)


def _precision(cache: PagedCache) -> Precision:
    """Over the CPU's int8 cache, queries and probabilities are quantised to int8 as well."""
    return "int8" if isinstance(cache, IntegerCache) and cache.codes.dtype == torch.int8 else "dtype"


def _sdpa(inputs: Inputs, batch: Batch, window: int | None, *operands: Tensor) -> Callable[[], Any]:
    """Set up torch's attention over [T, H, width] and [K, G, width], with the keys gathered and the mask dense."""
    queries, keys, values = (operand.to(inputs.torch_dtype).transpose(0, 1)[None] for operand in operands)
    groups = keys.shape[1]
    calls = []
    for rows, key_span in batch.spans():
        # Heads that share their keys are rows of one GEMM.
        q = queries[:, :, rows].unflatten(1, (groups, -1)).flatten(2, 3)
        seen = sees(rows, batch.visible_rows[window][key_span]).repeat(queries.shape[1] // groups, 1)
        calls.append(partial(scaled_dot_product_attention, q, keys[:, :, key_span], values[:, :, key_span], seen))
    return lambda: [call() for call in calls]


@case("attend", "causal", compiled_as="attend")
@case("attend", "2-vec documents", mask=documents)
@case("attend", "2-vec bidirectional", mask=bidirectional)
@case("attend", "bias", mask=checkerboard)
@case("attend", "sliding window", windowed=True)
@case("attend", "int8 cache", compiled_as="attend, int8", int8=True)
def absorbed(inputs: Inputs, mask: Callable[[int], Mask] = causal, windowed: bool = False, int8: bool = False) -> Case:
    heads, rank, _, rope_width, *_ = inputs.shape
    width = rank + rope_width
    window = _quarter_of_longest(inputs) if windowed else None
    batch = inputs.batch(mask, window)
    queries = inputs.normal(inputs.tokens, heads, width)
    rows = inputs.stored(inputs.keys, width)
    shape = inputs.shape._replace(groups=1)
    cache = inputs.kv_cache(batch, rows, shape, int8)
    operands = queries[..., :rank], queries[..., rank:], cache, batch, width**-0.5
    call = inputs.call("attend", *operands, window=window, lse=inputs.normal(inputs.tokens, heads))
    pairs, keys = _visible_work(batch, window)
    sdpa = partial(_sdpa, inputs, batch, window, queries, rows[:, None], rows[:, None, :rank])
    bytes_moved = nbytes(queries, queries[..., :rank]) + keys * inputs.backend.kv_row_bytes(shape, int8)
    return Case(call, bytes_moved, 2 * pairs * heads * (width + rank), _precision(cache), torch_form=("SDPA", sdpa))


@case("attend_grouped", "causal", compiled_as="attend_grouped")
@case("attend_grouped", "2-vec documents", mask=documents)
@case("attend_grouped", "bias", mask=checkerboard)
@case("attend_grouped", "sliding window", windowed=True)
@case("attend_grouped", "int8 cache", int8=True)
def gqa(inputs: Inputs, mask: Callable[[int], Mask] = causal, windowed: bool = False, int8: bool = False) -> Case:
    heads, rank, _, rope_width, _, groups = inputs.gqa_shape
    window = _quarter_of_longest(inputs) if windowed else None
    batch = inputs.batch(mask, window)
    queries = inputs.normal(inputs.tokens, heads, rope_width)
    rows = inputs.stored(inputs.keys, groups, rank + rope_width)
    cache = inputs.kv_cache(batch, rows, inputs.gqa_shape, int8)
    operands = None, queries, cache, batch, rope_width**-0.5, groups
    call = inputs.call("attend_grouped", *operands, window=window, lse=inputs.normal(inputs.tokens, heads))
    pairs, keys = _visible_work(batch, window)
    sdpa = partial(_sdpa, inputs, batch, window, queries, rows[..., rank:], rows[..., :rank])
    key_bytes = keys * inputs.backend.kv_row_bytes(inputs.gqa_shape, int8)
    bytes_moved = nbytes(queries) + key_bytes + 4 * inputs.tokens * heads * rank
    flops = 2 * pairs * heads * (rope_width + rank)
    return Case(call, bytes_moved, flops, _precision(cache), torch_form=("SDPA", sdpa))


@case("attend", "causal, clamp counted", build_base=absorbed)
@case("attend_grouped", "causal, clamp counted", build_base=gqa)
def counted_tiles(inputs: Inputs, build_base: Callable[[Inputs], Case]) -> Case:
    """The kernel's own count of the tiles and key columns that it visits must equal the reference's."""
    base = build_base(inputs)
    batch = base.call.arguments["batch"]
    return base.replacing(probe=TileProbe.covering(batch.q_lens, batch.kv_lens, 16, 32, inputs.device))


@case("attend", "causal, clamp off")
def unclamped(inputs: Inputs) -> Case:
    backend = copy.copy(inputs.backend)
    backend.clamp = False
    return absorbed(replace(inputs, backend=backend))


@case("attend", "sparse", compiled_as="attend, sparse")
def sparse(inputs: Inputs) -> Case:
    """Each token's chosen keys are spread evenly over those that it sees."""
    base = absorbed(inputs)
    top_k = _index_top_k(inputs)
    chosen = []
    for q_len, kv_len in inputs.lengths:
        num_visible = torch.arange(kv_len - q_len + 1, kv_len + 1)[:, None]
        spread = torch.arange(top_k) * num_visible.clamp(min=top_k) // top_k
        chosen.append(spread.masked_fill(spread >= num_visible, -1))
    indices = torch.cat(chosen)
    call = base.call.replacing(indices=indices.to(inputs.device, torch.int32))
    heads, rank, _, rope_width, *_ = inputs.shape
    pairs = sum_or_zero(indices >= 0)
    unread_bytes = max(0, inputs.keys - pairs) * (rank + rope_width) * inputs.backend.dtype.itemsize
    return Case(call, base.bytes - unread_bytes, 2 * pairs * heads * (2 * rank + rope_width))


@case("attend_grouped", "sink logits", compiled_as="attend_grouped, sinks")
def with_sink_logits(inputs: Inputs) -> Case:
    return gqa(inputs).replacing(sink_logits=3 * inputs.normal(inputs.gqa_shape.heads))


@case("attend_expanded", "causal")
@case("attend_expanded", "2-vec documents", mask=documents)
@case("attend_expanded", "bias", mask=checkerboard, diagnostic=False)
def expanded(inputs: Inputs, mask: Callable[[int], Mask] = causal) -> Case:
    heads, _, nope_width, rope_width, value_width, _ = inputs.shape
    width = nope_width + rope_width
    batch = inputs.batch(mask)
    queries = inputs.stored(inputs.tokens, heads, width)
    keys = inputs.stored(inputs.keys, heads, width)
    values = inputs.stored(inputs.keys, heads, value_width)
    call = inputs.call("attend_expanded", queries, keys, values, batch, width**-0.5)
    pairs, visible_keys = _visible_work(batch, None)
    bytes_moved = nbytes(queries, keys[:visible_keys], values[:visible_keys], values[: inputs.tokens])
    sdpa = partial(_sdpa, inputs, batch, None, queries, keys, values)
    return Case(call, bytes_moved, 2 * pairs * heads * (width + value_width), torch_form=("SDPA", sdpa))


@case("attend_expanded", "fp32 operands", compiled_as="attend_expanded", diagnostic=False)
def expanded_in_fp32(inputs: Inputs) -> Case:
    """The operands are in fp32, as a model's GEMMs leave them."""
    base = expanded(inputs)
    return base.replacing(**{name: base.call.arguments[name].float() for name in ("queries", "keys", "values")})


@case("attend_expanded", "soft cap and sink logits", compiled_as="attend_expanded, cap", diagnostic=False)
def expanded_with_cap(inputs: Inputs) -> Case:
    return expanded(inputs).replacing(softcap=2.0, sink_logits=3 * inputs.normal(inputs.shape.heads))


@case("select_keys", "with ties", compiled_as="select_keys")
def select_keys(inputs: Inputs) -> Case:
    heads = inputs.sizes.index_heads
    width = inputs.sizes.index_width
    batch = inputs.batch()
    rows = inputs.integers(-2, 3, inputs.keys, width).to(inputs.backend.dtype)
    queries = inputs.integers(-2, 3, inputs.tokens, heads, width).float()
    head_weights = inputs.integers(-2, 3, inputs.tokens, heads).float()
    call = inputs.call("select_keys", queries, head_weights, inputs.cache(batch, rows), batch, _index_top_k(inputs))
    pairs, _ = _visible_work(batch, None)
    return Case(call, nbytes(queries, rows), 2 * pairs * heads * width, "exact")


@case("mask_to_bias", "broadcast", compiled_as="mask_to_bias")
def mask_to_bias(inputs: Inputs) -> Case:
    """A mask [Tq, Tk] is broadcast over two sequences and two heads."""
    q_len, kv_len = max(inputs.lengths)
    visible = inputs.integers(0, 2, q_len, kv_len).bool()
    call = inputs.call("mask_to_bias", visible, (2, 2, q_len, kv_len), inputs.backend.dtype)
    return Case(call, visible.numel() * (1 + 4 * inputs.backend.dtype.itemsize), precision="exact")


@case("lay_out", "three kinds of mask", compiled_as="lay_out")
def lay_out(inputs: Inputs) -> Case:
    """The layer has a sliding window. Every third sequence has its own window too, and the rest have explicit masks."""
    batch = inputs.batch(window=37)
    count = len(inputs.lengths)
    longest = max(batch.kv_lens)
    req_indices = torch.arange(count, device=inputs.device).int()
    has_window = req_indices % 3 == 1
    seats = Seats(
        pages=inputs.integers(0, 1000, count, -(-longest // PAGE_SIZE)),
        read_only=inputs.integers(0, longest + 1, count),
        window=torch.where(has_window, 9, FOREVER).int(),
        sinks=2 * has_window.int(),
        mask_length=longest // 2 * (~has_window).int(),
        mask_rows=inputs.integers(0, longest + 1, count, longest, 2),
    )
    return Case(inputs.call("lay_out", seats, req_indices.flip(0), batch), nbytes(*batch.tensors()), precision="exact")

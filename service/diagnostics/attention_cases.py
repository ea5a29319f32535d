"""Cases for masks and for each attention path."""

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
from latentserve.kernels.masks import Mask
from latentserve.kernels.operands import TileProbe
from latentserve.kernels.reference.attention import sees
from latentserve.service.diagnostics.case import Case, size
from latentserve.service.diagnostics.dense_cases import GROUPED, torch_dtype
from latentserve.service.diagnostics.inputs import Inputs, as_int8
from latentserve.service.diagnostics.twin import Call

DOCUMENTS = 8
INDEX_HEADS, INDEX_WIDTH = 16, 64  # their roots are powers of two, so small integers score exactly
MAX_DENSE_TOKENS = 1024


def causal(length: int) -> Mask:
    return masks.causal()


def documents(length: int) -> Mask:
    return masks.documents(length, range(0, length, -(-length // DOCUMENTS)))


def bidirectional(length: int) -> Mask:
    return masks.bidirectional(length, [(length * 3 // 4, length)])


def checkerboard(length: int) -> Mask:
    """Two vectors cannot say it. A sequence that is too long for a dense mask stays causal."""
    if length > MAX_DENSE_TOKENS:
        return masks.causal()
    return masks.dense(np.tril(np.add.outer(np.arange(length), np.arange(length)) % 2 == 0))


def _quarter_of_longest(given: Inputs) -> int:
    return max(1, max(keys for _, keys in given.lengths) // 4)


def _visible_work(batch: Batch, window: int | None) -> tuple[int, int]:
    """The (query, key) pairs that the 2-vec mask shows, and the keys in them."""
    end, start = batch.visible_rows[window].unbind(-1)
    return int((end - start).clamp(min=0).sum()), int((end > start).sum())


def _sdpa(given: Inputs, batch: Batch, window: int | None, *operands: Tensor) -> Callable[[], Any]:
    """torch's attention over [T, H, width] and [K, G, width], with the keys gathered and the mask written out."""
    queries, keys, values = (operand.to(torch_dtype(given)).transpose(0, 1)[None] for operand in operands)
    calls = []
    for rows, own in batch.spans():
        q, seen = queries[:, :, rows], sees(rows, batch.visible_rows[window][own])
        # Heads that share their keys are rows of one product.
        q, seen = q.unflatten(1, (keys.shape[1], -1)).flatten(2, 3), seen.repeat(q.shape[1] // keys.shape[1], 1)
        calls.append(partial(scaled_dot_product_attention, q, keys[:, :, own], values[:, :, own], seen))
    return lambda: [call() for call in calls]


def absorbed(given: Inputs, mask: Callable[[int], Mask] = causal, *, windowed: bool = False) -> Case:
    heads, rank, _, rope_width, *_ = given.shape
    width, window = rank + rope_width, _quarter_of_longest(given) if windowed else None
    batch = given.batch(mask, window)
    queries, rows = given.normal(given.tokens, heads, width), given.stored(given.keys, width)
    operands = queries[..., :rank], queries[..., rank:], given.cache(batch, rows), batch, width**-0.5
    call = Call.of(given.backend, "attend", *operands, window=window, lse=given.normal(given.tokens, heads))
    pairs, keys = _visible_work(batch, window)
    sdpa = partial(_sdpa, given, batch, window, queries, rows[:, None], rows[:, None, :rank])
    moved = size(queries, queries[..., :rank], rows[:keys])
    return Case(call, moved, 2 * pairs * heads * (width + rank), torch_form=("SDPA", sdpa))


def grouped(given: Inputs, mask: Callable[[int], Mask] = causal, *, windowed: bool = False) -> Case:
    heads, rank, _, rope_width, _, groups = given.shape if given.shape.groups > 1 else GROUPED
    window = _quarter_of_longest(given) if windowed else None
    batch, queries = given.batch(mask, window), given.normal(given.tokens, heads, rope_width)
    rows = given.stored(given.keys, groups, rank + rope_width)
    operands = None, queries, given.grouped_cache(batch, rows, rank), batch, rope_width**-0.5, groups
    call = Call.of(given.backend, "attend_grouped", *operands, window=window, lse=given.normal(given.tokens, heads))
    pairs, keys = _visible_work(batch, window)
    sdpa = partial(_sdpa, given, batch, window, queries, rows[..., rank:], rows[..., :rank])
    moved = size(queries, rows[:keys]) + 4 * given.tokens * heads * rank
    return Case(call, moved, 2 * pairs * heads * (rope_width + rank), torch_form=("SDPA", sdpa))


def _with(case: Case, **arguments: Any) -> Case:
    return replace(case, call=replace(case.call, arguments=case.call.arguments | arguments))


def with_sink_logits(given: Inputs) -> Case:
    case = grouped(given)
    return _with(case, sink_logits=3 * given.normal(case.call.arguments["q_rope"].shape[1]))


def counted_tiles(given: Inputs, path: Callable[[Inputs], Case] = absorbed) -> Case:
    """The kernel's own count of the tiles and key columns that it visits must equal the reference's."""
    case = path(given)
    batch = case.call.arguments["batch"]
    return _with(case, probe=TileProbe.covering(batch.q_lens, batch.kv_lens, 16, 32, given.backend.device))


def on_int8_cache(given: Inputs, path: Callable[[Inputs], Case] = absorbed) -> Case:
    case = path(given)
    cache, groups = case.call.arguments["cache"], case.call.arguments.get("groups", 1)
    rounded = as_int8(cache, groups, cache.shape[2] // groups - case.call.arguments["q_rope"].shape[2])
    saved = given.keys * (cache.shape[2] * (given.backend.dtype.itemsize - 1) - 4 * groups)
    return replace(_with(case, cache=rounded), bytes=case.bytes - saved)


def unclamped(given: Inputs) -> Case:
    backend = copy.copy(given.backend)
    backend.clamp = False
    return absorbed(replace(given, backend=backend))


def sparse(given: Inputs) -> Case:
    case, top_k, chosen = absorbed(given), _quarter_of_longest(given), []
    for queries, keys in given.lengths:
        visible = torch.arange(keys - queries + 1, keys + 1)[:, None]
        spread = torch.arange(top_k) * visible.clamp(min=top_k) // top_k
        chosen.append(spread.masked_fill(spread >= visible, -1))
    indices = torch.cat(chosen).to(given.backend.device, torch.int32)
    heads, rank, _, rope_width, *_ = given.shape
    pairs, row_bytes = int((indices >= 0).sum()), (rank + rope_width) * given.backend.dtype.itemsize
    moved = case.bytes - max(0, given.keys - pairs) * row_bytes
    return Case(_with(case, indices=indices).call, moved, 2 * pairs * heads * (2 * rank + rope_width))


def expanded(given: Inputs, mask: Callable[[int], Mask] = causal) -> Case:
    heads, _, nope_width, rope_width, value_width, _ = given.shape
    width, batch = nope_width + rope_width, given.batch(mask)
    queries, keys = given.stored(given.tokens, heads, width), given.stored(given.keys, heads, width)
    values = given.stored(given.keys, heads, value_width)
    call = Call.of(given.backend, "attend_expanded", queries, keys, values, batch, width**-0.5)
    pairs, seen = _visible_work(batch, None)
    moved = size(queries, keys[:seen], values[:seen], values[: given.tokens])
    sdpa = partial(_sdpa, given, batch, None, queries, keys, values)
    return Case(call, moved, 2 * pairs * heads * (width + value_width), torch_form=("SDPA", sdpa))


def select_keys(given: Inputs) -> Case:
    batch, rows = given.batch(), given.integers(-2, 3, given.keys, INDEX_WIDTH).to(given.backend.dtype)
    queries = given.integers(-2, 3, given.tokens, INDEX_HEADS, INDEX_WIDTH).float()
    head_weights, cache = given.integers(-2, 3, given.tokens, INDEX_HEADS).float(), given.cache(batch, rows)
    call = Call.of(given.backend, "select_keys", queries, head_weights, cache, batch, _quarter_of_longest(given))
    return Case(call, size(queries, rows), 2 * _visible_work(batch, None)[0] * INDEX_HEADS * INDEX_WIDTH, "exact")


def mask_to_bias(given: Inputs) -> Case:
    """[Tq, Tk] broadcast over two sequences and two heads."""
    queries, keys = max(given.lengths)
    visible = given.integers(0, 2, queries, keys).bool()
    call = Call.of(given.backend, "mask_to_bias", visible, (2, 2, queries, keys), given.backend.dtype)
    return Case(call, visible.numel() * (1 + 4 * given.backend.dtype.itemsize), precision="exact")

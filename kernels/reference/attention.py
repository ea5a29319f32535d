"""Reference kernels for attention, its masks and the KV cache, one sequence at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from latentserve.kernels.batch import HIDDEN, Batch, broadcast_mask, filter_value
from latentserve.kernels.caches import PagedCache, read_rows, write_rows
from latentserve.kernels.dispatch import implements
from latentserve.kernels.masks import FOREVER
from latentserve.kernels.operands import FULL, PARTIAL, Norm, Rope, Seats, Support, TileProbe
from latentserve.kernels.ops import Ops
from latentserve.kernels.reference.elementwise import at_least_fp32, normed, rotated

ROWS_AT_ONCE = 256  # bounds the [H, rows, keys] scores


def sequence_bias(batch: Batch, index: int, heads: int) -> Tensor:
    """Return one sequence's bias, [H, Tq, Tk]. It is zeros if the sequence has none."""
    shape = heads, batch.q_lens[index], batch.kv_lens[index]
    if batch.bias is None or batch.bias.layout[index, 0] < 0:
        return torch.zeros((), device=batch.slots.device).expand(shape)
    offset, head_stride = batch.bias.layout[index].tolist()
    return batch.bias.values[offset:].as_strided(shape, (head_stride, shape[2], 1))


def sees(rows: slice, visible_rows: Tensor) -> Tensor:
    """Write out the 2-vec mask for these rows, as booleans [rows, keys]."""
    end, start = visible_rows.unbind(-1)
    row = torch.arange(rows.start, rows.stop, device=visible_rows.device)[:, None]
    return (start <= row) & (row < end)


def _tiles(span: slice, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, span.stop)) for first in range(span.start, span.stop, size))


def _visit_tiles(rows: slice, visible_rows: Tensor, kv_tile: int, visits: Tensor, clamp: bool) -> Tensor:
    """Return which keys a query tile loads after tile skipping and the causal clamp, and note each tile in `visits`."""
    seen = sees(rows, visible_rows).any(dim=0).nonzero()
    limit = int(seen[-1]) + 1 if len(seen) else 0
    loaded = torch.zeros(len(visible_rows), dtype=torch.bool, device=visible_rows.device)
    for number, tile in enumerate(_tiles(slice(0, len(visible_rows)), kv_tile)):
        end, start = visible_rows[tile].unbind(-1)
        if clamp and (tile.start >= limit or rows.start >= end.max() or rows.stop <= start.min()):
            continue
        stop = min(tile.stop, limit) if clamp else tile.stop
        loaded[tile.start : stop] = True
        visits[number, 0] = FULL if rows.start >= start.max() and rows.stop <= end.min() else PARTIAL
        visits[number, 1] = stop - tile.start
    return loaded


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    sink_logits: Tensor | None,
    lse: Tensor | None,
    probe: TileProbe | None,
    clamp: bool,
    out: Tensor,
    *,
    indices: Tensor | None = None,
    softcap: float | None = None,
) -> None:
    """Attend with queries [T, H, W], keys [K, G, W] and values [K, G, V], into out [T, H, V] and lse [T, H]."""
    heads = queries.shape[1]
    groups = keys.shape[1]
    q_tile = probe.q_tile if probe else ROWS_AT_ONCE
    if indices is not None:
        q_tile = 1
    tile_number = 0
    for index, (all_rows, all_keys) in enumerate(batch.spans()):
        visible_rows = batch.visible_rows[window][all_keys]
        biases = sequence_bias(batch, index, heads)
        for rows in _tiles(all_rows, q_tile):
            loaded = torch.arange(len(visible_rows), device=keys.device) if indices is None else indices[rows.start]
            loaded = loaded[loaded >= 0].long()
            if probe:
                is_visited = _visit_tiles(rows, visible_rows[loaded], probe.kv_tile, probe.visits[tile_number], clamp)
                loaded = loaded[is_visited]
            bias = biases[:, rows.start - all_rows.start : rows.stop - all_rows.start, loaded]
            by_group = queries[rows].unflatten(1, (groups, -1))
            scores = torch.einsum("tghw,kgw->ghtk", by_group, keys[all_keys][loaded]).flatten(0, 1) * scale
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            scores = (scores + bias).masked_fill(~sees(rows, visible_rows[loaded]) | (bias <= HIDDEN), -math.inf)
            row_lse = scores.logsumexp(dim=-1, keepdim=True)
            if sink_logits is not None:
                row_lse = row_lse.logaddexp(sink_logits[:, None, None])
            probs = (scores - row_lse.masked_fill(row_lse == -math.inf, 0)).exp().unflatten(0, (groups, -1))
            out[rows] = torch.einsum("ghtk,kgv->tghv", probs, values[all_keys][loaded]).flatten(1, 2)
            if lse is not None:
                lse[rows] = row_lse[..., 0].T
            tile_number += 1


@implements(Ops.attend_grouped)
def attend_grouped(
    q_latent: Tensor | None,
    q_rope: Tensor,
    cache: PagedCache,
    batch: Batch,
    scale: float,
    groups: int,
    window: int | None,
    indices: Tensor | None,
    support: Support | None,
    sink_logits: Tensor | None,
    lse: Tensor | None,
    probe: TileProbe | None,
    clamp: bool,
    out: Tensor,
) -> None:
    queries = at_least_fp32(q_rope if q_latent is None else torch.cat([q_latent, q_rope], dim=-1))
    rows = read_rows(cache, batch.key_slots()).unflatten(1, (groups, -1)).to(queries.dtype)
    keys = rows[..., -queries.shape[-1] :]
    values = rows[..., : -q_rope.shape[-1]]
    _attend(queries, keys, values, batch, scale, window, sink_logits, lse, probe, clamp, out, indices=indices)


@implements(Ops.attend_expanded)
def attend_expanded(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    scale: float,
    q_latent: Tensor | None,
    window: int | None,
    softcap: float | None,
    sink_logits: Tensor | None,
    lse: Tensor | None,
    probe: TileProbe | None,
    clamp: bool,
    out: Tensor,
) -> None:
    queries, keys, values = (at_least_fp32(operand).flatten(0, -3) for operand in (queries, keys, values))
    if q_latent is not None:
        queries = torch.cat([q_latent.flatten(0, -3), queries], dim=-1)
        keys = torch.cat([values, keys], dim=-1)
    keys = keys.to(queries)
    values = values.to(queries)
    _attend(queries, keys, values, batch, scale, window, sink_logits, lse, probe, clamp, out, softcap=softcap)


@implements(Ops.select_keys)
def select_keys(
    queries: Tensor, head_weights: Tensor, cache: Tensor, batch: Batch, top_k: int, window: int | None, out: Tensor
) -> None:
    _, heads, width = queries.shape
    queries = at_least_fp32(queries)
    head_weights = head_weights.to(queries)
    keys = cache.flatten(0, 1)[batch.key_slots()].to(queries)
    out.fill_(-1)
    for index, (rows, all_keys) in enumerate(batch.spans()):
        visible = sees(rows, batch.visible_rows[window][all_keys]) & (sequence_bias(batch, index, 1)[0] > HIDDEN)
        for row, seen in zip(range(rows.start, rows.stop), visible, strict=True):
            candidates = seen.nonzero()[:, 0]
            by_head = (queries[row] @ keys[all_keys][candidates].T * width**-0.5).relu()
            scores = head_weights[row] * heads**-0.5 @ by_head
            best = candidates[scores.argsort(descending=True, stable=True)[:top_k]]
            out[row, : len(best)] = best.sort().values


@implements(Ops.mask_to_bias)
def mask_to_bias(
    visible: Tensor, shape: tuple[int, int, int, int], dtype: torch.dtype, max_programs: int, out: Tensor
) -> None:
    out.zero_().masked_fill_(~broadcast_mask(visible, shape), filter_value(dtype))


@implements(Ops.scatter)
def scatter(rows: Tensor, slots: Tensor, cache: PagedCache) -> None:
    written = slots >= 0
    write_rows(rows[written], slots[written], cache)


@implements(Ops.write_cache)
def write_cache(kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: Tensor) -> None:
    latent, k_rope = at_least_fp32(kv).tensor_split([len(norm.weight)], dim=-1)
    k_rope = rotated(k_rope[:, None], rope, positions)[:, 0]
    scatter(torch.cat([normed(latent, norm), k_rope], dim=-1), slots, cache)


@implements(Ops.lay_out)
def lay_out(seats: Seats, seated: Tensor, batch: Batch) -> None:
    page_size = batch.page_size
    for index, (req_index, (rows, keys)) in enumerate(zip(seated.tolist(), batch.spans(), strict=True)):
        kv_len = batch.kv_lens[index]
        num_computed_tokens = kv_len - batch.q_lens[index]
        pages = seats.pages[req_index]
        num_pages = -(-kv_len // page_size)
        batch.page_table[index, :num_pages] = pages[:num_pages]

        tokens = torch.arange(num_computed_tokens, kv_len, device=seated.device)  # negative in a padding sequence
        slots = pages[tokens.clamp(min=0) // page_size].long() * page_size + tokens % page_size
        batch.slots[rows] = slots.masked_fill(tokens < seats.read_only[req_index], -1)

        key = torch.arange(kv_len, device=seated.device)
        window_end = torch.where(key < seats.sinks[req_index], FOREVER, key + seats.window[req_index])
        bounds = torch.stack([window_end, key], dim=1)
        mask_length = min(int(seats.mask_length[req_index]), kv_len)
        bounds[:mask_length] = seats.mask_rows[req_index, :mask_length]
        for window, visible_rows in batch.visible_rows.items():
            end = bounds[:, 0].minimum(key + (window or FOREVER))
            in_this_step = torch.stack([end, bounds[:, 1]], dim=1).clamp(num_computed_tokens, kv_len)
            visible_rows[keys] = in_this_step + rows.stop - kv_len

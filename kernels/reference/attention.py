"""Attention in plain torch, one sequence at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from latentserve.kernels.batch import HIDDEN, Batch
from latentserve.kernels.operands import FULL, PARTIAL, TileProbe

ROWS_AT_ONCE = 256  # bounds the [H, rows, keys] scores


def sequence_bias(batch: Batch, index: int, heads: int) -> Tensor:
    """[H, Tq, Tk] the bias of one sequence: zeros if it has none."""
    shape = heads, batch.q_lens[index], batch.kv_lens[index]
    if batch.bias is None or batch.bias.layout[index, 0] < 0:
        return torch.zeros((), device=batch.slots.device).expand(shape)
    offset, head_stride = batch.bias.layout[index].tolist()
    return batch.bias.values[offset:].as_strided(shape, (head_stride, shape[2], 1))


def row_numbers(rows: slice, like: Tensor) -> Tensor:
    return torch.arange(rows.start, rows.stop, device=like.device)


def sees(rows: slice, visible_rows: Tensor) -> Tensor:
    """[rows, keys] the 2-vec mask written out."""
    end, start = visible_rows.unbind(-1)
    row = row_numbers(rows, visible_rows)[:, None]
    return (start <= row) & (row < end)


def tiles(span: slice, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, span.stop)) for first in range(span.start, span.stop, size))


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    indices: Tensor | None,
    probe: TileProbe | None,
    clamp: bool,
) -> tuple[Tensor, Tensor]:
    """queries [T, H, W], keys [K, G, W], values [K, G, V] -> [T, H, V], and the log-sum-exp [T, H]."""
    tokens, heads, _ = queries.shape
    out, lse = queries.new_empty(tokens, heads, values.shape[-1]), queries.new_empty(tokens, heads)
    q_tile = 1 if indices is not None else probe.q_tile if probe else ROWS_AT_ONCE
    tile_number = 0
    for index, (all_rows, all_keys) in enumerate(batch.spans()):
        visible_rows, biases = batch.visible_rows[window][all_keys], sequence_bias(batch, index, heads)
        for rows in tiles(all_rows, q_tile):
            read = torch.arange(len(visible_rows), device=keys.device) if indices is None else indices[rows.start]
            read = read[read >= 0].long()
            if probe:
                read = read[visit_tiles(rows, visible_rows[read], probe.kv_tile, probe.visits[tile_number], clamp)]
            bias = biases[:, rows.start - all_rows.start : rows.stop - all_rows.start, read]
            by_group = queries[rows].unflatten(1, (keys.shape[1], -1))
            scores = torch.einsum("tghw,kgw->ghtk", by_group, keys[all_keys][read]).flatten(0, 1) * scale + bias
            scores = scores.masked_fill(~sees(rows, visible_rows[read]) | (bias <= HIDDEN), -math.inf)
            totals = scores.logsumexp(dim=-1, keepdim=True)
            weights = (scores - totals.masked_fill(totals == -math.inf, 0)).exp()
            weights = weights.unflatten(0, (values.shape[1], -1))
            out[rows] = torch.einsum("ghtk,kgv->tghv", weights, values[all_keys][read]).flatten(1, 2)
            lse[rows] = totals[..., 0].T
            tile_number += 1
    return out, lse


def visit_tiles(rows: slice, visible_rows: Tensor, kv_tile: int, visits: Tensor, clamp: bool) -> Tensor:
    """[keys] bool: the keys that a query tile loads, after skipping and the clamp. Notes each tile in `visits`."""
    seen = sees(rows, visible_rows).any(dim=0).nonzero()
    limit = int(seen[-1]) + 1 if len(seen) else 0
    loaded = torch.zeros(len(visible_rows), dtype=torch.bool, device=visible_rows.device)
    for number, tile in enumerate(tiles(slice(0, len(visible_rows)), kv_tile)):
        end, start = visible_rows[tile].unbind(-1)
        if clamp and (tile.start >= limit or rows.start >= end.max() or rows.stop <= start.min()):
            continue
        stop = min(tile.stop, limit) if clamp else tile.stop
        loaded[tile.start : stop] = True
        visits[number, 0] = FULL if rows.start >= start.max() and rows.stop <= end.min() else PARTIAL
        visits[number, 1] = stop - tile.start
    return loaded


def select_keys(
    queries: Tensor, head_weights: Tensor, keys: Tensor, batch: Batch, top_k: int, window: int | None
) -> Tensor:
    """queries [T, Hi, Di], head_weights [T, Hi], keys [K, Di] -> [T, top_k]."""
    tokens, heads, width = queries.shape
    chosen = torch.full((tokens, top_k), -1, dtype=torch.int32, device=queries.device)
    for index, (rows, own_keys) in enumerate(batch.spans()):
        visible = sees(rows, batch.visible_rows[window][own_keys]) & (sequence_bias(batch, index, 1)[0] > HIDDEN)
        for row, seen in zip(range(rows.start, rows.stop), visible, strict=True):
            candidates = seen.nonzero()[:, 0]
            by_head = (queries[row] @ keys[own_keys][candidates].T * width**-0.5).relu()
            scores = head_weights[row] * heads**-0.5 @ by_head
            best = candidates[scores.argsort(descending=True, stable=True)[:top_k]]
            chosen[row, : len(best)] = best.sort().values
    return chosen

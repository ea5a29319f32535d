"""Attention, for every path: absorbed, windowed, sparse and expanded.

A task takes a tile of query tokens and a group of heads, and walks the keys in tiles. Tiles form splits, whose
states are merged in order. When decoding leaves threads idle, each split becomes a task of its own, and a second launch
merges the same states in the same order.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.bias import HIDDEN
from latentserve.kernels.cpu.head_groups import HeadGroups
from latentserve.kernels.cpu.jit import Arguments, floats, inline
from latentserve.kernels.cpu.launcher import Launcher
from latentserve.kernels.cpu.pointer import Pointer, cast, given, prefetch, row
from latentserve.kernels.cpu.sequences import (
    batch_arguments,
    bias_row,
    copy_run,
    has_bias,
    key_capacity,
    query_tiles,
    slot,
)
from latentserve.kernels.cpu.softmax import SPARE, absorb, clear, merge, score_keys
from latentserve.kernels.cpu.target import LANES
from latentserve.kernels.cpu.vector import if_less, load, splat, store
from latentserve.kernels.operands import FULL, PARTIAL, SKIPPED, TileProbe

KV_TILE = 48
TILES_IN_SPLIT = 8
ROWS = 96  # (token, head) pairs in a task
KEYS_AHEAD = 16  # how far the gather prefetches


class Work(NamedTuple):
    """A query tile and a group of heads."""

    sequence: int
    first: int  # rows of the batch
    end: int
    group: int
    first_head: int
    heads: int
    rows: int  # (token, head) pairs
    pitch: int  # `rows`, rounded up to whole vectors
    key_width: int


@inline
def find_work(a: Arguments, tile: int, group: int) -> Work:
    tokens, heads = row(a.tiles, tile), row(a.groups, group)
    rows = (tokens[2] - tokens[1]) * heads[1]
    return Work(tokens[0], tokens[1], tokens[2], group, heads[0], heads[1], rows, -(-rows // LANES) * LANES, heads[2])


@inline
def key_at(a: Arguments, w: Work, place: int) -> int:
    return row(a.indices, w.first)[place] if given(a.indices) else place


@inline
def rows_seeing(a: Arguments, w: Work, place: int) -> tuple[int, int]:
    bounds = a.visible_rows + 2 * (a.cu_seqlens_k[w.sequence] + key_at(a, w, place))
    return bounds[1], bounds[0]


@inline
def key_limits(a: Arguments, w: Work) -> tuple[int, int]:
    """How many keys there are to walk, and the causal clamp: one past the last that any row of the tile sees."""
    count = a.top_k if given(a.indices) else a.cu_seqlens_k[w.sequence + 1] - a.cu_seqlens_k[w.sequence]
    while count and key_at(a, w, count - 1) < 0:
        count -= 1
    limit = count
    while a.clamp and limit:
        start, end = rows_seeing(a, w, limit - 1)
        if max(start, w.first) < min(end, w.end):
            break
        limit -= 1
    return count, limit


@inline
def classify(a: Arguments, w: Work, first: int, last: int) -> int:
    min_start, min_end = max_start, max_end = rows_seeing(a, w, first)
    for place in range(first, last):
        start, end = rows_seeing(a, w, place)
        min_start, max_start = min(min_start, start), max(max_start, start)
        min_end, max_end = min(min_end, end), max(max_end, end)
    if a.clamp and (w.first >= max_end or w.end <= min_start):
        return SKIPPED
    return FULL if w.first >= max_start and w.end <= min_end else PARTIAL


@inline
def stage_queries(a: Arguments, w: Work, queries: Pointer, tokens: Pointer) -> None:
    """Scale and transpose the columns that the group needs, and note each row's token."""
    for i in range(w.key_width):
        store(queries + ((i + 1) * w.pitch - LANES), splat(0))
    for r in range(w.rows):
        token, head = w.first + r // w.heads, w.first_head + r % w.heads
        latent, rope, at = row(a.q_latent, token, head), row(a.q_rope, token, head), r
        tokens[r] = token
        for index in range(a.runs):
            run = row(a.key_runs, w.group, index)
            for c in range(run[0], run[0] + run[1]):
                queries[at] = (latent[c] if c < a.rank else rope[c - a.rank]) * a.scale
                at += w.pitch


@inline
def widen_run(source: Pointer, slots: Pointer, count: int, columns: int, target: Pointer, stride: int) -> None:
    """Copy the same columns of `count` cache rows. Taking one run at a time keeps its bounds in registers."""
    for j in range(count):
        soon = row(source, slots[j + KEYS_AHEAD])
        prefetch(soon, 0)
        prefetch(soon, columns - 1)
        c = 32
        while c < columns - 1:
            prefetch(soon, c)
            c += 32
        copy_run(row(source, slots[j]), target + j * stride, columns)


@inline
def gather(
    a: Arguments, w: Work, first: int, count: int, limit: int, slots: Pointer, keys: Pointer, values: Pointer
) -> None:
    """Widen the columns that the group needs, of a tile's keys and values."""
    for j in range(count + KEYS_AHEAD):
        slots[j] = slot(a, w.sequence, key_at(a, w, min(first + j, limit - 1)))
    for index in range(a.runs):
        run = row(a.key_runs, w.group, index)
        widen_run(row(a.keys, 0, w.group) + run[0], slots, count, run[1], keys, a.key_stride)
        keys = keys + run[1]
    group = row(a.groups, w.group)
    widen_run(row(a.values, 0, w.group) + group[3], slots, count, group[4], values, a.width)


@inline
def hide(a: Arguments, w: Work, kind: int, first: int, count: int, scores: Pointer, tokens: Pointer) -> None:
    """Add the bias, and set the scores of hidden keys to -inf."""
    for r in range(w.rows if has_bias(a, w.sequence) else 0):
        biases = bias_row(a, w.sequence, w.first + r // w.heads, w.first_head + r % w.heads)
        for j in range(count):
            bias = biases[key_at(a, w, first + j)]
            scores[j * w.pitch + r] = np.float32(-np.inf) if bias <= HIDDEN else scores[j * w.pitch + r] + bias
    for j in range(count if kind == PARTIAL else 0):
        start, end = rows_seeing(a, w, first + j)
        for r in range(0, w.rows, LANES):
            token, at = load(tokens + r), scores + (j * w.pitch + r)
            store(at, if_less(token, start, -np.inf, if_less(token, end, load(at), -np.inf)))


@inline
def finish(a: Arguments, w: Work, state: Pointer) -> None:
    first_value, value_count = row(a.groups, w.group)[3], row(a.groups, w.group)[4]
    for r in range(w.rows):
        token, head = w.first + r // w.heads, w.first_head + r % w.heads
        out, mass, sums = row(a.out, token, head), state[w.pitch + r], state + (2 * w.pitch + r * a.width)
        for c in range(0, a.out_width if value_count < a.out_width else 0, LANES):
            store(out + c, splat(0), a.out_width - c)
        for c in range(0, value_count, LANES):
            store(out + (first_value + c), load(sums + c) / mass if mass != 0 else splat(0), value_count - c)
        if given(a.lse):
            row(a.lse, token)[head] = state[r] + math.log(mass) if mass != 0 else -np.inf


def attention_kernel(a: Arguments, task: int, scratch: int) -> None:
    tile, own_split, group = task // a.group_count // a.splits, task // a.group_count % a.splits, task % a.group_count
    w = find_work(a, tile, group)
    if not w.rows:
        return
    tokens = floats(scratch)
    decay, whole, part = tokens + a.max_pitch, tokens + a.state_at, tokens + (a.state_at + a.state_size)
    queries, scores, keys, values = (
        tokens + a.queries_at,
        tokens + a.scores_at,
        tokens + a.keys_at,
        tokens + a.values_at,
    )
    slots = cast(tokens + a.slots_at, "int32")
    count, limit = key_limits(a, w)
    split = TILES_IN_SPLIT * a.kv_tile
    begin, end = 0, limit
    if given(a.partials):
        begin, end, whole = own_split * split, min((own_split + 1) * split, limit), row(a.partials, task)
    clear(whole, w.rows, w.pitch, a.width)
    if begin < end:
        stage_queries(a, w, queries, tokens)
    for split_start in range(begin, end, split):
        # Merging into an empty state is exact, so the first split can build the whole state in place.
        state, empty = whole if split_start == begin else part, True
        for first in range(split_start, min(split_start + split, end), a.kv_tile):
            kind, columns = classify(a, w, first, min(first + a.kv_tile, count)), min(a.kv_tile, limit - first)
            if kind == SKIPPED:
                continue
            if empty and split_start != begin:
                clear(part, w.rows, w.pitch, a.width)
            empty = False
            gather(a, w, first, columns, limit, slots, keys, values)
            score_keys(keys, a.key_stride, columns, w.key_width, queries, w.rows, w.pitch, scores)
            hide(a, w, kind, first, columns, scores, tokens)
            absorb(state, scores, values, columns, w.rows, w.pitch, a.width, decay)
            if given(a.visits) and group == 0:
                visit = row(a.visits, tile, first // a.kv_tile)
                visit[0], visit[1] = kind, columns
        if not empty and split_start != begin:
            merge(whole, part, w.rows, w.pitch, a.width)
    if not given(a.partials):
        finish(a, w, whole)


def merge_kernel(a: Arguments, task: int, scratch: int) -> None:
    tile, group = divmod(task, a.group_count)
    w = find_work(a, tile, group)
    whole = row(a.partials, tile * a.splits * a.group_count + group)
    for split in range(1, a.splits):
        merge(whole, row(whole, split * a.group_count), w.rows, w.pitch, a.width)
    finish(a, w, whole)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def attend(
    launch: Launcher,
    queries: tuple[Tensor, Tensor],
    keys: Tensor,
    values: Tensor,
    groups: HeadGroups,
    batch: Batch,
    scale: float,
    *,
    paged: bool,
    clamp: bool,
    window: int | None,
    indices: Tensor | None,
    lse: Tensor | None,
    probe: TileProbe | None,
    out: Tensor,
) -> Tensor:
    """`queries` is two parts side by side. keys and values are [cache rows or K, groups, columns]."""
    q_tile, kv_tile = (probe.q_tile, probe.kv_tile) if probe else (ROWS // groups.heads, KV_TILE)
    q_tile = 1 if indices is not None else max(1, min(q_tile, max(batch.q_lens)))
    tiles, group_count = query_tiles(launch, batch, q_tile), len(groups.table)
    splits = -(-(key_capacity(batch) if indices is None else indices.shape[1]) // (TILES_IN_SPLIT * kv_tile))
    if q_tile > 1 or len(tiles) * group_count >= 4 * launch.threads:
        splits = 1
    pitch, width = _round_up(q_tile * groups.heads, LANES) + 2 * LANES, _round_up(groups.value_width, 4 * LANES)
    state_size, key_rows = pitch * (2 + width), kv_tile + SPARE
    sizes = [2 * pitch, 2 * state_size, groups.key_width * pitch, key_rows * pitch, key_rows * (width + LANES)]
    key_stride = groups.key_width + LANES  # room for what `copy_run` writes past a key's end
    state_at, queries_at, scores_at, values_at, keys_at, slots_at = np.cumsum([*sizes, key_rows * key_stride]).tolist()
    partials = launch.empty(len(tiles) * splits * group_count, state_size) if splits > 1 else None
    shared = {"tiles": tiles, "groups": groups.table, "group_count": group_count, "splits": splits, "width": width}
    shared |= {"partials": partials, "out": out, "out_width": out.shape[2], "lse": lse}
    launch(
        attention_kernel,
        len(tiles) * splits * group_count,
        slots_at + kv_tile + KEYS_AHEAD,
        **shared,
        **batch_arguments(batch, window, paged),
        q_latent=queries[0],
        q_rope=queries[1],
        rank=queries[0].shape[2],
        scale=float(scale),
        keys=keys,
        values=values,
        key_runs=groups.key_runs,
        runs=groups.key_runs.shape[1],
        indices=torch.int32 if indices is None else indices,
        top_k=0 if indices is None else indices.shape[1],
        visits=probe.visits if probe else torch.int32,
        clamp=clamp,
        kv_tile=kv_tile,
        key_stride=key_stride,
        max_pitch=pitch,
        state_size=state_size,
        state_at=state_at,
        queries_at=queries_at,
        scores_at=scores_at,
        values_at=values_at,
        keys_at=keys_at,
        slots_at=slots_at,
    )
    if partials is not None:
        launch(merge_kernel, len(tiles) * group_count, **shared)
    return out

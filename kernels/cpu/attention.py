"""Attention, for every path: absorbed, grouped, windowed, sparse and expanded.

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
from latentserve.kernels.cpu.jit import Absent, Arguments, Regions, floats, inline, optional
from latentserve.kernels.cpu.key_tile import KEY_BLOCK, staged_stride, transpose
from latentserve.kernels.cpu.launcher import Launcher
from latentserve.kernels.cpu.pointer import Pointer, cast, copy, given, prefetch_far, row
from latentserve.kernels.cpu.sequences import batch_arguments, bias_row, has_bias, query_tiles, slot
from latentserve.kernels.cpu.small_product import multiply
from latentserve.kernels.cpu.softmax import MASS, MIXED, PEAK, clear, merge, weigh
from latentserve.kernels.cpu.vector import LANES, if_less, load, splat, store, total
from latentserve.kernels.operands import FULL, PARTIAL, SKIPPED, TileProbe

KV_TILE = KEY_BLOCK
TILES_IN_SPLIT = 6
ROWS = 96  # (token, head) pairs in a task
KEYS_AHEAD = 32  # how far the gather prefetches


class Work(NamedTuple):
    """A query tile and a group of heads. After `group` come the entries of its row in `HeadGroups.table`."""

    sequence: int
    first: int  # rows of the batch
    end: int
    rows: int  # (token, head) pairs
    group: int
    first_head: int
    heads: int
    source: int
    key_width: int
    first_value: int
    value_width: int


@inline
def find_work(a: Arguments, tile: int, group: int) -> Work:
    t, g = row(a.tiles, tile), row(a.groups, group)
    return Work(t[0], t[1], t[2], (t[2] - t[1]) * g[1], group, g[0], g[1], g[2], g[3], g[4], g[5])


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
def scale_run(source: Pointer, count: int, factor: float, target: Pointer) -> None:
    """Up to a vector's length after the run is overwritten with zeros."""
    for c in range(0, count, LANES):
        store(target + c, load(source + c, count - c) * factor)


@inline
def stage_queries(a: Arguments, w: Work, queries: Pointer) -> None:
    """Scale the columns that the group needs, and set them side by side."""
    for r in range(w.rows):
        token, head, staged = w.first + r // w.heads, w.first_head + r % w.heads, queries + r * a.key_stride
        latent, rope = row(a.q_latent, token, head), row(a.q_rope, token, head)
        for index in range(a.runs):
            first, count = row(a.key_runs, w.group, index)[0], row(a.key_runs, w.group, index)[1]
            of_latent = max(0, min(count, a.rank - first))
            scale_run(latent + first, of_latent, a.scale, staged)
            scale_run(rope + max(0, first - a.rank), count - of_latent, a.scale, staged + of_latent)
            staged = staged + count


@inline
def copy_columns(source: Pointer, slots: Pointer, width: int, piece: int, target: Pointer, stride: int) -> None:
    """Of a vector of keys. `piece` is a constant, which makes each copy one instruction. The last piece overlaps."""
    for c in range(0, width, piece):
        at = min(c, width - piece)
        for j in range(LANES):
            prefetch_far(row(source, slots[j + KEYS_AHEAD]), c + piece - 1 if c + piece < width else width - 1)
            copy(row(source, slots[j]) + at, target + (j * stride + at), piece)


@inline
def stage_run(source: Pointer, slots: Pointer, width: int, target: Pointer, stride: int) -> None:
    for j in range(LANES):
        prefetch_far(row(source, slots[j + KEYS_AHEAD]), 0)
    if width >= 32:
        copy_columns(source, slots, width, 32, target, stride)
    elif width >= 8:
        copy_columns(source, slots, width, 8, target, stride)
    else:
        copy_columns(source, slots, width, 1, target, stride)


@inline
def widen_values(source: Pointer, slots: Pointer, width: int, target: Pointer, stride: int) -> None:
    """Of a vector of keys, with zeros up to a whole block."""
    for j in range(LANES):
        own, soon, staged = row(source, slots[j]), row(source, slots[j + KEYS_AHEAD]), target + j * stride
        prefetch_far(soon, width - 1)
        for c in range(0, width, KEY_BLOCK):
            prefetch_far(soon, c)
            prefetch_far(soon, min(c + 32, width - 1))
            if c + KEY_BLOCK <= width:
                for i in range(0, KEY_BLOCK, LANES):
                    store(staged + (c + i), load(own + (c + i)))
            else:
                for i in range(c, c + KEY_BLOCK, LANES):
                    store(staged + i, load(own + i, width - i))


@inline
def gather(a: Arguments, w: Work, first: int, count: int, limit: int, scratch: Pointer) -> None:
    """Stage the columns that the group needs, of a tile's keys and values.

    It takes a vector of keys at a time through every step, so that memory is read at an even pace.
    """
    slots, keys = cast(scratch + a.slots_at, "int32"), cast(scratch + a.keys_at, a.keys)
    for j in range(count + LANES + KEYS_AHEAD):
        slots[j] = slot(a, w.sequence, key_at(a, w, min(first + j, limit - 1)))
    for block in range(0, count, LANES):
        staged, own = keys, slots + block
        for index in range(a.runs):
            run = row(a.key_runs, w.group, index)
            stage_run(row(a.keys, 0, w.source) + run[0], own, run[1], staged, a.key_stride)
            staged = staged + run[1]
        values = scratch + (a.values_at + block * a.value_stride)
        widen_values(row(a.values, 0, w.source) + w.first_value, own, w.value_width, values, a.value_stride)
        transpose(keys, a.key_stride, w.key_width, scratch + (a.columns_at + block), a.pitch)
    for block in range(count + -count % LANES, a.pitch, LANES):  # what scratch held might be slow to multiply
        for c in range(w.key_width):
            store(scratch + (a.columns_at + c * a.pitch + block), splat(0))


@inline
def add_bias(a: Arguments, w: Work, first: int, count: int, scores: Pointer) -> None:
    for r in range(w.rows):
        biases = bias_row(a, w.sequence, w.first + r // w.heads, w.first_head + r % w.heads)
        for j in range(count):
            bias = biases[key_at(a, w, first + j)]
            scores[r * a.pitch + j] = np.float32(-np.inf) if bias <= HIDDEN else scores[r * a.pitch + j] + bias


@inline
def hide(a: Arguments, w: Work, first: int, count: int, scratch: Pointer) -> None:
    """Set the scores of hidden keys, and of those that only fill the tile, to -inf."""
    starts, ends, scores = scratch + a.starts_at, scratch + a.ends_at, scratch + a.scores_at
    for j in range(a.pitch):
        starts[j], ends[j] = rows_seeing(a, w, first + j) if j < count else (0, 0)
    for token in range(w.first, w.end):
        for _ in range(w.heads):
            for j in range(0, a.pitch, LANES):
                before_end = if_less(token, load(ends + j), load(scores + j), -np.inf)
                store(scores + j, if_less(token, load(starts + j), -np.inf, before_end))
            scores = scores + a.pitch


@inline
def absorb(a: Arguments, w: Work, kind: int, first: int, count: int, states: Pointer, scratch: Pointer) -> None:
    """Add a gathered tile to the rows' states."""
    scores, fades = scratch + a.scores_at, scratch + a.fades_at
    queries, columns = (scratch + a.queries_at, a.key_stride), (scratch + a.columns_at, a.pitch)
    multiply(queries, columns, (scores, a.pitch), w.rows, w.key_width, count, fades, True)
    if has_bias(a, w.sequence):
        add_bias(a, w, first, count, scores)
    if kind == PARTIAL or count % KEY_BLOCK:
        hide(a, w, first, count, scratch)
    weigh((states, a.state_stride), (scores, a.pitch), w.rows, count, fades)
    values, mixed = (scratch + a.values_at, a.value_stride), (states + MIXED, a.state_stride)
    multiply((scores, a.pitch), values, mixed, w.rows, count, w.value_width, fades, False)


@inline
def finish(a: Arguments, w: Work, states: Pointer) -> None:
    for r in range(w.rows):
        token, head, state = w.first + r // w.heads, w.first_head + r % w.heads, states + r * a.state_stride
        out, mass = row(a.out, token, head), total(load(state + MASS))
        for c in range(0, a.out_width if w.value_width < a.out_width else 0, LANES):
            store(out + c, splat(0), a.out_width - c)
        for c in range(0, w.value_width, LANES):
            mixed = load(state + (MIXED + c)) / mass if mass != 0 else splat(0)
            store(out + (w.first_value + c), mixed, w.value_width - c)
        if given(a.lse):
            row(a.lse, token)[head] = state[PEAK] + math.log(mass) if mass != 0 else -np.inf


def attention_kernel(a: Arguments, task: int, address: int) -> None:
    tile, own_split, group = task // a.group_count // a.splits, task // a.group_count % a.splits, task % a.group_count
    w, scratch = find_work(a, tile, group), floats(address)
    if not w.rows:
        return
    whole, part = scratch + a.whole_at, scratch + a.part_at
    count, limit = key_limits(a, w)
    split = TILES_IN_SPLIT * a.kv_tile
    begin, end = 0, limit
    if given(a.partials):
        begin, end, whole = own_split * split, min((own_split + 1) * split, limit), row(a.partials, task)
    clear(whole, w.rows, a.state_stride)
    if begin < end:
        stage_queries(a, w, scratch + a.queries_at)
    for split_start in range(begin, end, split):
        # Merging into an empty state is exact, so the first split can build the whole state in place.
        states, empty = whole if split_start == begin else part, True
        for first in range(split_start, min(split_start + split, end), a.kv_tile):
            kind, keys = classify(a, w, first, min(first + a.kv_tile, count)), min(a.kv_tile, limit - first)
            if kind == SKIPPED:
                continue
            if empty and split_start != begin:
                clear(part, w.rows, a.state_stride)
            empty = False
            gather(a, w, first, keys, limit, scratch)
            absorb(a, w, kind, first, keys, states, scratch)
            if given(a.visits) and group == 0:
                visit = row(a.visits, tile, first // a.kv_tile)
                visit[0], visit[1] = kind, keys
        if not empty and split_start != begin:
            merge(whole, part, w.rows, a.state_stride)
    if not given(a.partials):
        finish(a, w, whole)


def merge_kernel(a: Arguments, task: int, scratch: int) -> None:
    tile, group = divmod(task, a.group_count)
    w = find_work(a, tile, group)
    whole = row(a.partials, tile * a.splits * a.group_count + group)
    for split in range(1, a.splits):
        merge(whole, row(whole, split * a.group_count), w.rows, a.state_stride)
    finish(a, w, whole)


def attend(
    launch: Launcher,
    queries: tuple[Tensor | None, Tensor],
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
    """`queries` meet the first columns of a key, and its last. keys and values are [cache rows or K, G, columns]."""
    q_tile, kv_tile = (probe.q_tile, probe.kv_tile) if probe else (ROWS // groups.heads, KV_TILE)
    q_tile = 1 if indices is not None else max(1, min(q_tile, batch.query_capacity))
    tiles, group_count = query_tiles(launch, batch, q_tile), len(groups.table)
    splits = -(-(batch.key_capacity if indices is None else indices.shape[1]) // (TILES_IN_SPLIT * kv_tile))
    if q_tile > 1 or len(tiles) * group_count >= 4 * launch.threads:
        splits = 1
    rows, pitch = q_tile * groups.heads, kv_tile + -kv_tile % KEY_BLOCK
    key_stride, value_stride = staged_stride(groups.key_width), staged_stride(groups.value_width)
    width = value_stride - LANES
    scratch = Regions(
        slots=pitch + LANES + KEYS_AHEAD,
        starts=pitch,
        ends=pitch,
        fades=rows,
        queries=rows * key_stride,
        keys=LANES * key_stride,
        columns=key_stride * pitch,
        values=pitch * value_stride,
        scores=rows * pitch,
        whole=rows * (MIXED + width),
        part=rows * (MIXED + width),
    )
    (q_latent, q_rope), tasks = queries, len(tiles) * group_count
    partials = launch.empty(tasks * splits, rows * (MIXED + width)) if splits > 1 else None
    shared = {"tiles": tiles, "groups": groups.table, "group_count": group_count, "splits": splits}
    shared |= {"partials": optional(partials), "state_stride": MIXED + width}
    shared |= {"out": out, "out_width": out.shape[2], "lse": optional(lse)}
    launch(
        attention_kernel,
        tasks * splits,
        scratch.size,
        **scratch.starts,
        **shared,
        **batch_arguments(batch, window, paged),
        q_latent=optional(q_latent, q_rope.dtype),
        q_rope=q_rope,
        rank=keys.shape[2] - q_rope.shape[2],
        scale=float(scale),
        keys=keys,
        values=values,
        key_runs=groups.key_runs,
        runs=groups.key_runs.shape[1],
        indices=optional(indices, torch.int32),
        top_k=0 if indices is None else indices.shape[1],
        visits=probe.visits if probe else Absent(torch.int32),
        clamp=clamp,
        kv_tile=kv_tile,
        pitch=pitch,
        key_stride=key_stride,
        value_stride=value_stride,
    )
    launch(merge_kernel, tasks if splits > 1 else 0, **shared)
    return out

"""Attention, for every path: absorbed, grouped, windowed, sparse and expanded.

A task takes a tile of query tokens and a group of heads, or in a decode step a band of groups, and walks the keys in
tiles. Tiles form splits, whose states are merged in order. When short chunks leave threads idle, each split becomes a
task of its own, and a second launch merges the same states in the same order.
"""

import math

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.cpu.attention.head_groups import HeadGroups
from latentserve.kernels.cpu.attention.key_tile import KEY_STRIP, VALUE_STRIP, InRows, KeyTile, find_keys, list_keys
from latentserve.kernels.cpu.attention.sequences import batch_arguments, has_bias, query_tiles
from latentserve.kernels.cpu.attention.softmax import MASS, MIXED, PEAK, clear, merge, weigh
from latentserve.kernels.cpu.attention.tile_walk import Work, add_bias, classify, find_work, hide, key_limits
from latentserve.kernels.cpu.attention.turned import FEW_ROWS, Turned
from latentserve.kernels.cpu.runtime.jit import Absent, Arguments, Regions, floats, inline, optional
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Pointer, given, row
from latentserve.kernels.cpu.simd.transpose import KEY_BLOCK, staged_stride
from latentserve.kernels.cpu.simd.vector import LANES, exp, lane, load, splat, store, total
from latentserve.kernels.operands import PARTIAL, SKIPPED, TileProbe

KV_TILE = KEY_BLOCK
TILES_IN_SPLIT = 6
ROWS = 96  # (token, head) pairs in a task
MERGED_ROWS = 4
BAND = 32  # groups that share the work of finding a tile's keys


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
def absorb(
    a: Arguments, w: Work, t: KeyTile, kind: int, first: int, queries: Pointer, states: Pointer, scratch: Pointer
) -> None:
    """Add a tile of keys to the rows' states."""
    scores = scratch + a.scores_at
    a.products.score(a, w, t, queries, scratch)
    if has_bias(a, w.sequence):
        add_bias(a, w, first, t.length, scores)
    if kind == PARTIAL or t.length % KEY_BLOCK:
        hide(a, w, first, t.length, scratch)
    weigh((states, a.state_stride), (scores, a.pitch), w.rows, t.length, scratch + a.fades_at)
    a.products.mix(a, w, t, (states + MIXED, a.state_stride), scratch)


@inline
def finish(a: Arguments, w: Work, states: Pointer, first: int, end: int) -> None:
    for r in range(first, end):
        token, head, state = w.first + r // w.heads, w.first_head + r % w.heads, states + r * a.state_stride
        out, mass = row(a.out, token, head), total(load(state + MASS))
        peak, fade = state[PEAK], np.float32(1)
        if given(a.sink_logits):
            peak = max(peak, a.sink_logits[head])
            fade = lane(exp(splat(state[PEAK] - peak)), 0)
            mass = mass * fade + lane(exp(splat(a.sink_logits[head] - peak)), 0)
        for c in range(0, a.out_width if w.value_width < a.out_width else 0, LANES):
            store(out + c, splat(0), a.out_width - c)
        for c in range(0, w.value_width, LANES):
            mixed = load(state + (MIXED + c)) * fade / mass if mass != 0 else splat(0)
            store(out + (w.first_value + c), mixed, w.value_width - c)
        if given(a.lse):
            row(a.lse, token)[head] = peak + math.log(mass) if mass != 0 else -np.inf


def attention_kernel(a: Arguments, task: int, address: int) -> None:
    tile, band, own_split = task // a.splits // a.bands, task // a.splits % a.bands * a.band, task % a.splits
    w, scratch, members = find_work(a, tile, band), floats(address), min(a.band, a.group_count - band)
    if not w.rows:
        return
    whole, part, queries = scratch + a.whole_at, scratch + a.part_at, scratch + a.queries_at
    size, split = a.rows * a.state_stride, TILES_IN_SPLIT * a.kv_tile
    count, limit = key_limits(a, w)
    begin, end = 0, limit
    if given(a.partials):
        begin, end = own_split * split, min((own_split + 1) * split, limit)
        whole = row(a.partials, (tile * a.splits + own_split) * a.group_count + band)
    if begin and begin >= end:
        for member in range(members):
            whole[member * size + PEAK] = -np.inf
        return
    held = w.rows if members == 1 else members * a.rows
    clear(whole, held, a.state_stride)
    for member in range(members):
        stage_queries(a, find_work(a, tile, band + member), queries + member * a.rows * a.key_stride)
    for split_start in range(begin, end, split):
        # Merging into an empty state is exact, so the first split can build the whole state in place.
        states, empty = whole if split_start == begin else part, True
        for first in range(split_start, min(split_start + split, end), a.kv_tile):
            kind, keys = classify(a, w, first, min(first + a.kv_tile, count)), min(a.kv_tile, limit - first)
            if kind == SKIPPED:
                continue
            if empty and split_start != begin:
                clear(part, held, a.state_stride)
            empty = False
            list_keys(a, w, first, limit, scratch)
            for member in range(members):
                own, staged = find_work(a, tile, band + member), queries + member * a.rows * a.key_stride
                t = find_keys(a, own, keys, limit - first, scratch)
                absorb(a, own, t, kind, first, staged, states + member * size, scratch)
            if given(a.visits) and band == 0:
                visit = row(a.visits, tile, first // a.kv_tile)
                visit[0], visit[1] = kind, keys
        if not empty and split_start != begin:
            merge(whole, part, held, a.state_stride)
    for member in range(0 if given(a.partials) else members):
        own = find_work(a, tile, band + member)
        finish(a, own, whole + member * size, 0, own.rows)


def merge_kernel(a: Arguments, task: int, scratch: int) -> None:
    """A task merges a few rows. A split that has no keys left only its first peak."""
    (tile, group), first = divmod(task // a.row_parts, a.group_count), task % a.row_parts * MERGED_ROWS
    w = find_work(a, tile, group)
    whole, rows = row(a.partials, tile * a.splits * a.group_count + group), min(MERGED_ROWS, w.rows - first)
    for split in range(1, a.splits):
        other = row(whole, split * a.group_count)
        if other[PEAK] != -np.inf:
            merge(whole + first * a.state_stride, other + first * a.state_stride, rows, a.state_stride)
    finish(a, w, whole, first, first + rows)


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
    turned: bool = False,
    scales: Tensor | None = None,
    sink_logits: Tensor | None = None,
) -> Tensor:
    """`queries` meet the first columns of a key, and its last. keys and values are [pages, page_size, G, columns].

    Unpaged, each key is a page. An int8 cache has `scales` [cache rows, G, 2]. `turned` keys are those of a
    `TransposedKeyCache`, with each block's cut into 16 equal runs.
    """
    q_tile, kv_tile = (probe.q_tile, probe.kv_tile) if probe else (ROWS // groups.heads, KV_TILE)
    q_tile = 1 if indices is not None else max(1, min(q_tile, batch.query_capacity))
    tiles, group_count = query_tiles(launch, batch, q_tile), len(groups.table)
    splits = -(-(batch.key_capacity if indices is None else indices.shape[1]) // (TILES_IN_SPLIT * kv_tile))
    rows, pitch = q_tile * groups.heads, kv_tile + -kv_tile % KEY_BLOCK
    for_each_thread = len(tiles) * group_count * max(1, splits // 2) // launch.threads  # half the splits may be empty
    band = max(1, min(BAND, group_count, for_each_thread)) if rows <= FEW_ROWS else 1
    bands = -(-group_count // band)
    if len(tiles) * bands >= 4 * launch.threads:
        splits = 1
    key_stride, width = staged_stride(groups.key_width), groups.value_width + -groups.value_width % VALUE_STRIP
    scratch = Regions(
        slots=4 * pitch,
        key_rows=4 * pitch,
        value_rows=4 * pitch,
        scales=2 * pitch,
        fetched=2,
        starts=pitch,
        ends=pitch,
        fades=rows,
        queries=band * rows * key_stride,
        strip=(max(KEY_STRIP, VALUE_STRIP) + LANES) * pitch,
        scores=rows * pitch,
        whole=band * rows * (MIXED + width),
        part=band * rows * (MIXED + width),
    )
    (q_latent, q_rope), tasks = queries, len(tiles) * group_count
    partials = launch.empty(tasks * splits, rows * (MIXED + width)) if splits > 1 else None
    shared = {"tiles": tiles, "groups": groups.table, "group_count": group_count, "splits": splits}
    shared |= {"partials": optional(partials), "state_stride": MIXED + width}
    shared |= {"out": out, "out_width": out.shape[2], "lse": optional(lse), "sink_logits": optional(sink_logits)}
    launch(
        attention_kernel,
        len(tiles) * bands * splits,
        scratch.size,
        **scratch.starts,
        **shared,
        **batch_arguments(batch, window, paged),
        q_latent=optional(q_latent, q_rope.dtype),
        q_rope=q_rope,
        rank=keys.shape[3] - q_rope.shape[2],
        scale=float(scale),
        products=Turned() if turned else InRows(),
        keys=keys[:, 0],
        values=values[:, 0],
        values_apart=values is not keys,
        scales=optional(scales, torch.bfloat16),
        key_columns=keys.shape[3],
        key_page=keys.stride(0),
        key_row=keys.stride(1),
        value_page=values.stride(0),
        value_row=values.stride(1),
        key_runs=groups.key_runs,
        runs=groups.key_runs.shape[1],
        indices=optional(indices, torch.int32),
        top_k=0 if indices is None else indices.shape[1],
        visits=probe.visits if probe else Absent(torch.int32),
        clamp=clamp,
        kv_tile=kv_tile,
        pitch=pitch,
        key_stride=key_stride,
        rows=rows,
        band=band,
        bands=bands,
    )
    row_parts = -(-rows // MERGED_ROWS)
    launch(merge_kernel, tasks * row_parts if splits > 1 else 0, row_parts=row_parts, **shared)
    return out

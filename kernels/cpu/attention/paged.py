"""Flash attention for every path: absorbed MLA, grouped-query attention (GQA), sliding windows, sparse and expanded.

A task takes a tile of query tokens and a group of heads, and walks the keys in tiles. In a decode step it takes a
*band* of several groups, which share the work of finding each tile's keys.

Key tiles form splits of a fixed size, whose softmax states are merged in order. When there are too few tasks for the
threads, each split becomes a task of its own, as in flash-decoding, and a second launch merges the same states in the
same order. So attention is batch-invariant.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.caches import PagedCache
from latentserve.kernels.cpu.attention import head_groups
from latentserve.kernels.cpu.attention.floats import FloatGemms
from latentserve.kernels.cpu.attention.head_groups import HeadGroups, Strips
from latentserve.kernels.cpu.attention.integers import QUERY_WORDS, STRIP_WORDS, IntegerGemms
from latentserve.kernels.cpu.attention.key_tile import VALUE_STRIP, KeyTile, list_keys, open_tile
from latentserve.kernels.cpu.attention.masks import (
    Extremes,
    KeyRange,
    add_bias,
    apply_mask,
    cap_scores,
    classify,
    find_extremes,
    find_key_range,
    narrowed,
)
from latentserve.kernels.cpu.attention.one_row import OneRowGemms
from latentserve.kernels.cpu.attention.tiles import (
    ACC,
    ROW_MAX,
    ROW_SUM,
    AttentionArgs,
    AttentionScratch,
    Plan,
    TileGemms,
    Work,
    clear_states,
    find_work,
    merge_states,
    softmax_step,
    token_and_head,
)
from latentserve.kernels.cpu.batch import BatchView, has_bias, list_query_tiles
from latentserve.kernels.cpu.kv_cache import cpu_cache
from latentserve.kernels.cpu.runtime.arguments import Null, partition
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.hadamard import hadamard_in_place
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, floats_at, is_given, row
from latentserve.kernels.cpu.simd.transpose import KEY_BLOCK, staged_stride
from latentserve.kernels.cpu.simd.vector import LANES, exp, lane, load, reduce_add, splat, store
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import PARTIAL, SKIPPED, Support, TileProbe
from latentserve.kernels.ops import Ops

KV_TILE = KEY_BLOCK
TILES_PER_SPLIT = 6
ROWS = 96  # the most (token, head) pairs in a query tile of one head group
TALL_ROWS = 192  # the same, for keys without pages
TASKS_PER_THREAD = 4  # enough to keep the threads evenly busy
MERGED_ROWS = 4  # the rows that one task of `merge_kernel` takes
FEW_ROWS = 8  # a task with no more rows than this takes a band of head groups
MAX_BAND = 32  # the most head groups in a band


@inline
def attend_tile(
    a: AttentionArgs, w: Work, t: KeyTile, e: Extremes, first: int, queries: Pointer, states: Pointer, scratch: Pointer
) -> None:
    """Add the key tile that starts at `first` to the rows' softmax states."""
    scores = scratch + a.regions.scores
    states = states + w.first_row * a.plan.state_stride
    a.gemms.qk(a, w, t, queries, scratch)
    if a.softcap:
        cap_scores(a, w, scores)
    if has_bias(a.batch, w.sequence):
        add_bias(a, w, first, t.length, scratch)
    if classify(w, e, False) == PARTIAL or t.length % KEY_BLOCK:
        apply_mask(a, w, first, t.length, scratch)
    softmax_step((states, a.plan.state_stride), (scores, a.pitch), w.rows, t.length, scratch + a.regions.alphas)
    a.gemms.pv(a, w, t, (states + ACC, a.plan.state_stride), scratch)


@inline
def write_output(plan: Plan, w: Work, states: Pointer, first: int, end: int) -> None:
    """Normalise the states of the rows from `first` up to `end`, and write their results."""
    for r in range(first, end):
        token, head = token_and_head(w, r)
        state = states + r * plan.state_stride
        row_max = state[ROW_MAX]
        row_sum = reduce_add(load(state + ROW_SUM))
        alpha = np.float32(1)
        if is_given(plan.sink_logits):
            row_max = max(row_max, plan.sink_logits[head])
            alpha = lane(exp(splat(state[ROW_MAX] - row_max)), 0)
            row_sum = row_sum * alpha + lane(exp(splat(plan.sink_logits[head] - row_max)), 0)
        if plan.uses_hadamard:
            hadamard_in_place(state + ACC, w.value_width)
        out = row(plan.out, token, head)
        if w.value_width < plan.out_width:
            for c in range(0, plan.out_width, LANES):
                store(out + c, splat(0), plan.out_width - c)
        for c in range(0, w.value_width, LANES):
            result = load(state + (ACC + c)) * alpha / row_sum if row_sum != 0 else splat(0)
            store(out + (w.first_value + c), result, w.value_width - c)
        if is_given(plan.lse):
            row(plan.lse, token)[head] = row_max + math.log(row_sum) if row_sum != 0 else -np.inf


@inline
def key_range_of(a: AttentionArgs, w: Work, tile: int, scratch: Pointer) -> KeyRange:
    """Find a query tile's range of keys, unless this thread's last task had the same tile and has kept it."""
    kept = cast(scratch + a.regions.key_range, "int32")
    if cast(scratch + a.regions.staged_for, "int32")[0] // a.num_bands != tile:
        kept[0], kept[1], kept[2] = find_key_range(a, w)
    return KeyRange(kept[0], kept[1], kept[2])


def attention_kernel(a: AttentionArgs, task: int, address: int) -> None:
    plan = a.plan
    scratch = floats_at(address)
    tile = task // plan.splits // a.num_bands
    first_group = task // plan.splits % a.num_bands * a.band
    groups_in_band = min(a.band, plan.num_groups - first_group)
    w = find_work(plan, tile, first_group)
    if not w.rows:
        return
    group_states = a.max_rows * plan.state_stride  # the size of one member's states
    group_queries = a.max_rows * a.query_stride
    split_keys = TILES_PER_SPLIT * a.kv_tile
    first_seen, limit, num_keys = key_range_of(a, w, tile, scratch)
    queries = scratch + a.regions.queries
    staged_for = cast(scratch + a.regions.staged_for, "int32")
    if staged_for[0] != task // plan.splits:  # the splits of one query tile share its staged queries
        staged_for[0] = task // plan.splits
        for member in range(groups_in_band):
            work = find_work(plan, tile, first_group + member)
            a.gemms.stage_queries(a, work, queries + member * group_queries, scratch)

    begin = 0
    end = limit
    merged = scratch + a.regions.merged
    if is_given(plan.partials):
        split = task % plan.splits
        begin = split * split_keys
        end = min(begin + split_keys, limit)
        merged = row(plan.partials, (tile * plan.splits + split) * plan.num_groups + first_group)
    if begin and begin >= end:
        for member in range(groups_in_band):
            merged[member * group_states + ROW_MAX] = -np.inf  # so that the merge passes over this split
        return

    num_states = w.rows if groups_in_band == 1 else groups_in_band * a.max_rows
    clear_states(merged, num_states, plan.state_stride)
    begin = max(begin, first_seen - first_seen % split_keys)
    for split_start in range(begin, end, split_keys):
        # Merging into an empty state is exact, so the first split can build the merged state in place.
        in_place = split_start == begin
        states = merged if in_place else scratch + a.regions.split
        is_empty = True
        for first in range(max(split_start, first_seen), min(split_start + split_keys, end), a.kv_tile):
            extremes = find_extremes(a, w, first, min(first + a.kv_tile, num_keys))
            kind = classify(w, extremes, a.clamp)
            if kind == SKIPPED:
                continue
            if is_empty and not in_place:
                clear_states(states, num_states, plan.state_stride)
            is_empty = False
            length = min(a.kv_tile, limit - first)
            list_keys(a, w, first, limit, scratch)
            for member in range(groups_in_band):
                work = find_work(plan, tile, first_group + member)
                if a.clamp:
                    work = narrowed(work, extremes)
                next_work = find_work(plan, tile, first_group + (member + 1) % groups_in_band)
                t = open_tile(a, work, next_work, length, scratch)
                member_queries = queries + member * group_queries
                attend_tile(a, work, t, extremes, first, member_queries, states + member * group_states, scratch)
            if is_given(a.visits) and first_group == 0:
                visit = row(a.visits, tile, first // a.kv_tile)
                visit[0] = kind
                visit[1] = length
        if not is_empty and not in_place:
            merge_states(merged, states, num_states, plan.state_stride)

    if not is_given(plan.partials):
        for member in range(groups_in_band):
            work = find_work(plan, tile, first_group + member)
            write_output(plan, work, merged + member * group_states, 0, work.rows)


class MergeArgs(NamedTuple):
    plan: Plan
    tasks_per_group: int


def merge_kernel(a: MergeArgs, task: int, scratch: int) -> None:
    """Merge a few rows' splits, in order. A split with no keys is marked by a `row_max` of -inf in its first row."""
    plan = a.plan
    tile, group = divmod(task // a.tasks_per_group, plan.num_groups)
    first = task % a.tasks_per_group * MERGED_ROWS
    w = find_work(plan, tile, group)
    rows = min(MERGED_ROWS, w.rows - first)
    merged = row(plan.partials, tile * plan.splits * plan.num_groups + group)
    offset = first * plan.state_stride
    for split in range(1, plan.splits):
        other = row(merged, split * plan.num_groups)
        if other[ROW_MAX] != -np.inf:
            merge_states(merged + offset, other + offset, rows, plan.state_stride)
    write_output(plan, w, merged, first, first + rows)


def stacked(tensor: Tensor) -> Tensor:
    """View [T, H, width] as [1, T, H, width]. A tensor that has an axis for its sequences stays as it is."""
    return tensor if tensor.ndim == 4 else tensor[None]


def sequence_gap(tensor: Tensor) -> int:
    """Return how much further each sequence of [B, T, H, width] starts from the last than if they were packed."""
    return tensor.stride(0) - tensor.shape[1] * tensor.stride(1) if len(tensor) > 1 else 0


class KeysAndValues(NamedTuple):
    """A cache as the kernel reads it. Without pages, the first axis is the sequence, or 1 if they are packed."""

    keys: Tensor  # [pages, page_size, G, key columns]
    values: Tensor  # [pages, page_size, G, value columns]
    scales: Tensor | None = None  # of an `IntegerCache`
    paged: bool = True
    uses_hadamard: bool = False
    transposed: bool = False  # if so, only the strides of the first three axes say where a code is

    @classmethod
    def of(cls, cache: PagedCache, groups: int) -> "KeysAndValues":
        readable = cpu_cache(cache)
        if isinstance(readable, Tensor):
            rows = readable.unflatten(2, (groups, -1))
            return cls(rows, rows)
        keys = values = codes = readable.codes.transpose(1, 2)
        if readable.transposed:
            page_stride, _, group_stride, _ = codes.stride()
            keys = codes.as_strided(codes.shape, (page_stride, 4 // codes.itemsize, group_stride, 1))
            values = codes.as_strided(codes.shape, (page_stride, readable.rank, group_stride, 1))
        return cls(keys, values, readable.scales, uses_hadamard=readable.uses_hadamard, transposed=readable.transposed)

    @property
    def has_heads_together(self) -> bool:
        """Whether a tile's KV heads lie near each other, so that a band of them is one stream of reads."""
        return self.paged or self.keys.stride(2) < self.keys.stride(1)

    def page_stride(self, tensor: Tensor) -> int:
        return tensor.stride(0) if self.paged else sequence_gap(tensor)

    @property
    def gemms(self) -> TileGemms:
        return FloatGemms() if self.scales is None else IntegerGemms(self.keys.itemsize, self.transposed)


def _attend(
    launch: Launcher,
    q_latent: Tensor | None,
    q_rope: Tensor,
    kv: KeysAndValues,
    groups: HeadGroups,
    batch: Batch,
    scale: float,
    *,
    window: int | None,
    lse: Tensor | None,
    probe: TileProbe | None,
    clamp: bool,
    out: Tensor,
    indices: Tensor | None = None,
    sink_logits: Tensor | None = None,
    softcap: float | None = None,
) -> None:
    """Cut attention into tasks, and launch it. `q_latent` multiplies a key's first columns, and `q_rope` its last."""
    kv_tile = probe.kv_tile if probe else KV_TILE
    # Taller tiles share the staging of each key tile among more rows, which pays most where keys are narrow floats.
    is_tall = not kv.paged and out.shape[0] * out.shape[1] >= TASKS_PER_THREAD * launch.threads * TALL_ROWS
    q_tile = probe.q_tile if probe else (TALL_ROWS if is_tall else ROWS) // groups.heads
    q_tile = 1 if indices is not None else max(1, min(q_tile, batch.query_capacity))
    tiles = list_query_tiles(launch, batch, q_tile)
    rows = q_tile * groups.heads
    num_groups = len(groups.table)

    max_keys = batch.key_capacity if indices is None else indices.shape[1]
    splits = -(-max_keys // (TILES_PER_SPLIT * kv_tile))
    work_per_thread = len(tiles) * num_groups * max(1, splits // 2) // launch.threads  # half the splits may be empty
    band = max(1, min(MAX_BAND, num_groups, work_per_thread)) if rows <= FEW_ROWS and kv.has_heads_together else 1
    num_bands = -(-num_groups // band)
    if len(tiles) * num_bands >= TASKS_PER_THREAD * launch.threads:  # then each task walks all its splits
        splits = 1

    is_in_whole_strips = groups.key_width % VALUE_STRIP == groups.value_width % VALUE_STRIP == 0
    is_one_row = rows == 1 and not kv.paged and q_latent is None and is_in_whole_strips
    pitch = kv_tile + -kv_tile % KEY_BLOCK
    num_runs = groups.key_runs.shape[1]
    query_stride = staged_stride(groups.key_width) if kv.scales is None else num_runs * QUERY_WORDS
    state_stride = ACC + groups.value_width + -groups.value_width % VALUE_STRIP
    regions, scratch = partition(
        AttentionScratch(
            staged_for=1,
            key_range=3,
            key_offsets=4 * pitch,
            value_offsets=4 * pitch,
            scale_offsets=4 * pitch,
            scales=2 * pitch,
            prefetched=2,
            starts=pitch,
            ends=pitch,
            alphas=rows,
            queries=band * rows * query_stride,
            strip=(max(STRIP_WORDS, VALUE_STRIP) + LANES) * pitch,
            scores=rows * pitch,
            prob_codes=rows * pitch // 2,
            prob_scales=rows,
            merged=band * rows * state_stride,
            split=band * rows * state_stride,
        )
    )
    plan = Plan(
        tiles=tiles,
        groups=groups.table,
        num_groups=num_groups,
        splits=splits,
        partials=launch.empty(len(tiles) * num_groups * splits, rows * state_stride) if splits > 1 else None,
        state_stride=state_stride,
        out=out,
        out_width=out.shape[2],
        lse=lse,
        sink_logits=sink_logits,
        uses_hadamard=kv.uses_hadamard,
    )
    arguments = AttentionArgs(
        plan=plan,
        batch=BatchView.of(batch, window, kv.paged),
        gemms=OneRowGemms() if is_one_row else kv.gemms,
        q_latent=Null(q_rope.dtype) if q_latent is None else stacked(q_latent)[0],
        q_rope=stacked(q_rope)[0],
        rank=kv.keys.shape[3] - q_rope.shape[-1] if q_latent is None else q_latent.shape[-1],
        q_latent_gap=0 if q_latent is None else sequence_gap(stacked(q_latent)),
        q_rope_gap=sequence_gap(stacked(q_rope)),
        scale=scale,
        softcap=softcap or 0,
        keys=kv.keys[:, 0],
        values=kv.values[:, 0],
        values_apart=not kv.paged,
        scales=kv.scales,
        key_columns=kv.keys.shape[3],
        key_page_stride=kv.page_stride(kv.keys),
        key_row_stride=kv.keys.stride(1),
        value_page_stride=kv.page_stride(kv.values),
        value_row_stride=kv.values.stride(1),
        scale_page_stride=0 if kv.scales is None else kv.scales.stride(0),
        key_runs=groups.key_runs,
        num_runs=num_runs,
        indices=indices,
        top_k=0 if indices is None else indices.shape[1],
        visits=probe.visits if probe else None,
        clamp=clamp,
        whole_vectors=kv.paged and indices is None and batch.page_size % LANES == 0 and kv_tile % LANES == 0,
        kv_tile=kv_tile,
        pitch=pitch,
        query_stride=query_stride,
        max_rows=rows,
        band=band,
        num_bands=num_bands,
        regions=regions,
    )
    launch(attention_kernel, len(tiles) * num_bands * splits, arguments, scratch)
    merge = MergeArgs(plan, tasks_per_group=-(-rows // MERGED_ROWS))
    launch(merge_kernel, len(tiles) * num_groups * merge.tasks_per_group if splits > 1 else 0, merge)


@implements(Ops.attend_grouped)
def attend_grouped(
    launch: Launcher,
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
    _, heads, rank = out.shape
    kv = KeysAndValues.of(cache, groups)
    key_width = q_rope.shape[2] + (0 if q_latent is None else rank)
    scored = kv.keys.shape[3] - key_width, key_width  # the last columns of each key
    strips = None if kv.scales is None else Strips(rank, q_rope.shape[2], kv.gemms.key_strip, kv.uses_hadamard)
    if support:
        grouped_heads = head_groups.by_support(support, strips)
    else:
        grouped_heads = head_groups.by_kv_head(heads, groups, (scored,), rank, strips)
    _attend(
        launch,
        q_latent,
        q_rope,
        kv,
        grouped_heads,
        batch,
        scale,
        window=window,
        lse=lse,
        probe=probe,
        clamp=clamp,
        out=out,
        indices=indices,
        sink_logits=sink_logits,
    )


@implements(Ops.attend_expanded)
def attend_expanded(
    launch: Launcher,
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
    _, heads, value_width = out.shape
    kv = KeysAndValues(stacked(keys), stacked(values), paged=False)
    width = keys.shape[-1]
    key_runs = ((0, width),) if q_latent is None else ((0, value_width), (value_width, width))
    _attend(
        launch,
        q_latent,
        queries,
        kv,
        head_groups.by_kv_head(heads, keys.shape[-2], key_runs, value_width),
        batch,
        scale,
        window=window,
        lse=lse,
        probe=probe,
        clamp=clamp,
        out=out,
        sink_logits=sink_logits,
        softcap=softcap,
    )

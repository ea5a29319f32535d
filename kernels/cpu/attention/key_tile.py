"""Finding a tile's keys in the paged cache, and prefetching the tile that the task reads next.

The GEMMs prefetch a few keys between each two blocks of their work, so that memory is read while the arithmetic runs.

A *group* is some heads that read the same columns (`head_groups.py`). A *band* is the groups that one task takes.
"""

from typing import NamedTuple

from latentserve.kernels.cpu.attention.masks import key_at
from latentserve.kernels.cpu.attention.tiles import AttentionArgs, Work
from latentserve.kernels.cpu.batch import slot_of
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.target import CACHE_LINE
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, is_given, itemsize, prefetch, row
from latentserve.kernels.cpu.simd.transpose import KEY_BLOCK
from latentserve.kernels.cpu.simd.vector import LANES

VALUE_STRIP = KEY_BLOCK  # the columns of the values that are staged at once


class Prefetch(NamedTuple):
    """The part of the cache that the task reads next: some columns of a tile's keys, and of their values."""

    first_key: int  # where that tile starts in `KeyTile`'s lists of offsets
    kv_head: int
    keys: Pointer
    key_columns: int
    values: Pointer
    value_columns: int  # 0 if the values are among the keys' columns
    scales: Pointer
    keys_per_call: int  # of `prefetch_some`
    progress: Pointer  # one int64: how many keys have been prefetched


class KeyTile(NamedTuple):
    """A tile of keys, and what to prefetch while it is multiplied. Its pointers are regions of `AttentionScratch`."""

    length: int
    key_offsets: Pointer  # the offset in `a.keys` of each key of this tile, and then of the next tile
    value_offsets: Pointer
    scale_offsets: Pointer
    ahead: Prefetch


@inline
def list_neighbours(a: AttentionArgs, w: Work, index: int, j: int, count: int, scratch: Pointer) -> None:
    """List `count` keys that lie together in a page, from the sequence's key at `index`, at place `j` of the lists."""
    key_offsets = cast(scratch + a.regions.key_offsets, "int64") + j
    value_offsets = cast(scratch + a.regions.value_offsets, "int64") + j
    scale_offsets = cast(scratch + a.regions.scale_offsets, "int64") + j
    slot = slot_of(a.batch, w.sequence, key_at(a, w, index))
    page = slot >> a.batch.page_bits
    within = slot & ((1 << a.batch.page_bits) - 1)
    for i in range(count):
        key_offsets[i] = page * a.key_page_stride + (within + i) * a.key_row_stride
    for i in range(count):
        value_offsets[i] = page * a.value_page_stride + (within + i) * a.value_row_stride
    for i in range(count):
        scale_offsets[i] = page * a.scale_page_stride + (within + i) * 2


@inline
def list_unpaged_keys(a: AttentionArgs, w: Work, first: int, limit: int, scratch: Pointer) -> None:
    key_offsets = cast(scratch + a.regions.key_offsets, "int64")
    value_offsets = cast(scratch + a.regions.value_offsets, "int64")
    first_key = a.batch.cu_seqlens_k[w.sequence]
    for j in range(2 * a.pitch):
        key_offsets[j] = w.sequence * a.key_page_stride + (first_key + min(first + j, limit - 1)) * a.key_row_stride
    for j in range(2 * a.pitch):
        key = first_key + min(first + j, limit - 1)
        value_offsets[j] = w.sequence * a.value_page_stride + key * a.value_row_stride


@inline
def list_keys(a: AttentionArgs, w: Work, first: int, limit: int, scratch: Pointer) -> None:
    """List the cache offsets of this key tile and the next. Past `limit`, some other slot of the cache stands in."""
    if not is_given(a.batch.page_table):
        list_unpaged_keys(a, w, first, limit, scratch)
    elif a.whole_vectors:
        for j in range(0, 2 * a.pitch, LANES):
            list_neighbours(a, w, first + j if first + j < limit else first, j, LANES, scratch)
    else:
        for j in range(2 * a.pitch):
            list_neighbours(a, w, first + j if first + j < limit else first, j, 1, scratch)


@inline
def cdiv(size: int, block: int) -> int:
    return (size + block - 1) // block


@inline
def rows_between_prefetches(w: Work) -> int:
    return 6 if w.rows <= 24 else 48


@inline
def plan_prefetch(a: AttentionArgs, w: Work, next_work: Work, length: int, scratch: Pointer) -> Prefetch:
    """Plan to prefetch for `next_work`: a later group of the band on the same keys, or the first on the next tile."""
    first = row(a.key_runs, next_work.group, 0)[0]
    end = first
    for index in range(a.num_runs):
        run = row(a.key_runs, next_work.group, index)
        end = max(end, run[0] + run[1])
    value_columns = next_work.value_width
    if a.values_apart:
        first = 0
        end = a.key_columns
    elif next_work.first_value + value_columns >= first:  # the two meet, so one run covers both
        first = min(first, next_work.first_value)
        end = max(end, next_work.first_value + value_columns)
        value_columns = 0
    strips = cdiv(w.key_width, a.gemms.key_strip) + cdiv(w.value_width, VALUE_STRIP)
    calls_per_strip = cdiv(length, LANES) + cdiv(w.rows, rows_between_prefetches(w))
    progress = cast(scratch + a.regions.prefetched, "int64")
    progress[0] = 0
    return Prefetch(
        0 if next_work.group > w.group else length,
        next_work.kv_head,
        row(a.keys, 0, next_work.kv_head) + first,
        end - first,
        row(a.values, 0, next_work.kv_head) + next_work.first_value,
        value_columns,
        row(a.scales, 0, next_work.kv_head),
        cdiv(KEY_BLOCK, max(1, strips * calls_per_strip)),
        progress,
    )


@inline
def open_tile(a: AttentionArgs, w: Work, next_work: Work, length: int, scratch: Pointer) -> KeyTile:
    """Make a group's view of the first `length` listed keys."""
    return KeyTile(
        length,
        cast(scratch + a.regions.key_offsets, "int64"),
        cast(scratch + a.regions.value_offsets, "int64"),
        cast(scratch + a.regions.scale_offsets, "int64"),
        plan_prefetch(a, w, next_work, length, scratch),
    )


@inline
def prefetch_run(p: Pointer, count: int) -> None:
    for c in range(0, count, CACHE_LINE // itemsize(p)):
        prefetch(p, c)
    prefetch(p, count - 1)


@inline
def prefetch_some(a: AttentionArgs, t: KeyTile) -> None:
    """Prefetch a few more keys. The tile's four pages take turns, because memory is read faster as several streams."""
    p = t.ahead
    if a.gemms.transposed:  # its GEMMs prefetch the codes themselves, as they read each only once
        for key in range(0, KEY_BLOCK, LANES):
            prefetch(p.scales, t.scale_offsets[p.first_key + key])
        return
    first = p.progress[0]
    end = min(first + p.keys_per_call, KEY_BLOCK)
    p.progress[0] = end
    for number in range(first, end):
        j = p.first_key + (number & 3) * LANES + (number >> 2)
        prefetch_run(p.keys + t.key_offsets[j], p.key_columns)
        if p.value_columns:
            prefetch_run(p.values + t.value_offsets[j], p.value_columns)
        if is_given(p.scales):
            prefetch(p.scales, t.scale_offsets[j])

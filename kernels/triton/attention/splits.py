"""Which keys each query tile visits: the causal clamp, and the skipping of key tiles that the 2-vec mask hides.

A split is a fixed number of key tiles, counted from key 0. Once a step, one kernel reads the mask and lists each query
tile's splits, without those in which it sees nothing. A split's entry has a queue of the key tiles to visit, so
attention's loop needs no branch around its loads, and the compiler can fetch one tile during the dots of another.

Key tiles cover positions in a sequence's list of keys. A position is the key's own index, except under sparse
attention, where `selected` points to the list of keys that the indexer chose for the token.

Without `CLAMP`, no key tile is skipped. A probe is a `TileProbe`, which sets the tile sizes and records each visit.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.triton.attention import masks, tiles
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, kernel, once_a_step

FIELDS = tl.constexpr(6)  # of a split's entry, which `load_split` names
KEYS_AT_ONCE = 2048  # about how many keys of the mask are read in each iteration


class Splits(NamedTuple):
    """The splits that each query tile visits, in key order. A tile that sees no key has one, with no visits."""

    query_tiles: Tensor  # [query tiles, 3] int32
    counts: Tensor  # [query tiles] int32: how many splits each has, or 0 for a bucket's spare tiles
    entries: Tensor  # [query tiles, the most splits, FIELDS] int64
    mask_bits: Tensor  # [T, words] int32: which keys each token sees, written only for masked tiles

    @property
    def arguments(self) -> dict[str, Any]:
        return {
            "query_tiles": self.query_tiles,
            "split_entries": self.entries,
            "max_splits": self.entries.shape[1],
            "mask_bits": self.mask_bits,
            "words_per_token": self.mask_bits.shape[1],
        }


@triton.jit
def load_split(split_entries: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Return how many key tiles of a split to visit, and the split as `queued_key_tile` takes it."""
    entry = split_entries + FIELDS * index
    num_visits = tl.load(entry).to(tl.int32)
    start = tl.load(entry + 1).to(tl.int32)
    limit = tl.load(entry + 2).to(tl.int32)  # the query tile's causal clamp
    queue = tl.load(entry + 3)  # the numbers of the key tiles to visit, in 4 bits each
    masked_tiles = tl.load(entry + 4).to(tl.int32)  # a bit for each key tile, set if it has words in `mask_bits`
    full_tiles = tl.load(entry + 5).to(tl.int32)  # for a probe: set if every row sees all the keys that it has
    return num_visits, (start, limit, queue, masked_tiles, full_tiles)


@triton.jit
def queued_key_tile(split: tl.tuple, visit: tl.tensor, KV_TILE: tl.constexpr) -> tl.tuple:
    """Return the first and the end position of this visit's key tile, and whether it is masked and is full."""
    split_start, limit, queue, masked_tiles, full_tiles = split
    tile = ((queue >> (4 * visit)) & 15).to(tl.int32)
    start = split_start + tile * KV_TILE
    return start, tl.minimum(start + KV_TILE, limit), ((masked_tiles >> tile) & 1) == 1, ((full_tiles >> tile) & 1) == 1


@triton.jit
def keys_at(positions: tl.tensor, key_mask: tl.tensor, selected: tl.tensor) -> tl.tuple:
    """Return the keys at some positions, and a mask of the positions that have one."""
    if selected is not None:
        positions = tl.load(selected + positions, mask=key_mask, other=-1)
        key_mask = positions >= 0
    return positions, key_mask


@triton.jit
def causal_clamp(
    mask: tl.tensor,
    selected: tl.tensor,
    num_keys: tl.tensor,
    q_start: tl.tensor,
    q_end: tl.tensor,
    CLAMP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return one past the last position that the query tile sees."""
    limit = tl.full((), 0, tl.int32)
    scanned_from = num_keys
    while scanned_from > limit:
        scanned_from -= BLOCK
        positions = scanned_from + tl.arange(0, BLOCK)
        keys, is_needed = keys_at(positions, positions >= 0, selected)
        if CLAMP:
            start, end = masks.load_visible_rows(mask, keys, is_needed)
            is_needed = tl.maximum(start, q_start) < tl.minimum(end, q_end)
        limit = tl.max(tl.where(is_needed, positions + 1, 0), 0)
    return limit


@triton.jit
def store_mask_words(
    words: tl.tensor,
    mask: tl.tensor,
    selected: tl.tensor,
    tokens: tl.tensor,
    row_mask: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    KV_TILE: tl.constexpr,
) -> None:
    """Write each token's bits for one key tile. Those from `stop` on are zeros."""
    for offset in range(0, KV_TILE, masks.WORD):
        positions = start + offset + tl.arange(0, masks.WORD)
        keys, key_mask = keys_at(positions, positions < stop, selected)
        tl.store(words + offset // masks.WORD, masks.pack_word(mask, tokens, keys, key_mask), mask=row_mask)


@kernel
def list_splits_kernel(
    query_tiles: tl.tensor,
    cu_seqlens_k: tl.tensor,
    visible_rows: tl.tensor,
    indices: tl.tensor,
    indices_stride: tl.int64,
    top_k: tl.int32,
    split_counts: tl.tensor,
    split_entries: tl.tensor,
    max_splits: tl.int32,
    mask_bits: tl.tensor,
    words_per_token: tl.int32,
    PADDED_Q_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    PADDED_KV_TILE: tl.constexpr,
    TILES_PER_SPLIT: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    CLAMP: tl.constexpr,
) -> None:
    """Each program classifies one query tile's key tiles as skipped, partial or full, a few splits at a time."""
    SPLIT: tl.constexpr = TILES_PER_SPLIT * KV_TILE
    tile = tl.program_id(0)
    sequence, q_start, q_end = tiles.load_query_tile(query_tiles, tile)
    if q_start >= q_end:
        tl.store(split_counts + tile, 0)
        return
    first_key = tl.load(cu_seqlens_k + sequence)
    mask = visible_rows + 2 * first_key
    selected = None if indices is None else indices + q_start * indices_stride
    num_keys = tl.load(cu_seqlens_k + sequence + 1) - first_key if indices is None else top_k
    limit = causal_clamp(mask, selected, num_keys, q_start, q_end, CLAMP, BLOCK=512)

    tokens = q_start + tl.arange(0, PADDED_Q_TILE)
    key_tiles = tl.arange(0, TILES_PER_SPLIT)[None, :]
    within = tl.arange(0, triton.next_power_of_2(KV_TILE))[None, None, :]
    count = tl.full((), 0, tl.int32)
    for first in range(0, tl.maximum(limit, 1), BLOCK_SPLITS * SPLIT):
        split_starts = first + tl.arange(0, BLOCK_SPLITS) * SPLIT
        tile_starts = split_starts[:, None] + key_tiles * KV_TILE
        positions = tile_starts[:, :, None] + within
        keys, key_mask = keys_at(positions, (within < KV_TILE) & (positions < num_keys), selected)
        start, end = masks.load_visible_rows(mask, keys, key_mask)

        is_full = tl.min((((start <= q_start) & (q_end <= end)) | ~key_mask).to(tl.int32), 2)
        is_visited = tile_starts < limit
        if CLAMP:
            is_visited &= (q_start < tl.max(end, 2)) & (q_end > tl.min(start, 2))
        # A full tile needs a mask too if its keys do not fill its blocks of BLOCK_N, at the clamp or under a probe.
        is_masked = (is_full == 0) | (tile_starts + PADDED_KV_TILE > limit) | (PADDED_KV_TILE > KV_TILE)

        visits_so_far = tl.cumsum(is_visited.to(tl.int32), 1)
        num_visits = tl.max(visits_so_far, 1)
        queued = key_tiles.to(tl.int64) << (4 * tl.maximum(visits_so_far - 1, 0))

        is_listed = (num_visits > 0) | (tl.maximum(split_starts, limit) == 0)  # the first, if the tile sees no key
        entries = split_entries + FIELDS * (tile * max_splits + count + tl.cumsum(is_listed.to(tl.int32), 0) - 1)
        tl.store(entries, num_visits, mask=is_listed)
        tl.store(entries + 1, split_starts, mask=is_listed)
        tl.store(entries + 2, limit, mask=is_listed)
        tl.store(entries + 3, tl.sum(tl.where(is_visited, queued, 0), 1), mask=is_listed)
        tl.store(entries + 4, tl.sum(is_masked.to(tl.int32) << key_tiles, 1), mask=is_listed)
        tl.store(entries + 5, tl.sum(is_full << key_tiles, 1), mask=is_listed)
        count += tl.sum(is_listed.to(tl.int32), 0)

        # Few tiles are masked, so they are taken one by one.
        masked_starts = tl.where(is_visited & is_masked, tile_starts, limit)
        tile_start = tl.min(masked_starts)
        while tile_start < limit:
            words = masks.tile_words(mask_bits, words_per_token, tokens, tile_start, KV_TILE)
            stop = tl.minimum(tile_start + KV_TILE, limit)
            store_mask_words(words, mask, selected, tokens, tokens < q_end, tile_start, stop, KV_TILE)
            tile_start = tl.min(tl.where(masked_starts > tile_start, masked_starts, limit))
    tl.store(split_counts + tile, count)


def list_splits(
    launch: Launcher, batch: Batch, window: int | None, indices: Tensor | None, tiling: policy.Tiling, clamp: bool
) -> Splits:
    max_keys = batch.key_capacity if batch.bucketed else max(batch.kv_lens)
    if indices is not None:
        max_keys = indices.shape[1]
    query_tiles = tiles.list_query_tiles(launch, batch, tiling.q_tile)
    mask = batch.cu_seqlens_k, batch.visible_rows[window]
    return _list_splits(launch, query_tiles, *mask, indices, len(batch.slots), max_keys, tiling, clamp)


@once_a_step
def _list_splits(
    launch: Launcher,
    query_tiles: Tensor,
    cu_seqlens_k: Tensor,
    visible_rows: Tensor,
    indices: Tensor | None,
    num_tokens: int,
    max_keys: int,
    tiling: policy.Tiling,
    clamp: bool,
) -> Splits:
    num_tiles = len(query_tiles)
    max_splits = max(1, cdiv(max_keys, tiling.split))
    entries = query_tiles.new_empty((num_tiles, max_splits, FIELDS.value), dtype=torch.int64)
    words_per_token = cdiv(max_keys, tiling.kv_tile) * cdiv(tiling.kv_tile, masks.WORD.value)
    mask_bits = query_tiles.new_empty((num_tokens, words_per_token))
    splits = Splits(query_tiles, query_tiles.new_empty(num_tiles), entries, mask_bits)
    launch(
        list_splits_kernel,
        (num_tiles,),
        policy.LIST_CONFIG,
        cu_seqlens_k=cu_seqlens_k,
        visible_rows=visible_rows,
        **selection_arguments(indices),
        top_k=0 if indices is None else indices.shape[1],
        split_counts=splits.counts,
        **splits.arguments,
        PADDED_Q_TILE=policy.padded(tiling.q_tile, least=1),
        KV_TILE=tiling.kv_tile,
        PADDED_KV_TILE=cdiv(tiling.kv_tile, tiling.block_n) * tiling.block_n,
        TILES_PER_SPLIT=tiling.tiles_per_split,
        BLOCK_SPLITS=policy.padded(KEYS_AT_ONCE // tiling.split, least=1),
        CLAMP=clamp,
    )
    return splits


def selection_arguments(indices: Tensor | None) -> dict[str, Any]:
    return {"indices": indices, "indices_stride": 0 if indices is None else indices.stride(0)}

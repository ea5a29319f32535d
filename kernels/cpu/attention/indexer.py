"""The indexer of DeepSeek's sparse attention (DSA). A task scores one token's visible keys, and keeps the top k."""

from typing import NamedTuple

from torch import Tensor

from latentserve.kernels.batch import HIDDEN, Batch
from latentserve.kernels.cpu.batch import BatchView, bias_row, has_bias, kv_len_of, list_query_tiles, slot_of
from latentserve.kernels.cpu.runtime.arguments import partition
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, copy, floats_at, row
from latentserve.kernels.cpu.simd.small_gemm import OVERWRITE, small_gemm
from latentserve.kernels.cpu.simd.transpose import KEY_BLOCK, staged_stride, transpose
from latentserve.kernels.cpu.simd.vector import LANES, fma, load, maximum, splat, store
from latentserve.kernels.cpu.topk import BINS, find_cutoff, is_kept
from latentserve.kernels.dispatch import implements
from latentserve.kernels.ops import Ops


class IndexerScratch(NamedTuple):
    visible: int  # int32: the keys that the token sees
    scores: int  # the score of each visible key
    candidates: int  # int32: the list that `find_cutoff` narrows
    bins: int  # int64: the histogram of `find_cutoff`
    queries: int  # [heads, stride]
    keys: int  # [KEY_BLOCK, stride], in the cache's format
    transposed_keys: int  # [stride, KEY_BLOCK]
    head_scores: int  # [heads, KEY_BLOCK]


class IndexerArgs(NamedTuple):
    batch: BatchView
    tiles: Pointer  # query tiles of one token each, which give a token's sequence
    queries: Pointer
    head_weights: Pointer
    cache: Pointer
    out: Pointer
    top_k: int
    heads: int
    width: int
    stride: int
    regions: IndexerScratch


@inline
def list_visible(batch: BatchView, sequence: int, token: int, visible: Pointer) -> int:
    """List the keys that a token sees, and return how many they are."""
    count = 0
    for key in range(kv_len_of(batch, sequence)):
        bounds = row(batch.visible_rows, batch.cu_seqlens_k[sequence] + key)
        is_hidden = has_bias(batch, sequence) and bias_row(batch, sequence, token, 0)[key] <= HIDDEN
        if bounds[1] <= token < bounds[0] and not is_hidden:
            visible[count] = key
            count += 1
    return count


@inline
def score_keys(a: IndexerArgs, sequence: int, token: int, visible: Pointer, count: int, scratch: Pointer) -> None:
    """Score the listed keys. The op's constant factors change no order, so they are left out."""
    queries = scratch + a.regions.queries
    keys = cast(scratch + a.regions.keys, a.cache)
    transposed = scratch + a.regions.transposed_keys
    head_scores = scratch + a.regions.head_scores
    head_weights = row(a.head_weights, token)
    for head in range(a.heads):
        for c in range(a.width):
            queries[head * a.stride + c] = row(a.queries, token, head)[c]
    for first in range(0, count, KEY_BLOCK):
        for j in range(KEY_BLOCK):
            slot = slot_of(a.batch, sequence, visible[min(first + j, count - 1)])
            copy(row(a.cache, slot), keys + j * a.stride, a.width)
        for j in range(0, KEY_BLOCK, LANES):
            transpose(keys + j * a.stride, a.stride, a.width, transposed + j, KEY_BLOCK)
        left = queries, a.stride
        right = transposed, KEY_BLOCK
        small_gemm(left, right, (head_scores, KEY_BLOCK), a.heads, a.width, KEY_BLOCK, head_scores, OVERWRITE)
        for j in range(0, KEY_BLOCK, LANES):
            score = splat(0)
            for head in range(a.heads):
                score = fma(maximum(load(head_scores + (head * KEY_BLOCK + j)), 0), head_weights[head], score)
            store(scratch + (a.regions.scores + first + j), score)


def select_keys_kernel(a: IndexerArgs, token: int, address: int) -> None:
    scratch = floats_at(address)
    sequence = row(a.tiles, token)[0]
    out = row(a.out, token)
    visible = cast(scratch + a.regions.visible, "int32")
    count = list_visible(a.batch, sequence, token, visible)
    if count <= a.top_k:
        for i in range(a.top_k):
            out[i] = visible[i] if i < count else -1
        return

    score_keys(a, sequence, token, visible, count, scratch)
    scores = scratch + a.regions.scores
    candidates = cast(scratch + a.regions.candidates, "int32")
    bins = cast(scratch + a.regions.bins, "int64")
    for i in range(count):
        candidates[i] = i
    # A top-k by count reads no masses, so `bins` stands in for them.
    cutoff = find_cutoff(scores, count, bins, False, a.top_k, candidates, bins)
    num_chosen = 0
    for i in range(count):
        if is_kept(scores, i, cutoff):
            out[num_chosen] = visible[i]
            num_chosen += 1


@implements(Ops.select_keys)
def select_keys(
    launch: Launcher,
    queries: Tensor,
    head_weights: Tensor,
    cache: Tensor,
    batch: Batch,
    top_k: int,
    window: int | None,
    out: Tensor,
) -> None:
    tokens, heads, width = queries.shape
    stride = staged_stride(width)
    regions, scratch = partition(
        IndexerScratch(
            visible=batch.key_capacity,
            scores=batch.key_capacity + KEY_BLOCK,
            candidates=batch.key_capacity,
            bins=2 * BINS,
            queries=heads * stride,
            keys=KEY_BLOCK * stride,
            transposed_keys=stride * KEY_BLOCK,
            head_scores=heads * KEY_BLOCK,
        )
    )
    arguments = IndexerArgs(
        batch=BatchView.of(batch, window),
        tiles=list_query_tiles(launch, batch, 1),
        queries=queries,
        head_weights=head_weights,
        cache=cache.view(-1, width),
        out=out,
        top_k=top_k,
        heads=heads,
        width=width,
        stride=stride,
        regions=regions,
    )
    launch(select_keys_kernel, tokens, arguments, scratch)

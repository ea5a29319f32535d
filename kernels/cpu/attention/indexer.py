"""The sparse-attention indexer: each task scores one token's visible keys, and keeps the best."""

from torch import Tensor

from latentserve.kernels.batch import HIDDEN, Batch
from latentserve.kernels.cpu.attention.sequences import batch_arguments, bias_row, has_bias, query_tiles, slot
from latentserve.kernels.cpu.ranking import DIGITS, find_cut, is_kept
from latentserve.kernels.cpu.runtime.jit import Arguments, Regions, floats, inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, copy, row
from latentserve.kernels.cpu.simd.small_product import FRESH, multiply
from latentserve.kernels.cpu.simd.transpose import KEY_BLOCK, staged_stride, transpose
from latentserve.kernels.cpu.simd.vector import LANES, fma, load, maximum, splat, store


@inline
def list_visible(a: Arguments, sequence: int, token: int, candidates: Pointer) -> int:
    first, count = a.cu_seqlens_k[sequence], 0
    for key in range(a.cu_seqlens_k[sequence + 1] - first):
        bounds = row(a.visible_rows, first + key)
        hidden = has_bias(a, sequence) and bias_row(a, sequence, token, 0)[key] <= HIDDEN
        if bounds[1] <= token < bounds[0] and not hidden:
            candidates[count] = key
            count += 1
    return count


@inline
def score_keys(a: Arguments, sequence: int, token: int, candidates: Pointer, count: int, scratch: Pointer) -> None:
    """The contract's constant factors change no order, so they are left out."""
    queries, columns, by_head = scratch + a.queries_at, scratch + a.columns_at, scratch + a.by_head_at
    keys, scores = cast(scratch + a.keys_at, a.cache), scratch + a.scores_at
    for head in range(a.heads):
        for c in range(a.width):
            queries[head * a.stride + c] = row(a.queries, token, head)[c]
    for first in range(0, count, KEY_BLOCK):
        for j in range(KEY_BLOCK):
            copy(row(a.cache, slot(a, sequence, candidates[min(first + j, count - 1)])), keys + j * a.stride, a.width)
        for j in range(0, KEY_BLOCK, LANES):
            transpose(keys + j * a.stride, a.stride, a.width, columns + j, KEY_BLOCK)
        left, right, out = (queries, a.stride), (columns, KEY_BLOCK), (by_head, KEY_BLOCK)
        multiply(left, right, out, a.heads, a.width, KEY_BLOCK, by_head, FRESH)
        for j in range(0, KEY_BLOCK, LANES):
            score = splat(0)
            for head in range(a.heads):
                score = fma(maximum(load(by_head + (head * KEY_BLOCK + j)), 0), row(a.head_weights, token)[head], score)
            store(scores + (first + j), score)


def select_keys_kernel(a: Arguments, token: int, scratch: int) -> None:
    sequence, chosen = row(a.tiles, token)[0], row(a.chosen, token)
    candidates, scores = cast(floats(scratch) + a.candidates_at, "int32"), floats(scratch) + a.scores_at
    count = list_visible(a, sequence, token, candidates)
    if count <= a.top_k:
        for place in range(a.top_k):
            chosen[place] = candidates[place] if place < count else -1
        return
    score_keys(a, sequence, token, candidates, count, floats(scratch))
    running, bins = cast(floats(scratch) + a.running_at, "int32"), cast(floats(scratch) + a.bins_at, "int64")
    for i in range(count):
        running[i] = i
    cut, place = find_cut(scores, count, bins, False, a.top_k, running, bins), 0
    for i in range(count):
        if is_kept(scores, i, cut):
            chosen[place] = candidates[i]
            place += 1


def select_keys(
    launch: Launcher,
    queries: Tensor,
    head_weights: Tensor,
    cache: Tensor,
    batch: Batch,
    top_k: int,
    window: int | None,
    chosen: Tensor,
) -> Tensor:
    tokens, heads, width = queries.shape
    stride = staged_stride(width)
    scratch = Regions(
        candidates=batch.key_capacity,
        scores=batch.key_capacity + KEY_BLOCK,
        running=batch.key_capacity,
        bins=2 * DIGITS,
        queries=heads * stride,
        keys=KEY_BLOCK * stride,
        columns=stride * KEY_BLOCK,
        by_head=heads * KEY_BLOCK,
    )
    launch(
        select_keys_kernel,
        tokens,
        scratch.size,
        **scratch.starts,
        **batch_arguments(batch, window),
        tiles=query_tiles(launch, batch, 1),
        queries=queries,
        head_weights=head_weights,
        cache=cache.view(-1, width),
        chosen=chosen,
        top_k=top_k,
        heads=heads,
        width=width,
        stride=stride,
    )
    return chosen

"""The sparse-attention indexer: each task scores one token's visible keys, and keeps the best."""

import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.bias import HIDDEN
from latentserve.kernels.cpu.jit import Arguments, floats, inline
from latentserve.kernels.cpu.launcher import Launcher
from latentserve.kernels.cpu.pointer import Pointer, cast, row
from latentserve.kernels.cpu.sequences import (
    batch_arguments,
    bias_row,
    copy_run,
    has_bias,
    key_capacity,
    query_tiles,
    slot,
)
from latentserve.kernels.cpu.softmax import SPARE, score_keys
from latentserve.kernels.cpu.target import LANES
from latentserve.kernels.cpu.vector import fma, load, maximum, splat, total

KEYS_AT_ONCE = 24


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
def rank_keys(a: Arguments, sequence: int, token: int, candidates: Pointer, count: int, ranks: Pointer) -> None:
    """Score the candidates, as integers in the order of the scores. The constant factors change no order."""
    queries = cast(ranks, "float32") + a.capacity
    by_head, keys = queries + a.width * a.pitch, queries + (a.width + KEYS_AT_ONCE + SPARE) * a.pitch
    for head in range(a.pitch):
        for c in range(a.width):
            queries[c * a.pitch + head] = row(a.queries, token, head)[c] if head < a.heads else 0
    for first in range(0, count, KEYS_AT_ONCE):
        some = min(KEYS_AT_ONCE, count - first)
        for j in range(some):
            copy_run(row(a.cache, slot(a, sequence, candidates[first + j])), keys + j * a.width, a.width)
        score_keys(keys, a.width, some, a.width, queries, a.heads, a.pitch, by_head)
        for j in range(some):
            score = splat(0)
            for head in range(0, a.heads, LANES):
                weights = load(row(a.head_weights, token) + head, a.heads - head)
                score = fma(maximum(load(by_head + (j * a.pitch + head)), 0), weights, score)
            cast(ranks, "float32")[first + j] = total(score)
            bits = ranks[first + j]
            ranks[first + j] = bits if bits >= 0 else -(bits & 0x7FFFFFFF)


@inline
def count_from(ranks: Pointer, count: int, lowest: int) -> int:
    found = 0
    for i in range(count):
        found += ranks[i] >= lowest
    return found


def select_keys_kernel(a: Arguments, token: int, scratch: int) -> None:
    sequence, chosen = row(a.tiles, token)[0], row(a.chosen, token)
    candidates = cast(floats(scratch), "int32")
    ranks, count = candidates + a.capacity, list_visible(a, sequence, token, candidates)
    if count <= a.top_k:
        for place in range(a.top_k):
            chosen[place] = candidates[place] if place < count else -1
        return
    rank_keys(a, sequence, token, candidates, count, ranks)
    # Find the rank of the last key to be kept, one bit at a time.
    lowest = -(1 << 31)
    for bit in range(31, -1, -1):
        if count_from(ranks, count, lowest + (1 << bit)) >= a.top_k:
            lowest += 1 << bit
    ties, place = a.top_k - count_from(ranks, count, lowest + 1), 0
    for i in range(count):
        if ranks[i] > lowest or (ranks[i] == lowest and ties > 0):
            ties -= ranks[i] == lowest
            chosen[place] = candidates[i]
            place += 1


def select_keys(
    launch: Launcher, queries: Tensor, head_weights: Tensor, cache: Tensor, batch: Batch, top_k: int, window: int | None
) -> Tensor:
    tokens, heads, width = queries.shape
    chosen, pitch, capacity = (
        launch.empty(tokens, top_k, dtype=torch.int32),
        heads + -heads % LANES,
        key_capacity(batch),
    )
    launch(
        select_keys_kernel,
        tokens,
        2 * capacity + width * pitch + (KEYS_AT_ONCE + SPARE) * (pitch + width) + LANES,
        **batch_arguments(batch, window),
        tiles=query_tiles(launch, batch, 1),
        queries=queries,
        head_weights=head_weights,
        cache=cache.view(-1, width),
        chosen=chosen,
        top_k=top_k,
        heads=heads,
        width=width,
        pitch=pitch,
        capacity=capacity,
    )
    return chosen

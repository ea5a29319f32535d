"""Writing to the paged cache: rows as they are, turned, rounded to int8, or normed and rotated on the way."""

import numpy as np
from torch import Tensor

from latentserve.kernels.caches import HEADROOM, TRANSPOSED_PAGE_SIZE, Int8Cache, PagedCache, TransposedKeyCache
from latentserve.kernels.cpu.attention.rope import angles, rope_arguments, turn
from latentserve.kernels.cpu.rows import norm_arguments, norm_row
from latentserve.kernels.cpu.runtime.jit import Arguments, inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Pointer, row
from latentserve.kernels.cpu.simd.vector import LANES, lane, largest, load, magnitude, maximum, splat, store, total
from latentserve.kernels.operands import Norm, Rope


@inline
def round_part(values: Pointer, count: int, steps: Pointer, scale: Pointer) -> None:
    peak, spoiled = splat(0), splat(0)
    for c in range(0, count, LANES):
        some = load(values + c, count - c)
        peak, spoiled = maximum(peak, magnitude(some)), spoiled + some * 0
    scale[0] = lane(largest(peak), 0) * np.float32(HEADROOM) + total(spoiled)  # NaN if any value is
    for c in range(0, count, LANES):
        store(steps + c, load(values + c, count - c) / scale[0] if scale[0] > 0 else splat(0), count - c)


def scatter_int8_kernel(a: Arguments, token: int, scratch: int) -> None:
    for group in range(a.groups if a.slots[token] >= 0 else 0):
        values, steps = row(a.rows, token) + group * a.width, row(a.steps, a.slots[token]) + group * a.width
        scales = row(a.scales, a.slots[token], group)
        round_part(values, a.rank, steps, scales)
        round_part(values + a.rank, a.width - a.rank, steps + a.rank, scales + 1)


def scatter_turned_kernel(a: Arguments, token: int, scratch: int) -> None:
    page, within = divmod(a.slots[token], TRANSPOSED_PAGE_SIZE)
    for group in range(a.groups if a.slots[token] >= 0 else 0):
        source, block = row(a.rows, token) + group * a.width, row(a.blocks, page, group)
        value = block + ((a.width - a.rank) * TRANSPOSED_PAGE_SIZE + within * a.rank)
        for c in range(0, a.rank, LANES):
            store(value + c, load(source + c, a.rank - c), a.rank - c)
        for c in range(a.rank, a.width, 2):
            pair = block + ((c - a.rank) * TRANSPOSED_PAGE_SIZE + 2 * within)
            pair[0], pair[1] = source[c], source[c + 1]


def scatter_kernel(a: Arguments, token: int, scratch: int) -> None:
    if a.slots[token] >= 0:
        source, target = row(a.rows, token), row(a.cache, a.slots[token])
        for c in range(0, a.width, LANES):
            store(target + c, load(source + c, a.width - c), a.width - c)


def scatter(launch: Launcher, rows: Tensor, slots: Tensor, cache: PagedCache) -> None:
    tokens, width = rows.shape
    if isinstance(cache, Int8Cache):
        parts = {"steps": cache.codes.view(-1, width), "scales": cache.scales.view(-1, cache.groups, 2)}
        sizes = {"groups": cache.groups, "width": width // cache.groups, "rank": cache.rank}
        launch(scatter_int8_kernel, tokens, rows=rows, slots=slots, **parts, **sizes)
    elif isinstance(cache, TransposedKeyCache):
        sizes = {"groups": cache.groups, "width": width // cache.groups, "rank": cache.rank}
        launch(scatter_turned_kernel, tokens, rows=rows, slots=slots, blocks=cache.blocks, **sizes)
    else:
        launch(scatter_kernel, tokens, rows=rows, slots=slots, cache=cache.view(-1, width), width=width)


def write_cache_kernel(a: Arguments, token: int, scratch: int) -> None:
    if a.slots[token] >= 0:
        kv, target = row(a.kv, token), row(a.cache, a.slots[token])
        norm_row(a, kv, target, a.rank)
        cos, sin = angles(a, token, scratch)
        turn(a, kv + a.rank, target + a.rank, cos, sin)


def write_cache(
    launch: Launcher, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: Tensor
) -> None:
    launch(
        write_cache_kernel,
        len(kv),
        kv.shape[1],
        kv=kv,
        slots=slots,
        cache=cache.view(-1, kv.shape[1]),
        rank=len(norm.weight),
        **norm_arguments(norm),
        **rope_arguments(rope, positions),
    )

"""RoPE, and writing tokens to the paged KV cache in each of its layouts. A task takes one token."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from latentserve.kernels.caches import HEADROOM, TRANSPOSED_PAGE_SIZE, Int8Cache, PagedCache, TransposedKeyCache
from latentserve.kernels.cpu.elementwise import OptionalNorm, norm_row
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Pointer, floats_at, row
from latentserve.kernels.cpu.simd.vector import LANES, fabs, lane, load, maximum, reduce_add, reduce_max, splat, store
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import Norm, Rope
from latentserve.kernels.ops import Ops


class Rotary(NamedTuple):
    """A `Rope` with the tokens' positions, as kernels take it."""

    table: Pointer
    axes: Pointer
    interleaved: bool
    pairs: int
    positions: Pointer
    three_axes: bool

    @classmethod
    def of(cls, rope: Rope, positions: Tensor) -> "Rotary":
        return cls(rope.table, rope.axes, rope.interleaved, len(rope.axes), positions, positions.ndim == 2)


@inline
def gather_cos_sin(rope: Rotary, token: int, scratch: Pointer) -> tuple[Pointer, Pointer]:
    """Copy to scratch the cosine and the sine of each frequency at the token's position."""
    cos = scratch
    sin = scratch + rope.pairs
    positions = row(rope.positions, token)
    for i in range(rope.pairs):
        position = positions[rope.axes[i] if rope.three_axes else 0]
        cos[i] = row(rope.table, position, 0)[i]
        sin[i] = row(rope.table, position, 1)[i]
    return cos, sin


@inline
def rotate_head(rope: Rotary, x: Pointer, out: Pointer, cos: Pointer, sin: Pointer) -> None:
    if rope.interleaved:
        for i in range(rope.pairs):
            first = x[2 * i]
            second = x[2 * i + 1]
            cosine = cos[i]
            sine = sin[i]
            out[2 * i] = first * cosine - second * sine
            out[2 * i + 1] = second * cosine + first * sine
    else:
        for i in range(0, rope.pairs, LANES):
            count = rope.pairs - i
            firsts = load(x + i, count)
            seconds = load(x + (rope.pairs + i), count)
            cosines = load(cos + i, count)
            sines = load(sin + i, count)
            store(out + i, firsts * cosines - seconds * sines, count)
            store(out + (rope.pairs + i), seconds * cosines + firsts * sines, count)


class RotateArgs(NamedTuple):
    x: Pointer
    out: Pointer
    heads: int
    rope: Rotary


def rotate_kernel(a: RotateArgs, token: int, scratch: int) -> None:
    cos, sin = gather_cos_sin(a.rope, token, floats_at(scratch))
    for head in range(a.heads):
        rotate_head(a.rope, row(a.x, token, head), row(a.out, token, head), cos, sin)


@implements(Ops.rotate)
def rotate(launch: Launcher, x: Tensor, rope: Rope, positions: Tensor, out: Tensor) -> None:
    tokens, heads, width = x.shape
    launch(rotate_kernel, tokens, RotateArgs(x, out, heads, Rotary.of(rope, positions)), scratch=width)


class WriteCacheArgs(NamedTuple):
    kv: Pointer
    slots: Pointer
    cache: Pointer
    rank: int
    norm: OptionalNorm
    rope: Rotary


def write_cache_kernel(a: WriteCacheArgs, token: int, scratch: int) -> None:
    if a.slots[token] < 0:
        return
    kv = row(a.kv, token)
    target = row(a.cache, a.slots[token])
    norm_row(a.norm, kv, target, a.rank)
    cos, sin = gather_cos_sin(a.rope, token, floats_at(scratch))
    rotate_head(a.rope, kv + a.rank, target + a.rank, cos, sin)


@implements(Ops.write_cache)
def write_cache(
    launch: Launcher, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: Tensor
) -> None:
    tokens, width = kv.shape
    rotary = Rotary.of(rope, positions)
    arguments = WriteCacheArgs(kv, slots, cache.view(-1, width), len(norm.weight), OptionalNorm.of(norm), rotary)
    launch(write_cache_kernel, tokens, arguments, scratch=width)


class ScatterArgs(NamedTuple):
    rows: Pointer
    slots: Pointer
    cache: Pointer
    width: int  # of one group
    groups: int = 1
    rank: int = 0
    scales: Pointer = None  # of an int8 cache


def scatter_kernel(a: ScatterArgs, token: int, scratch: int) -> None:
    if a.slots[token] < 0:
        return
    source = row(a.rows, token)
    target = row(a.cache, a.slots[token])
    for c in range(0, a.width, LANES):
        store(target + c, load(source + c, a.width - c), a.width - c)


@inline
def quantize_to_int8(values: Pointer, count: int, codes: Pointer, scale: Pointer) -> None:
    absmax = splat(0)
    nan_if_not_finite = splat(0)  # NaN if any value is NaN or infinite, and else 0
    for c in range(0, count, LANES):
        vector = load(values + c, count - c)
        absmax = maximum(absmax, fabs(vector))
        nan_if_not_finite += vector * 0
    scale[0] = lane(reduce_max(absmax), 0) * np.float32(HEADROOM) + reduce_add(nan_if_not_finite)
    for c in range(0, count, LANES):
        store(codes + c, load(values + c, count - c) / scale[0] if scale[0] > 0 else splat(0), count - c)


def scatter_int8_kernel(a: ScatterArgs, token: int, scratch: int) -> None:
    slot = a.slots[token]
    if slot < 0:
        return
    for group in range(a.groups):
        values = row(a.rows, token) + group * a.width
        codes = row(a.cache, slot) + group * a.width
        scales = row(a.scales, slot, group)
        quantize_to_int8(values, a.rank, codes, scales)
        quantize_to_int8(values + a.rank, a.width - a.rank, codes + a.rank, scales + 1)


def scatter_transposed_kernel(a: ScatterArgs, token: int, scratch: int) -> None:
    if a.slots[token] < 0:
        return
    page, within = divmod(a.slots[token], TRANSPOSED_PAGE_SIZE)
    for group in range(a.groups):
        source = row(a.rows, token) + group * a.width
        block = row(a.cache, page, group)
        value = block + ((a.width - a.rank) * TRANSPOSED_PAGE_SIZE + within * a.rank)
        for c in range(0, a.rank, LANES):
            store(value + c, load(source + c, a.rank - c), a.rank - c)
        for c in range(a.rank, a.width, 2):
            pair = block + ((c - a.rank) * TRANSPOSED_PAGE_SIZE + 2 * within)
            pair[0] = source[c]
            pair[1] = source[c + 1]


@implements(Ops.scatter)
def scatter(launch: Launcher, rows: Tensor, slots: Tensor, cache: PagedCache) -> None:
    tokens, width = rows.shape
    if isinstance(cache, Int8Cache):
        codes = cache.codes.view(-1, width)
        scales = cache.scales.view(-1, cache.groups, 2)
        arguments = ScatterArgs(rows, slots, codes, width // cache.groups, cache.groups, cache.rank, scales)
        launch(scatter_int8_kernel, tokens, arguments)
    elif isinstance(cache, TransposedKeyCache):
        arguments = ScatterArgs(rows, slots, cache.blocks, width // cache.groups, cache.groups, cache.rank)
        launch(scatter_transposed_kernel, tokens, arguments)
    else:
        launch(scatter_kernel, tokens, ScatterArgs(rows, slots, cache.view(-1, width), width))

"""RoPE, and writing tokens to the paged KV cache in each of its layouts. A task takes one token."""

from typing import NamedTuple

from torch import Tensor

from latentserve.kernels.caches import HEADROOM, INT16_NORM, Int8Cache, IntegerCache, PagedCache
from latentserve.kernels.cpu.elementwise import OptionalNorm, norm_row
from latentserve.kernels.cpu.runtime.jit import inline, routine
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.hadamard import hadamard_in_place
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, floats_at, has_format, is_given, itemsize, row
from latentserve.kernels.cpu.simd.vector import (
    LANES,
    Vector,
    abs_max,
    fma,
    lane,
    load,
    maximum,
    reduce_abs_max,
    reduce_add,
    splat,
    sqrt,
    store,
)
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import Norm, Rope
from latentserve.kernels.ops import Ops

MIN_SCALE = 1e-37  # a smaller one's inverse might overflow


class Rotary(NamedTuple):
    """A `Rope` with the tokens' positions, as kernels take it."""

    table: Pointer
    axes: Pointer
    interleaved: bool
    pairs: int
    positions: Pointer
    three_axes: bool  # whether a position is (time, height, width), as in M-RoPE. `axes` says which each pair takes.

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


@inline
def absmax_of(values: Pointer, count: int) -> Vector:
    """Put the largest magnitude of these values in every lane. It is NaN if any of them is."""
    absmax = splat(0)
    for c in range(0, count, LANES):
        absmax = abs_max(absmax, load(values + c, count - c))
    return reduce_abs_max(absmax)


@inline
def int16_scale(values: Pointer, count: int) -> Vector:
    """Return the scale that brings a vector's Euclidean norm to `INT16_NORM`."""
    absmax = absmax_of(values, count)
    inverse = 1 / maximum(absmax, MIN_SCALE)  # the squares of the values themselves might overflow
    squares = splat(0)
    for c in range(0, count, LANES):
        value = load(values + c, count - c) * inverse
        squares = fma(value, value, squares)
    return sqrt(maximum(splat(reduce_add(squares)), 1)) / INT16_NORM * absmax


@inline
def store_codes(values: Pointer, count: int, scale: Vector, codes: Pointer) -> None:
    """Divide values by their scale, and round them to integers."""
    inverse = 1 / maximum(scale, MIN_SCALE)
    for c in range(0, count, LANES):
        store(codes + c, load(values + c, count - c) * inverse, count - c)


@inline
def copy_values(source: Pointer, count: int, target: Pointer) -> None:
    for c in range(0, count, LANES):
        store(target + c, load(source + c, count - c), count - c)


class CacheView(NamedTuple):
    """A KV cache, as the kernels that write it take it."""

    rows: Pointer  # [slots, width] floats, or the codes of an `IntegerCache`
    scales: Pointer  # given for an `IntegerCache`, as are the rest
    page_size: int = 0
    groups: int = 0
    rank: int = 0
    transposed: bool = False

    @classmethod
    def of(cls, cache: PagedCache) -> "CacheView":
        readable = cpu_cache(cache)
        if isinstance(readable, Tensor):
            return cls(readable.view(-1, readable.shape[2]), None)
        page_size = readable.shape[1]
        return cls(readable.codes, readable.scales, page_size, readable.groups, readable.rank, readable.transposed)


def cpu_cache(cache: PagedCache) -> Tensor | IntegerCache:
    """Check that a KV cache has one of the layouts that the CPU's kernels read."""
    if isinstance(cache, Int8Cache):
        raise ValueError("The cache is laid out for another backend. Make it with this backend's new_grouped_cache.")
    return cache


@routine
def quantize_vector(values: Pointer, count: int, codes: Pointer, scale: Pointer) -> None:
    """Write a latent or a rope key as `IntegerCache` describes. It may overwrite `values`."""
    if has_format(codes, "int8"):
        hadamard_in_place(values, count)
        scale[0] = lane(absmax_of(values, count) * HEADROOM, 0)
    else:
        scale[0] = lane(int16_scale(values, count), 0)
    store_codes(values, count, splat(scale[0]), codes)


@inline
def store_transposed(cache: CacheView, codes: Pointer, width: int, block: Pointer, within: int) -> None:
    """Put a token's codes for one group in their places in a transposed block."""
    word = 4 // itemsize(codes)
    value = block + ((within - within % word) * cache.rank + within % word)
    for c in range(cache.rank):
        value[c * word] = codes[c]
    for c in range(cache.rank, width, word):
        cast(block + c * cache.page_size, "int32")[within] = cast(codes + c, "int32")[0]


@inline
def store_row(cache: CacheView, slot: int, values: Pointer, width: int) -> None:
    """Round a token's fp32 row into its slot. It may overwrite `values`, and as many again after them."""
    if not is_given(cache.scales):
        copy_values(values, width, row(cache.rows, slot))
        return
    page, within = divmod(slot, cache.page_size)
    group_width = width // cache.groups
    for group in range(cache.groups):
        latent = values + group * group_width
        block = row(cache.rows, page, group)
        codes = cast(values + width, block) if cache.transposed else block + within * group_width
        scales = row(cache.scales, page, group) + 2 * within
        quantize_vector(latent, cache.rank, codes, scales)
        quantize_vector(latent + cache.rank, group_width - cache.rank, codes + cache.rank, scales + 1)
        if cache.transposed:
            store_transposed(cache, codes, group_width, block, within)


class WriteCacheArgs(NamedTuple):
    kv: Pointer
    slots: Pointer
    cache: CacheView
    rank: int
    width: int
    norm: OptionalNorm
    rope: Rotary


def write_cache_kernel(a: WriteCacheArgs, token: int, scratch: int) -> None:
    if a.slots[token] < 0:
        return
    kv = row(a.kv, token)
    values = floats_at(scratch)
    norm_row(a.norm, kv, values, a.rank)
    cos, sin = gather_cos_sin(a.rope, token, values + a.width)
    rotate_head(a.rope, kv + a.rank, values + a.rank, cos, sin)
    store_row(a.cache, a.slots[token], values, a.width)


@implements(Ops.write_cache)
def write_cache(
    launch: Launcher, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: PagedCache
) -> None:
    tokens, width = kv.shape
    rotary = Rotary.of(rope, positions)
    arguments = WriteCacheArgs(kv, slots, CacheView.of(cache), len(norm.weight), width, OptionalNorm.of(norm), rotary)
    launch(write_cache_kernel, tokens, arguments, scratch=2 * width)


class ScatterArgs(NamedTuple):
    rows: Pointer
    slots: Pointer
    cache: CacheView
    width: int


def scatter_kernel(a: ScatterArgs, token: int, scratch: int) -> None:
    if a.slots[token] < 0:
        return
    values = floats_at(scratch)
    copy_values(row(a.rows, token), a.width, values)
    store_row(a.cache, a.slots[token], values, a.width)


@implements(Ops.scatter)
def scatter(launch: Launcher, rows: Tensor, slots: Tensor, cache: PagedCache) -> None:
    tokens, width = rows.shape
    launch(scatter_kernel, tokens, ScatterArgs(rows, slots, CacheView.of(cache), width), scratch=2 * width)

"""Attention's two GEMMs with a tile of an `IntegerCache`: scores = Q @ K.T, and acc = alpha * acc + P @ V.

Queries and probabilities are quantised to the cache's own type, so both GEMMs run on integer dot products: two
multiplications to a lane in int16, and four in int8. Each integer sum is then scaled and added in fp32.

              queries: a scale for each row and strip    probabilities: a scale for each row and key tile
    int16     their Euclidean norm is `INT16_NORM`       their sum is `INT16_NORM`
    int8      two neighbours add up to 127 at most       two neighbours add up to 254 at most

In int16, a key's norm is `INT16_NORM` too, so a score is at most its square by the Cauchy-Schwarz inequality, and so is
a weighted sum of values. In int8, each two neighbouring products fit 16 bits, in which x86 without VNNI adds them.

Each GEMM takes a strip of the tile's columns at a time, and passes all the task's (token, head) rows over it. For the
keys, the strips are the runs of consecutive columns that the task's heads read, which `head_groups.py` lists. A
transposed cache is multiplied where it lies. Otherwise the strip is first rearranged in scratch, where it stays in the
L1 cache.
"""

from dataclasses import dataclass
from typing import NamedTuple

from latentserve.kernels.caches import INT16_NORM
from latentserve.kernels.cpu.attention.key_tile import VALUE_STRIP, KeyTile, prefetch_some, rows_between_prefetches
from latentserve.kernels.cpu.attention.tiles import AttentionArgs, TileGemms, Work, copy_query_run
from latentserve.kernels.cpu.kv_cache import int16_scale, store_codes
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.target import CACHE_LINE, REGISTER_LANES
from latentserve.kernels.cpu.simd.hadamard import hadamard_in_place
from latentserve.kernels.cpu.simd.integer_tile import (
    BYTE_ZERO_POINT,
    add_dequantized,
    add_signed_dots,
    add_unsigned_dots,
    load_key_words,
    load_words,
    start_sums,
)
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, has_format, itemsize, prefetch, row
from latentserve.kernels.cpu.simd.small_gemm import Strided, in_register_tiles, submatrix
from latentserve.kernels.cpu.simd.tile import Tile
from latentserve.kernels.cpu.simd.transpose import KEY_BLOCK, interleave_block, load_pairs, transpose_words
from latentserve.kernels.cpu.simd.vector import (
    LANES,
    Vector,
    abs_max,
    lane,
    load,
    reduce_abs_max,
    reduce_add,
    splat,
    store,
    swap_neighbours,
)

STRIP_WORDS = 64  # the most 32-bit words of each key in a strip
QUERY_WORDS = STRIP_WORDS + 2  # what a row's query takes for each strip, with its scale and its correction


@inline
def words_in(codes: Pointer, count: int) -> int:
    """Return how many 32-bit words hold `count` codes."""
    return (count * itemsize(codes) + 3) // 4


@inline
def pair_absmax(values: Pointer, count: int) -> Vector:
    """Return the largest magnitude of any value, and of the sum of any two neighbours."""
    absmax = splat(0)
    for c in range(0, count, LANES):
        value = load(values + c)
        absmax = abs_max(absmax, abs_max(value, value + swap_neighbours(value)))
    return reduce_abs_max(absmax)


@inline
def prefetch_pages(t: KeyTile, start: Pointer, words_read: int) -> None:
    """Prefetch as much of the next tile as has been read of this one, a cache line of each page at a time."""
    if words_read % KEY_BLOCK == 0:
        line = start + words_read // KEY_BLOCK * (CACHE_LINE // itemsize(start))
        for key in range(0, KEY_BLOCK, LANES):
            prefetch(line, t.key_offsets[t.ahead.first_key + key])


# scores = Q @ K.T


class QueryStrip(NamedTuple):
    """The quantised queries for one strip of key columns."""

    words: Pointer  # [rows, STRIP_WORDS]
    scales: Pointer  # [rows]
    corrections: Pointer  # [rows]: what an integer sum starts from, to cancel the keys' zero point


@inline
def query_strip(a: AttentionArgs, queries: Pointer, index: int, first_row: int) -> QueryStrip:
    words = queries + index * a.max_rows * QUERY_WORDS
    scales = words + a.max_rows * STRIP_WORDS
    corrections = scales + a.max_rows
    return QueryStrip(
        cast(words + first_row * STRIP_WORDS, "int32"), scales + first_row, cast(corrections + first_row, "int32")
    )


@inline
def quantize_query(values: Pointer, count: int, codes: Pointer, out: QueryStrip) -> None:
    """Quantise one row's strip of `count` values, which zeros follow up to a whole vector."""
    if has_format(codes, "int8"):
        hadamard_in_place(values, count)
        scale = pair_absmax(values, count) / 127
    else:
        scale = int16_scale(values, count)
    store_codes(values, count + -count % LANES, scale, codes)
    out.scales[0] = lane(scale, 0)
    out.corrections[0] = 0
    if has_format(codes, "int8"):
        code_sums = splat(0)
        for c in range(0, count, LANES):
            code_sums += load(codes + c)
        out.corrections[0] = -BYTE_ZERO_POINT * int(reduce_add(code_sums))


@inline
def stage_queries(a: AttentionArgs, w: Work, queries: Pointer, scratch: Pointer) -> None:
    values = scratch + a.regions.strip
    for r in range(w.rows):
        for index in range(a.num_runs):
            count = copy_query_run(a, w, r, index, values)
            out = query_strip(a, queries, index, r)
            quantize_query(values, count, cast(out.words, a.keys), out)


@inline
def gather_scales(a: AttentionArgs, w: Work, t: KeyTile, scales: Pointer) -> None:
    """Write scales [2, pitch]: those of the tile's latents, and then of its rope keys. Padding gets zeros."""
    stored = row(a.scales, 0, w.kv_head)
    in_vectors = t.length - t.length % LANES if a.whole_vectors else 0
    for j in range(0, in_vectors, LANES):
        latent_scales, rope_scales = load_pairs(stored + t.scale_offsets[j])
        store(scales + j, latent_scales)
        store(scales + (a.pitch + j), rope_scales)
    for j in range(in_vectors, t.length):
        pair = stored + t.scale_offsets[j]
        scales[j] = pair[0]
        scales[a.pitch + j] = pair[1]
    for j in range(t.length, a.pitch):
        scales[j] = scales[a.pitch + j] = 0


class ScoreOperands(NamedTuple):
    a: AttentionArgs
    t: KeyTile
    queries: QueryStrip
    keys: Pointer  # the staged strip [words, pitch], or the strip's start in a transposed page
    next_keys: Pointer  # the same start for the tile that is read next
    key_scales: Pointer
    num_words: int
    scores: Pointer


@in_register_tiles
@inline
def add_scores(shape: Tile, o: ScoreOperands, r: int, c: int) -> None:
    a = o.a
    word = 4 // itemsize(a.keys)
    queries = o.queries.words + r * STRIP_WORDS
    sums = start_sums(shape, o.queries.corrections + r)
    for k in range(o.num_words):
        if a.gemms.transposed:
            if r == 0:
                prefetch_pages(o.t, o.next_keys, c * o.num_words + k * len(shape[0]) * REGISTER_LANES)
            keys = load_key_words(sums, o.keys + k * LANES * word, o.t.key_offsets + c)
        else:
            keys = load_words(sums, o.keys + (k * a.pitch + c) * word)
        sums = add_signed_dots(sums, queries + k, STRIP_WORDS, keys, a.keys)
    add_dequantized(sums, o.scores + (r * a.pitch + c), a.pitch, None, o.queries.scales + r, o.key_scales + c)


@inline
def stage_keys(a: AttentionArgs, t: KeyTile, keys: Pointer, num_words: int, strip: Pointer) -> None:
    """Transpose the keys' next words into strip [num_words, pitch]. Up to 15 more rows are overwritten."""
    for j in range(0, t.length, LANES):
        for word in range(0, num_words, LANES):
            transpose_words(
                keys + word * (4 // itemsize(keys)), t.key_offsets + j, strip + (word * a.pitch + j), a.pitch
            )
        prefetch_some(a, t)


@inline
def qk(a: AttentionArgs, w: Work, t: KeyTile, queries: Pointer, scratch: Pointer) -> None:
    strip = cast(scratch + a.regions.strip, "int32")
    scales = scratch + a.regions.scales
    scores = scratch + a.regions.scores
    gather_scales(a, w, t, scales)
    for i in range(0, w.rows * a.pitch, LANES):
        store(scores + i, splat(0))
    step = w.rows if a.gemms.transposed else rows_between_prefetches(w)
    for index in range(a.num_runs):
        first = row(a.key_runs, w.group, index)[0]
        num_words = words_in(a.keys, row(a.key_runs, w.group, index)[1])
        if not num_words:
            break
        if a.gemms.transposed:
            keys = row(a.keys, 0, w.kv_head) + first * LANES
        else:
            stage_keys(a, t, row(a.keys, 0, w.kv_head) + first, num_words, strip)
            keys = cast(strip, a.keys)
        next_keys = row(a.keys, 0, t.ahead.kv_head) + first * LANES
        key_scales = scales if first < a.rank else scales + a.pitch
        for r in range(0, w.rows, step):
            left = query_strip(a, queries, index, w.first_row + r)
            operands = ScoreOperands(a, t, left, keys, next_keys, key_scales, num_words, scores + r * a.pitch)
            add_scores(operands, min(step, w.rows - r), t.length)
            prefetch_some(a, t)


# acc = alpha * acc + P @ V


@inline
def quantize_probs(a: AttentionArgs, w: Work, t: KeyTile, words: Strided, scratch: Pointer) -> None:
    """Multiply each probability by its value's scale, and quantise each row of the products into `words`.

    With an int8 cache the codes are unsigned, from 0 to 254. The store keeps each one's low byte.
    """
    value_scales = scratch + a.regions.scales
    row_scales = scratch + a.regions.prob_scales
    count = t.length + -t.length % KEY_BLOCK
    for r in range(w.rows):
        probs = scratch + (a.regions.scores + r * a.pitch)
        total = splat(0)
        for j in range(0, count, LANES):
            weighted = load(probs + j) * load(value_scales + j)
            store(probs + j, weighted)
            total += weighted
        if has_format(a.values, "int8"):
            row_scales[r] = lane(pair_absmax(probs, count) / 254, 0)
        else:
            row_scales[r] = lane(splat(reduce_add(total)) / INT16_NORM, 0)
    for r in range(w.rows):
        codes = cast(submatrix(words, r, 0)[0], a.values)
        store_codes(scratch + (a.regions.scores + r * a.pitch), count, splat(row_scales[r]), codes)


class ValueOperands(NamedTuple):
    a: AttentionArgs
    t: KeyTile
    probs: Strided  # [rows, words]
    prob_scales: Pointer
    values: Pointer  # the staged strip [words, VALUE_STRIP], or the strip's start in a transposed page
    next_values: Pointer  # where to prefetch from, in the tile that is read next
    acc: Strided
    alphas: Pointer


@in_register_tiles
@inline
def add_values(shape: Tile, o: ValueOperands, r: int, c: int) -> None:
    a = o.a
    word = 4 // itemsize(a.values)
    probs, probs_stride = submatrix(o.probs, r, 0)
    sums = start_sums(shape, None)
    for k in range(words_in(a.values, o.t.length)):
        if a.gemms.transposed:
            if r == 0:
                prefetch_pages(o.t, o.next_values, c * KEY_BLOCK // word + k * len(shape[0]) * REGISTER_LANES)
            offset = o.t.value_offsets[k * word]
        else:
            offset = k * word * VALUE_STRIP
        values = load_words(sums, o.values + (offset + c * word))
        sums = add_unsigned_dots(sums, probs + k, probs_stride, values, a.values)
    acc, stride = submatrix(o.acc, r, c)
    add_dequantized(sums, acc, stride, o.alphas + r, o.prob_scales + r, None)


@inline
def stage_values(a: AttentionArgs, t: KeyTile, values: Pointer, strip: Pointer) -> None:
    """Interleave the next columns of neighbouring keys, into strip [words, VALUE_STRIP]."""
    keys_in_word = 4 // itemsize(values)
    for first in range(0, t.length, LANES):
        for j in range(first, first + LANES, keys_in_word):
            interleave_block(values, t.value_offsets + j, strip + j // keys_in_word * VALUE_STRIP)
        prefetch_some(a, t)


@inline
def pv(a: AttentionArgs, w: Work, t: KeyTile, acc: Strided, scratch: Pointer) -> None:
    strip = cast(scratch + a.regions.strip, "int32")
    probs = cast(scratch + a.regions.prob_codes, "int32"), words_in(a.values, a.pitch)
    quantize_probs(a, w, t, probs, scratch)
    step = w.rows if a.gemms.transposed else rows_between_prefetches(w)
    for c in range(0, w.value_width, VALUE_STRIP):
        if a.gemms.transposed:
            values = row(a.values, 0, w.kv_head) + c * (4 // itemsize(a.values))
        else:
            stage_values(a, t, row(a.values, 0, w.kv_head) + (w.first_value + c), strip)
            values = cast(strip, a.values)
        for r in range(0, w.rows, step):
            operands = ValueOperands(
                a,
                t,
                submatrix(probs, r, 0),
                scratch + (a.regions.prob_scales + r),
                values,
                row(a.values, 0, t.ahead.kv_head) + c * LANES,
                submatrix(acc, r, c),
                scratch + (a.regions.alphas + r),
            )
            add_values(operands, min(step, w.rows - r), min(VALUE_STRIP, w.value_width - c))
            prefetch_some(a, t)


@dataclass(frozen=True)
class IntegerGemms(TileGemms):
    itemsize: int  # of a code
    transposed: bool = False

    stage_queries = staticmethod(stage_queries)
    qk = staticmethod(qk)
    pv = staticmethod(pv)

    @property
    def key_strip(self) -> int:
        return 4 * STRIP_WORDS // self.itemsize

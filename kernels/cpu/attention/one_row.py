"""Attention's two products for a task of one row, as in decode under multi-head attention. They are GEMVs.

Each key and value is then used once, so it is multiplied as it is loaded, and never staged in scratch. The sums are
those of `floats.py`, in the same order. As a line is loaded, the same line of the next tile is prefetched.
"""

from dataclasses import dataclass

from latentserve.kernels.cpu.attention.floats import FloatGemms
from latentserve.kernels.cpu.attention.key_tile import VALUE_STRIP, KeyTile
from latentserve.kernels.cpu.attention.tiles import AttentionArgs, Work
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.target import CACHE_LINE
from latentserve.kernels.cpu.simd.pointer import Pointer, itemsize, prefetch, row
from latentserve.kernels.cpu.simd.small_gemm import Strided
from latentserve.kernels.cpu.simd.transpose import add_line_dots
from latentserve.kernels.cpu.simd.vector import LANES, fma, load, splat, store


@inline
def qk(a: AttentionArgs, w: Work, t: KeyTile, queries: Pointer, scratch: Pointer) -> None:
    scores = scratch + a.regions.scores
    keys = row(a.keys, 0, w.kv_head)
    next_offsets = t.key_offsets + t.ahead.first_key
    for j in range(0, t.length, LANES):
        total = splat(0)
        for c in range(0, w.key_width, CACHE_LINE // itemsize(keys)):
            for key in range(LANES):
                prefetch(t.ahead.keys + c, next_offsets[j + key])
            total = add_line_dots(keys + c, t.key_offsets + j, queries + c, total)
        store(scores + j, total)


@inline
def pv(a: AttentionArgs, w: Work, t: KeyTile, acc: Strided, scratch: Pointer) -> None:
    probs = scratch + a.regions.scores
    alpha = scratch[a.regions.alphas]
    next_offsets = t.value_offsets + t.ahead.first_key
    for c in range(0, w.value_width, VALUE_STRIP):
        values = row(a.values, 0, w.kv_head) + c
        out = acc[0] + c
        sum_0 = load(out) * alpha
        sum_1 = load(out + LANES) * alpha
        sum_2 = load(out + 2 * LANES) * alpha
        sum_3 = load(out + 3 * LANES) * alpha
        for j in range(t.length):
            for line in range(0, VALUE_STRIP, CACHE_LINE // itemsize(values)):
                prefetch(t.ahead.values + (c + line), next_offsets[j])
            value = values + t.value_offsets[j]
            sum_0 = fma(probs[j], load(value), sum_0)
            sum_1 = fma(probs[j], load(value + LANES), sum_1)
            sum_2 = fma(probs[j], load(value + 2 * LANES), sum_2)
            sum_3 = fma(probs[j], load(value + 3 * LANES), sum_3)
        store(out, sum_0)
        store(out + LANES, sum_1)
        store(out + 2 * LANES, sum_2)
        store(out + 3 * LANES, sum_3)


@dataclass(frozen=True)
class OneRowGemms(FloatGemms):
    """For keys without pages and without a `q_latent`, whose widths are whole strips."""

    qk = staticmethod(qk)
    pv = staticmethod(pv)

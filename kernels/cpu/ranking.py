"""The best of a row of values, found without sorting it. Ties go to the lower index."""

from typing import NamedTuple

import numpy as np

from latentserve.kernels.cpu.runtime.jit import inline, routine
from latentserve.kernels.cpu.simd.pointer import Pointer, cast
from latentserve.kernels.cpu.simd.vector import LANES

DIGIT_BITS = 11
DIGITS = 1 << DIGIT_BITS
BANDS_PER_UNIT = 64  # so that all the bands cover logits within 32 of the peak
BLOCK = 4 * LANES


class Cut(NamedTuple):
    """The last of the best values: its grade, and its index."""

    grade: int
    last: int


@inline
def grade(values: Pointer, i: int) -> int:
    """An unsigned 32-bit integer that sorts as the fp32 value does. -0 and +0 tie."""
    bits = cast(values, "int32")[i]
    return (bits if bits >= 0 else -(bits & 0x7FFFFFFF)) + (1 << 31)


@inline
def is_kept(values: Pointer, i: int, cut: Cut) -> bool:
    return grade(values, i) + (i <= cut.last) > cut.grade


@routine
def find_cut(
    values: Pointer, count: int, masses: Pointer, weighed: bool, wanted: int, candidates: Pointer, bins: Pointer
) -> Cut:
    """The fewest best of `count` candidates whose masses reach `wanted`. Unless `weighed`, each has a mass of 1.

    Each pass finds one more digit of the last one's grade, and keeps the candidates that have it.
    """
    for shift in range(2 * DIGIT_BITS, -1, -DIGIT_BITS):
        for digit in range(DIGITS):
            bins[digit] = 0
        for j in range(count):
            i = candidates[j]
            bins[grade(values, i) >> shift & DIGITS - 1] += masses[i] if weighed else 1
        digit = DIGITS - 1
        while bins[digit] < wanted:
            wanted, digit = wanted - bins[digit], digit - 1
        kept = 0
        for j in range(count):
            candidates[kept] = i = candidates[j]
            kept += grade(values, i) >> shift & DIGITS - 1 == digit
        count = kept
    for j in range(count):
        i = candidates[j]
        wanted -= masses[i] if weighed else 1
        if wanted <= 0:
            break
    return Cut(grade(values, i), i)


@inline
def band(value: float, peak: float) -> np.int32:
    return np.int32(min((peak - value) * np.float32(BANDS_PER_UNIT), np.float32(DIGITS - 1)))


@routine
def shortlist(
    logits: Pointer, width: int, peak: float, masses: Pointer, weighed: bool, wanted: int, found: Pointer, bins: Pointer
) -> tuple[int, int]:
    """Candidates for `find_cut`: the few logits in the narrow band where the cut falls. Returns how many they are, and
    the mass that is wanted of them."""
    for digit in range(DIGITS):
        bins[digit] = 0
    for first in range(0, width, BLOCK):
        size = min(BLOCK, width - first)
        for i in range(size):
            found[i] = band(logits[first + i], peak)
        for i in range(size):
            bins[found[i]] += masses[first + i] if weighed else 1
    digit = count = 0
    while bins[digit] < wanted:
        wanted, digit = wanted - bins[digit], digit + 1
    for first in range(0, width, BLOCK):
        size, hits = min(BLOCK, width - first), 0
        for i in range(size):
            hits += band(logits[first + i], peak) == digit
        for i in range(first, first + size if hits else first):
            found[count] = i
            count += band(logits[i], peak) == digit
    return count, wanted

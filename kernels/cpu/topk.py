"""Top-k and top-p by radix selection, with no sort. Ties go to the lower index."""

from typing import NamedTuple

import numpy as np

from latentserve.kernels.cpu.runtime.jit import inline, routine
from latentserve.kernels.cpu.simd.pointer import Pointer, cast
from latentserve.kernels.cpu.simd.vector import LANES

DIGIT_BITS = 11
BINS = 1 << DIGIT_BITS  # a histogram has one for each value of a digit
BINS_PER_LOGIT = 64  # so that `shortlist`'s bins cover the logits within 32 of the largest
BLOCK = 4 * LANES


class Cutoff(NamedTuple):
    """The last value that is kept."""

    key: int  # its `sort_key`
    last: int  # its index


@inline
def sort_key(values: Pointer, i: int) -> int:
    """Return an unsigned 32-bit integer that sorts as the fp32 value does. -0 and +0 tie."""
    bits = cast(values, "int32")[i]
    return (bits if bits >= 0 else -(bits & 0x7FFFFFFF)) + (1 << 31)


@inline
def is_kept(values: Pointer, i: int, cutoff: Cutoff) -> bool:
    """Return whether value `i` is above the cutoff, or ties with it and comes no later."""
    return sort_key(values, i) + (i <= cutoff.last) > cutoff.key


@inline
def _digit(values: Pointer, i: int, shift: int) -> int:
    return (sort_key(values, i) >> shift) & (BINS - 1)


@routine
def find_cutoff(
    values: Pointer, count: int, masses: Pointer, by_mass: bool, wanted: int, candidates: Pointer, bins: Pointer
) -> Cutoff:
    """Take `count` candidates from the largest down until their masses reach `wanted`, and return the last one taken.

    A token's mass is its unnormalised probability as an integer. For top-p, `wanted` is p times the total mass.
    For top-k, `by_mass` is false, every token counts as 1, and `wanted` is k. Each pass finds one more digit of the
    cutoff's key, and narrows `candidates` to those that have it.
    """
    for shift in range(2 * DIGIT_BITS, -1, -DIGIT_BITS):
        for digit in range(BINS):
            bins[digit] = 0
        for j in range(count):
            i = candidates[j]
            bins[_digit(values, i, shift)] += masses[i] if by_mass else 1
        digit = BINS - 1
        while bins[digit] < wanted:
            wanted -= bins[digit]
            digit -= 1
        num_left = 0
        for j in range(count):
            i = candidates[j]
            candidates[num_left] = i
            num_left += _digit(values, i, shift) == digit
        count = num_left
    for j in range(count):
        i = candidates[j]
        wanted -= masses[i] if by_mass else 1
        if wanted <= 0:
            break
    return Cutoff(sort_key(values, i), i)


@inline
def _bin(value: float, row_max: float) -> np.int32:
    return np.int32(min((row_max - value) * np.float32(BINS_PER_LOGIT), np.float32(BINS - 1)))


@routine
def shortlist(
    logits: Pointer,
    width: int,
    row_max: float,
    masses: Pointer,
    by_mass: bool,
    wanted: int,
    out: Pointer,
    bins: Pointer,
) -> tuple[int, int]:
    """List candidates for `find_cutoff`: the few logits in the narrow bin where the cutoff falls.

    Returns how many they are, and the mass that is still wanted of them.
    """
    for number in range(BINS):
        bins[number] = 0
    for first in range(0, width, BLOCK):
        size = min(BLOCK, width - first)
        for i in range(size):
            out[i] = _bin(logits[first + i], row_max)
        for i in range(size):
            bins[out[i]] += masses[first + i] if by_mass else 1
    number = 0
    while bins[number] < wanted:
        wanted -= bins[number]
        number += 1
    count = 0
    for first in range(0, width, BLOCK):
        size = min(BLOCK, width - first)
        hits = 0  # counting vectorises, and most blocks have none
        for i in range(size):
            hits += _bin(logits[first + i], row_max) == number
        if hits:
            for i in range(first, first + size):
                out[count] = i
                count += _bin(logits[i], row_max) == number
    return count, wanted

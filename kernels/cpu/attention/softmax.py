"""The online softmax over one tile of keys, shared by every attention path.

Rows are the (token, head) pairs of a query tile. A row's state is a vector that holds its peak score in every lane, a
vector of its weights' sums, lane by lane, and its mixed values.
"""

from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.simd.pointer import Pointer
from latentserve.kernels.cpu.simd.small_product import Operand
from latentserve.kernels.cpu.simd.transpose import KEY_BLOCK
from latentserve.kernels.cpu.simd.vector import LANES, exp, fma, lane, largest, load, maximum, splat, store

PEAK, MASS, MIXED = 0, LANES, 2 * LANES  # where the parts of a row's state start
NO_PEAK = -1e30  # finite, so that an empty state scales by exp(0) and not by exp(-inf + inf)


@inline
def clear(states: Pointer, rows: int, stride: int) -> None:
    for r in range(rows):
        store(states + (r * stride + PEAK), splat(NO_PEAK))
        for i in range(MASS, stride, LANES):
            store(states + (r * stride + i), splat(0))


@inline
def weigh(states: Operand, scores: Operand, rows: int, count: int, fades: Pointer) -> None:
    """Turn scores into weights, and note the factor by which each row's earlier ones fade.

    Each step goes through all rows before the next begins, so that their long chains of operations overlap.
    """
    for r in range(rows):
        state, own = states[0] + r * states[1], scores[0] + r * scores[1]
        peak = load(state + PEAK)
        for block in range(0, count, KEY_BLOCK):
            for j in range(0, KEY_BLOCK, LANES):
                peak = maximum(peak, load(own + (block + j)))
        peak = largest(peak)
        fades[r] = state[PEAK] - lane(peak, 0)
        store(state + PEAK, peak)
    for r in range(0, rows, LANES):
        store(fades + r, exp(load(fades + r, rows - r)))
    for r in range(rows):
        state, own = states[0] + r * states[1], scores[0] + r * scores[1]
        peak, mass = load(state + PEAK), load(state + MASS) * fades[r]
        for block in range(0, count, KEY_BLOCK):
            for j in range(0, KEY_BLOCK, LANES):
                weights = exp(load(own + (block + j)) - peak)
                store(own + (block + j), weights)
                mass += weights
        store(state + MASS, mass)


@inline
def merge(states: Pointer, others: Pointer, rows: int, stride: int) -> None:
    """Add `others` to `states`. If either is empty, the result is exactly the other."""
    for r in range(rows):
        state, other = states + r * stride, others + r * stride
        peak = maximum(load(state + PEAK), load(other + PEAK))
        own, theirs = exp(load(state + PEAK) - peak), exp(load(other + PEAK) - peak)
        store(state + PEAK, peak)
        for i in range(MASS, stride, LANES):
            store(state + i, fma(load(other + i), theirs, load(state + i) * own))

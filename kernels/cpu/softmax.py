"""The online softmax over one tile of keys, and its two products, shared by every attention path.

Rows are the (token, head) pairs of a query tile. A row's state is a vector that holds its peak score in every lane, a
vector of its weights' sums, lane by lane, and its mixed values.
"""

from typing import TypeAlias

from latentserve.kernels.cpu.jit import inline, routine
from latentserve.kernels.cpu.key_tile import KEY_BLOCK
from latentserve.kernels.cpu.pointer import Pointer
from latentserve.kernels.cpu.target import REGISTER_LANES
from latentserve.kernels.cpu.tile import ACROSS, Tile, add_outer, load_tile, scale_rows, store_tile, zeros
from latentserve.kernels.cpu.vector import LANES, exp, fma, lane, largest, load, maximum, splat, store

PEAK, MASS, MIXED = 0, LANES, 2 * LANES  # where the parts of a row's state start
NO_PEAK = -1e30  # finite, so that an empty state scales by exp(0) and not by exp(-inf + inf)

Operand: TypeAlias = tuple[Pointer, int]  # a matrix, and the stride between its rows


@inline
def _block(shape: Tile, a: Operand, b: Operand, out: Operand, depth: int, fades: Pointer, fresh: bool) -> None:
    tile = shape if fresh else scale_rows(load_tile(shape, out[0], out[1]), fades)
    for k in range(depth):
        tile = add_outer(tile, a[0] + k, a[1], b[0] + k * b[1])
    store_tile(tile, out[0], out[1])


@routine
def multiply(
    a: Operand, b: Operand, out: Operand, rows: int, depth: int, columns: int, fades: Pointer, fresh: bool
) -> None:
    """a [rows, depth] @ b [depth, columns], added to `out` times each row's fade unless `fresh`."""
    for c in range(0, columns, ACROSS * REGISTER_LANES):
        for r in range(0, rows, 6):
            left, right, target = (a[0] + r * a[1], a[1]), (b[0] + c, b[1]), (out[0] + (r * out[1] + c), out[1])
            if rows - r >= 6:
                _block(zeros(6, ACROSS), left, right, target, depth, fades + r, fresh)
            elif rows - r == 5:
                _block(zeros(5, ACROSS), left, right, target, depth, fades + r, fresh)
            elif rows - r == 4:
                _block(zeros(4, ACROSS), left, right, target, depth, fades + r, fresh)
            elif c % (4 * REGISTER_LANES):  # fewer rows leave room for four registers across, which covered these
                continue
            elif rows - r == 3:
                _block(zeros(3, 4), left, right, target, depth, fades + r, fresh)
            elif rows - r == 2:
                _block(zeros(2, 4), left, right, target, depth, fades + r, fresh)
            else:
                _block(zeros(1, 4), left, right, target, depth, fades + r, fresh)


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

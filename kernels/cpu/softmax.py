"""The online softmax over one tile of keys, shared by every attention path.

Rows are the (token, head) pairs of a query tile. Queries are held as [column, row] and scores as [key, row], so that
lanes run across rows: every sum over columns or keys is then a plain sequence, the same for one row as for a hundred.

A state is `peak` [pitch], `mass` [pitch] and `sums` [pitch, width], one after the other.
"""

from latentserve.kernels.cpu.jit import inline
from latentserve.kernels.cpu.pointer import Pointer
from latentserve.kernels.cpu.target import LANES
from latentserve.kernels.cpu.tile import Tile, add_outer, load_tile, store_tile, zeros
from latentserve.kernels.cpu.vector import exp, fma, load, maximum, splat, store

NO_PEAK = -1e30  # finite, so that an empty state scales by exp(0) and not by exp(-inf + inf)
SPARE = 8  # rows or keys past the last that a register tile may touch; their results are never read


@inline
def product(tile: Tile, a: Pointer, a_stride: int, a_step: int, b: Pointer, b_step: int, depth: int) -> Tile:
    for k in range(depth):
        tile = add_outer(tile, a + k * a_step, a_stride, b + k * b_step)
    return tile


@inline
def score_keys(
    keys: Pointer, stride: int, count: int, width: int, queries: Pointer, rows: int, pitch: int, scores: Pointer
) -> None:
    """scores [count, pitch] = keys [count, width] @ queries [width, pitch], with the keys `stride` apart."""
    for r in range(0, rows, 2 * LANES):
        if rows - r > LANES:
            for j in range(0, count, 6):
                wide = product(zeros(6, 2), keys + j * stride, stride, 1, queries + r, pitch, width)
                store_tile(wide, scores + (j * pitch + r), pitch)
        else:
            for j in range(0, count, 8):
                narrow = product(zeros(8, 1), keys + j * stride, stride, 1, queries + r, pitch, width)
                store_tile(narrow, scores + (j * pitch + r), pitch)


@inline
def clear(state: Pointer, rows: int, pitch: int, width: int) -> None:
    for r in range(0, pitch, LANES):
        store(state + r, splat(NO_PEAK))
    for i in range(pitch, 2 * pitch + rows * width, LANES):
        store(state + i, splat(0))


@inline
def absorb(
    state: Pointer, scores: Pointer, values: Pointer, count: int, rows: int, pitch: int, width: int, decay: Pointer
) -> None:
    """Add a tile's scores [count, pitch] and values [count, width] to the state."""
    peaks, masses, sums = state, state + pitch, state + 2 * pitch
    for r in range(0, rows, LANES):
        peak = load(peaks + r)
        for j in range(count):
            peak = maximum(peak, load(scores + (j * pitch + r)))
        factor, mass = exp(load(peaks + r) - peak), splat(0)
        for j in range(count):
            weight = exp(load(scores + (j * pitch + r)) - peak)
            store(scores + (j * pitch + r), weight)
            mass += weight
        store(peaks + r, peak)
        store(masses + r, fma(load(masses + r), factor, mass))
        store(decay + r, factor)
    for r in range(0, rows, 6):
        if rows - r > 3:
            for c in range(0, width, 2 * LANES):
                tall = load_tile(zeros(6, 2), sums + (r * width + c), width, decay + r)
                store_tile(product(tall, scores + r, 1, pitch, values + c, width, count), sums + (r * width + c), width)
        else:
            for c in range(0, width, 4 * LANES):
                flat = load_tile(zeros(3, 4), sums + (r * width + c), width, decay + r)
                store_tile(product(flat, scores + r, 1, pitch, values + c, width, count), sums + (r * width + c), width)


@inline
def merge(state: Pointer, other: Pointer, rows: int, pitch: int, width: int) -> None:
    """Add `other` to `state`. If either is empty, the result is exactly the other."""
    for r in range(rows):
        peak = max(state[r], other[r])
        own, theirs = exp(splat(state[r] - peak)), exp(splat(other[r] - peak))
        state[r] = peak
        store(state + (pitch + r), fma(other[pitch + r], theirs, state[pitch + r] * own), 1)
        for i in range(2 * pitch + r * width, 2 * pitch + (r + 1) * width, LANES):
            store(state + i, fma(load(other + i), theirs, load(state + i) * own))

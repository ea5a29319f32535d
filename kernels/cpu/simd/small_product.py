"""A product of two fp32 matrices in a thread's scratch. Each output is one sum over the depth, in order."""

from typing import TypeAlias

from latentserve.kernels.cpu.runtime.jit import inline, routine
from latentserve.kernels.cpu.runtime.target import REGISTER_LANES
from latentserve.kernels.cpu.simd.pointer import Pointer
from latentserve.kernels.cpu.simd.tile import ACROSS, TWO, Tile, add_outer, load_tile, scale_rows, store_tile, zeros

Operand: TypeAlias = tuple[Pointer, int]  # a matrix, and the stride between its rows
FRESH, KEPT, FADED = range(3)  # what sums start from: zero, what `out` holds, or that times each row's fade


@inline
def add_four(tile: Tile, a: Operand, b: Operand, apart: int) -> Tile:
    """Four steps of the depth, which share the work of finding their rows."""
    tile = add_outer(add_outer(tile, a[0], a[1], b[0], apart), a[0] + 1, a[1], b[0] + b[1], apart)
    return add_outer(add_outer(tile, a[0] + 2, a[1], b[0] + 2 * b[1], apart), a[0] + 3, a[1], b[0] + 3 * b[1], apart)


@inline
def _block(shape: Tile, a: Operand, b: Operand, out: Operand, depth: int, fades: Pointer, start: int) -> None:
    tile = shape if start == FRESH else load_tile(shape, out[0], out[1])
    if start == FADED:
        tile = scale_rows(tile, fades)
    for k in range(0, depth - 3, 4):
        tile = add_four(tile, (a[0] + k, a[1]), (b[0] + k * b[1], b[1]), TWO)
    for k in range(depth - depth % 4, depth):
        tile = add_outer(tile, a[0] + k, a[1], b[0] + k * b[1])
    store_tile(tile, out[0], out[1])


@routine
def multiply(
    a: Operand, b: Operand, out: Operand, rows: int, depth: int, columns: int, fades: Pointer, start: int
) -> None:
    """a [rows, depth] @ b [depth, columns]. Only a FADED start reads `fades`."""
    for c in range(0, columns, ACROSS * REGISTER_LANES):
        for r in range(0, rows, 6):
            left, right, target = (a[0] + r * a[1], a[1]), (b[0] + c, b[1]), (out[0] + (r * out[1] + c), out[1])
            if rows - r >= 6:
                _block(zeros(6, ACROSS), left, right, target, depth, fades + r, start)
            elif rows - r == 5:
                _block(zeros(5, ACROSS), left, right, target, depth, fades + r, start)
            elif rows - r == 4:
                _block(zeros(4, ACROSS), left, right, target, depth, fades + r, start)
            elif c % (4 * REGISTER_LANES):  # fewer rows leave room for four registers across, which covered these
                continue
            elif rows - r == 3:
                _block(zeros(3, 4), left, right, target, depth, fades + r, start)
            elif rows - r == 2:
                _block(zeros(2, 4), left, right, target, depth, fades + r, start)
            else:
                _block(zeros(1, 4), left, right, target, depth, fades + r, start)

"""A GEMM of two fp32 matrices in a thread's scratch. Each output is one sum over K, in order."""

from collections.abc import Callable
from typing import Any, TypeAlias

from latentserve.kernels.cpu.runtime.jit import inline, routine
from latentserve.kernels.cpu.runtime.target import REGISTER_LANES
from latentserve.kernels.cpu.simd.pointer import Pointer
from latentserve.kernels.cpu.simd.tile import (
    TILE_REGISTERS,
    TWO_REGISTERS,
    Tile,
    add_outer,
    load_tile,
    scale_rows,
    store_tile,
    zeros,
)

Strided: TypeAlias = tuple[Pointer, int]  # a matrix, and the stride between its rows

# What the sums start from.
OVERWRITE = 0  # zero
ACCUMULATE = 1  # what `out` holds
RESCALE = 2  # what `out` holds, times a factor for each row, as in online softmax


@inline
def submatrix(matrix: Strided, first_row: int, first_column: int) -> Strided:
    start, stride = matrix
    return start + (first_row * stride + first_column), stride


@inline
def add_four(tile: Tile, a: Strided, b: Strided, stream_stride: int) -> Tile:
    """Add four steps of K to a tile. They are unrolled, so that they share their address arithmetic."""
    a_start, a_stride = a
    b_start, b_stride = b
    tile = add_outer(tile, a_start, a_stride, b_start, stream_stride)
    tile = add_outer(tile, a_start + 1, a_stride, b_start + b_stride, stream_stride)
    tile = add_outer(tile, a_start + 2, a_stride, b_start + 2 * b_stride, stream_stride)
    return add_outer(tile, a_start + 3, a_stride, b_start + 3 * b_stride, stream_stride)


def in_register_tiles(one_tile: Callable[[Tile, Any, int, int], None]) -> Callable[[Any, int, int], None]:
    """Make a GEMM, `function(operands, rows, columns)`, from a microkernel `one_tile(shape, operands, row, column)`.

    The columns are rounded up to whole tiles, which are at most 64 wide.
    """

    @routine
    def gemm(operands: Any, rows: int, columns: int) -> None:
        for c in range(0, columns, TILE_REGISTERS * REGISTER_LANES):
            for r in range(0, rows, 6):
                if rows - r >= 6:
                    one_tile(zeros(6, TILE_REGISTERS), operands, r, c)
                elif rows - r == 5:
                    one_tile(zeros(5, TILE_REGISTERS), operands, r, c)
                elif rows - r == 4:
                    one_tile(zeros(4, TILE_REGISTERS), operands, r, c)
                elif c % (4 * REGISTER_LANES):  # a tile of under four rows is four registers wide, so these are done
                    continue
                elif rows - r == 3:
                    one_tile(zeros(3, 4), operands, r, c)
                elif rows - r == 2:
                    one_tile(zeros(2, 4), operands, r, c)
                else:
                    one_tile(zeros(1, 4), operands, r, c)

    return gemm


@in_register_tiles
@inline
def _multiply(shape: Tile, operands: tuple[Strided, Strided, Strided, int, Pointer, int], r: int, c: int) -> None:
    a, b, out, k_size, alphas, mode = operands
    a_start, a_stride = submatrix(a, r, 0)
    b_start, b_stride = submatrix(b, 0, c)
    out_start, out_stride = submatrix(out, r, c)
    tile = shape if mode == OVERWRITE else load_tile(shape, out_start, out_stride)
    if mode == RESCALE:
        tile = scale_rows(tile, alphas + r)
    for k in range(0, k_size - 3, 4):
        tile = add_four(tile, (a_start + k, a_stride), (b_start + k * b_stride, b_stride), TWO_REGISTERS)
    for k in range(k_size - k_size % 4, k_size):
        tile = add_outer(tile, a_start + k, a_stride, b_start + k * b_stride)
    store_tile(tile, out_start, out_stride)


@inline
def small_gemm(
    a: Strided, b: Strided, out: Strided, rows: int, k_size: int, columns: int, alphas: Pointer, mode: int
) -> None:
    """Multiply a [rows, k_size] by b [k_size, columns]. Only the RESCALE mode reads `alphas`."""
    _multiply((a, b, out, k_size, alphas, mode), rows, columns)

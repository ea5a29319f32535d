"""A GEMM of two fp32 matrices in a thread's scratch. Each output is one sum over K, in order."""

from typing import TypeAlias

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


@inline
def _one_tile(shape: Tile, a: Strided, b: Strided, out: Strided, k_size: int, alphas: Pointer, mode: int) -> None:
    a_start, a_stride = a
    b_start, b_stride = b
    out_start, out_stride = out
    tile = shape if mode == OVERWRITE else load_tile(shape, out_start, out_stride)
    if mode == RESCALE:
        tile = scale_rows(tile, alphas)
    for k in range(0, k_size - 3, 4):
        tile = add_four(tile, (a_start + k, a_stride), (b_start + k * b_stride, b_stride), TWO_REGISTERS)
    for k in range(k_size - k_size % 4, k_size):
        tile = add_outer(tile, a_start + k, a_stride, b_start + k * b_stride)
    store_tile(tile, out_start, out_stride)


@routine
def small_gemm(
    a: Strided, b: Strided, out: Strided, rows: int, k_size: int, columns: int, alphas: Pointer, mode: int
) -> None:
    """Multiply a [rows, k_size] by b [k_size, columns]. Only the RESCALE mode reads `alphas`."""
    for c in range(0, columns, TILE_REGISTERS * REGISTER_LANES):
        for r in range(0, rows, 6):
            left = submatrix(a, r, 0)
            right = submatrix(b, 0, c)
            target = submatrix(out, r, c)
            if rows - r >= 6:
                _one_tile(zeros(6, TILE_REGISTERS), left, right, target, k_size, alphas + r, mode)
            elif rows - r == 5:
                _one_tile(zeros(5, TILE_REGISTERS), left, right, target, k_size, alphas + r, mode)
            elif rows - r == 4:
                _one_tile(zeros(4, TILE_REGISTERS), left, right, target, k_size, alphas + r, mode)
            elif c % (4 * REGISTER_LANES):  # a tile of under four rows is four registers wide, so these are done
                continue
            elif rows - r == 3:
                _one_tile(zeros(3, 4), left, right, target, k_size, alphas + r, mode)
            elif rows - r == 2:
                _one_tile(zeros(2, 4), left, right, target, k_size, alphas + r, mode)
            else:
                _one_tile(zeros(1, 4), left, right, target, k_size, alphas + r, mode)

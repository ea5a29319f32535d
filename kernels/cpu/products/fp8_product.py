"""Products with FP8 weights, which are widened as they are read. The inputs are rounded as for 16-bit weights.

Each block of the depth is summed in order, and the blocks are then scaled and added in order. So an output has the same
bits whatever rows it was computed with.
"""

from dataclasses import dataclass

import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

from latentserve.kernels.blocks import Blocks, Form
from latentserve.kernels.cpu.products.float_product import Panel, multiply_panel, multiply_widened, stage
from latentserve.kernels.cpu.products.slabs import (
    AHEAD,
    clear,
    deliver,
    find_block,
    input_row,
    slab_at,
    slab_count,
    slab_of,
)
from latentserve.kernels.cpu.runtime.jit import Arguments, floats, inline
from latentserve.kernels.cpu.runtime.target import REGISTER_LANES, SLAB
from latentserve.kernels.cpu.simd.pointer import (
    I32,
    Numba,
    Pointer,
    cast,
    constant,
    copy,
    holds,
    in_rows,
    like,
    prefetch_far,
    row,
)
from latentserve.kernels.cpu.simd.tile import TWO
from latentserve.kernels.cpu.simd.vector import F32S, LANES, load, store, vector

SCALE_BYTES = 4 * TWO  # at the start of a record
FEW_ROWS = 6 if REGISTER_LANES == 16 else 2  # for more, each weight is widened once into scratch


@dataclass(frozen=True)
class Fp8Records:
    """How a slab holds FP8 `Blocks`. Each strand has a record for each block of the depth.

    A record is its columns' fp32 scales, and then their codes for one input after another.
    """

    form: Form
    inputs: torch.dtype  # what the other operand is rounded to
    pairs: bool  # many rows use the bf16 dot

    strands = SLAB // TWO
    has_offsets = False

    @property
    def block(self) -> int:
        return self.form.block

    @property
    def size(self) -> int:
        """Of a record, in bytes."""
        return SCALE_BYTES + self.block * TWO

    def fill(self, slabs: Tensor, matrix: Blocks, rows: Tensor) -> Tensor:
        """Write the matrix's rows [slabs, SLAB], where -1 pads. Returns [slabs, blocks] bool: which are not zero."""
        chosen = matrix.rows(rows.flatten().clamp(min=0))
        columns = len(slabs), self.strands, TWO
        scales, codes = self._views(slabs)
        scales.copy_(chosen.scales.masked_fill(rows.flatten() < 0, 0).unflatten(1, columns).permute(1, 2, 0, 3))
        # A word holds one column's codes for four inputs: [blocks, words, slabs, strands, TWO, 4].
        given = chosen.words.contiguous().view(torch.uint8).view(len(chosen.scales), -1, *columns, 4)
        codes.unflatten(3, (-1, 4)).copy_(given.permute(2, 3, 0, 1, 5, 4))
        return (scales != 0).any(dim=3).any(dim=1)

    def read(self, slabs: Tensor, inputs: int) -> Blocks:
        """Each stored column, as a row."""
        scales, codes = self._views(slabs)
        by_column = codes.permute(0, 1, 4, 2, 3).flatten(3).flatten(0, 2)
        return Blocks.of(self.form, by_column[:, :inputs], None, scales=scales.mT.flatten(0, 2))

    def _views(self, slabs: Tensor) -> tuple[Tensor, Tensor]:
        """The scales [slabs, strands, blocks, TWO], and the codes [slabs, strands, blocks, block, TWO]."""
        records = slabs.unflatten(2, (slabs.shape[2] // self.size, self.size))
        scales, codes = records.tensor_split([SCALE_BYTES], dim=3)
        return scales.view(torch.float32), codes.unflatten(3, (self.block, TWO))


@inline
def record_at(a: Arguments, slab: Pointer, k: int) -> Pointer:
    """The record that holds input `k`, in a slab's first strand."""
    return slab + k // a.block * (SCALE_BYTES + a.block * TWO)


@intrinsic
def as_pair(_: Numba, first: Numba, second: Numba) -> Numba:
    """Two vectors of values that bf16 holds exactly, as the words of the bf16 dot. The first takes the high halves."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        high, low = (builder.bitcast(values, like(values, I32)) for values in args)
        return builder.bitcast(builder.or_(high, builder.lshr(low, constant(low, 16))), F32S)

    return vector(vector, vector), emit


@inline
def in_pairs(p: Panel, scratch: Pointer) -> Panel:
    """The same panel with its weights as pairs of bf16, in scratch. It meanwhile fetches the records that follow."""
    apart = p.depth // 2 * TWO
    for strand in range(SLAB // TWO):
        codes, words = row(p.w, strand), scratch + strand * apart
        for pair in range(p.depth // 2):
            prefetch_far(codes, AHEAD + 2 * pair * TWO)
            for column in range(0, TWO, LANES):
                first, count = codes + (2 * pair * TWO + column), TWO - column  # a strand may be under a vector wide
                store(words + (pair * TWO + column), as_pair(load(first, count), load(first + TWO, count)), count)
    return Panel(p.x, p.stride, in_rows(cast(scratch, "int32"), apart), apart, p.depth // 2, p.sums)


@inline
def add_scaled(record: Pointer, block_sums: Pointer, sums: Pointer, rows: int, scales: Pointer) -> None:
    """sums += block_sums * the record's scales, which are first put side by side in `scales`."""
    for strand in range(SLAB // TWO):
        copy(cast(row(record, strand), "float32"), scales + strand * TWO, TWO)
    for first in range(0, rows * SLAB, SLAB):
        for column in range(0, SLAB, LANES):
            at = first + column
            store(sums + at, load(sums + at) + load(block_sums + at) * load(scales + column))


def fp8_product_kernel(a: Arguments, task: int, address: int) -> None:
    b, scratch = find_block(a, task), floats(address)
    if b.rows <= 0:
        return
    held, staged = cast(scratch, "int32"), scratch + a.staged_at
    sums, block_sums = scratch + a.sums_at, scratch + a.block_sums_at
    paired = holds(a.staging, "bfloat16") and b.rows > FEW_ROWS
    if held[0] != b.number:
        held[0] = b.number
        for i in range(b.rows):
            if paired:
                stage(a, input_row(a, b, i), cast(staged + i * a.stride, a.staging))
            else:
                stage(a, input_row(a, b, i), staged + i * a.stride)
    for index in range(slab_count(a, task)):
        slab = slab_at(a, task, index)
        span = row(a.spans, b.matrix, slab)
        clear(sums, b.rows)
        for k in range(span[0], span[1], a.block):
            record = record_at(a, slab_of(a, b.matrix, slab), k)
            codes = cast(record + SCALE_BYTES, "float8_e4m3fn")
            panel = Panel(staged + (k // 2 if paired else k), a.stride, codes, a.apart, a.block, block_sums)
            if paired:
                clear(block_sums, b.rows)
                multiply_panel(in_pairs(panel, scratch + a.strip_at), b.rows)
            elif b.rows <= FEW_ROWS:
                clear(block_sums, b.rows)
                multiply_panel(panel, b.rows)
            else:
                multiply_widened(panel, b.rows, scratch + a.strip_at, (block_sums, SLAB))
            add_scaled(record, block_sums, sums, b.rows, scratch + a.scales_at)
        deliver(a, sums, slab, b)

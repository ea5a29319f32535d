"""The layout and the GEMM for FP8 weights, which are widened as they are read. Inputs are rounded as for bf16 weights.

Each block of K is summed in order, and the blocks are then scaled and added in order. So an output has the same bits
whatever rows it was computed with.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

from latentserve.kernels.blocks import Blocks, Form
from latentserve.kernels.cpu.gemm.floats import (
    NUM_STREAMS,
    STREAM_WIDTH,
    KBlock,
    Staging,
    multiply_block,
    multiply_widened,
    stage_row,
)
from latentserve.kernels.cpu.gemm.tasks import (
    PREFETCH_AHEAD,
    Gemm,
    clear,
    count_panels,
    epilogue,
    find_rows,
    input_row,
    needs_staging,
    nth_panel,
    panel_weights,
)
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.target import PANEL, REGISTER_LANES
from latentserve.kernels.cpu.simd.pointer import (
    I32,
    Numba,
    Pointer,
    cast,
    constant,
    copy,
    floats_at,
    has_format,
    in_rows,
    like,
    prefetch_far,
    row,
)
from latentserve.kernels.cpu.simd.vector import F32S, LANES, load, store, vector

SCALE_BYTES = 4 * STREAM_WIDTH  # the fp32 scales at the start of a record
FEW_ROWS = 6 if REGISTER_LANES == 16 else 2  # with more rows, each weight is widened once into scratch


@dataclass(frozen=True)
class Fp8Layout:
    """How a panel holds FP8 `Blocks`. Each stream has a record for each block of K.

    A record is its columns' fp32 scales, and then their codes for one input after another.
    """

    form: Form
    inputs: torch.dtype  # what the activations are rounded to
    pairs: bool  # whether a task of more than FEW_ROWS rows uses the bf16 dot

    num_streams = NUM_STREAMS
    has_offsets = False

    @property
    def block(self) -> int:
        return self.form.block

    @property
    def record_bytes(self) -> int:
        return SCALE_BYTES + self.block * STREAM_WIDTH

    def fill(self, panels: Tensor, matrix: Blocks, rows: Tensor) -> Tensor:
        """Write into `panels` the matrix's rows whose indices are in `rows` [panels, PANEL], where -1 is padding.

        Returns [panels, blocks] bool: whether each block of K has a scale that is not zero.
        """
        chosen = matrix.rows(rows.flatten().clamp(min=0))
        columns = len(panels), NUM_STREAMS, STREAM_WIDTH
        scales, codes = self._views(panels)
        scales.copy_(chosen.scales.masked_fill(rows.flatten() < 0, 0).unflatten(1, columns).permute(1, 2, 0, 3))
        # A word holds one column's codes for four inputs: [blocks, words, panels, streams, STREAM_WIDTH, 4].
        quads = chosen.words.contiguous().view(torch.uint8).view(len(chosen.scales), -1, *columns, 4)
        codes.unflatten(3, (-1, 4)).copy_(quads.permute(2, 3, 0, 1, 5, 4))
        return (scales != 0).any(dim=3).any(dim=1)

    def read(self, panels: Tensor, inputs: int) -> Blocks:
        """Read back each stored column, as a row."""
        scales, codes = self._views(panels)
        by_column = codes.permute(0, 1, 4, 2, 3).flatten(3).flatten(0, 2)
        return Blocks.of(self.form, by_column[:, :inputs], None, scales=scales.mT.flatten(0, 2))

    def _views(self, panels: Tensor) -> tuple[Tensor, Tensor]:
        """View the scales [panels, streams, blocks, columns] and codes [panels, streams, blocks, block, columns]."""
        records = panels.unflatten(2, (panels.shape[2] // self.record_bytes, self.record_bytes))
        scales = records[..., :SCALE_BYTES].view(torch.float32)
        return scales, records[..., SCALE_BYTES:].unflatten(3, (self.block, STREAM_WIDTH))


class Fp8Scratch(NamedTuple):
    staged_block: int  # see `needs_staging`
    acc: int  # [block rows + 1, PANEL]
    block_acc: int  # [block rows + 1, PANEL]: the sums of one block of K, before its scales
    scales: int  # [PANEL]
    staged: int  # [block rows + 1, stride]
    strip: int  # widened weights


class Fp8GemmArgs(NamedTuple):
    gemm: Gemm
    staging: Staging
    stream_stride: int
    block: int
    regions: Fp8Scratch


@inline
def record_at(stream: Pointer, k: int, block: int) -> Pointer:
    """Point at the record that holds input `k`."""
    return stream + k // block * (SCALE_BYTES + block * STREAM_WIDTH)


@intrinsic
def as_pair(_: Numba, first: Numba, second: Numba) -> Numba:
    """Join two vectors that bf16 holds exactly into the words of the bf16 dot. The first takes the high halves."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        high, low = (builder.bitcast(values, like(values, I32)) for values in args)
        return builder.bitcast(builder.or_(high, builder.lshr(low, constant(low, 16))), F32S)

    return vector(vector, vector), emit


@inline
def in_pairs(p: KBlock, scratch: Pointer) -> KBlock:
    """Widen a block's weights to pairs of bf16 in scratch, and meanwhile prefetch the records that follow."""
    num_pairs = p.k_size // 2
    stream_stride = num_pairs * STREAM_WIDTH
    for stream in range(NUM_STREAMS):
        codes = row(p.w, stream)
        words = scratch + stream * stream_stride
        for pair in range(num_pairs):
            prefetch_far(codes, PREFETCH_AHEAD + 2 * pair * STREAM_WIDTH)
            for column in range(0, STREAM_WIDTH, LANES):
                first = codes + (2 * pair * STREAM_WIDTH + column)
                count = STREAM_WIDTH - column  # a stream may be under a vector wide
                joined = as_pair(load(first, count), load(first + STREAM_WIDTH, count))
                store(words + (pair * STREAM_WIDTH + column), joined, count)
    return KBlock(p.x, p.x_stride, in_rows(cast(scratch, "int32"), stream_stride), stream_stride, num_pairs, p.acc)


@inline
def add_scaled(record: Pointer, block_acc: Pointer, acc: Pointer, rows: int, scales: Pointer) -> None:
    """Add `block_acc` times the record's scales to `acc`. The streams' scales are first gathered in `scales`."""
    for stream in range(NUM_STREAMS):
        copy(cast(row(record, stream), "float32"), scales + stream * STREAM_WIDTH, STREAM_WIDTH)
    for first in range(0, rows * PANEL, PANEL):
        for column in range(0, PANEL, LANES):
            offset = first + column
            store(acc + offset, load(acc + offset) + load(block_acc + offset) * load(scales + column))


def fp8_gemm_kernel(a: Fp8GemmArgs, task: int, address: int) -> None:
    g = a.gemm
    b = find_rows(g, task)
    if b.rows <= 0:
        return
    scratch = floats_at(address)
    acc = scratch + a.regions.acc
    block_acc = scratch + a.regions.block_acc
    staged = scratch + a.regions.staged
    stride = a.staging.stride
    uses_dot = has_format(a.staging.stored_as, "bfloat16") and b.rows > FEW_ROWS
    if needs_staging(b, scratch):
        for i in range(b.rows):
            if uses_dot:
                stage_row(g, a.staging, input_row(g, b, i), cast(staged + i * stride, a.staging.stored_as))
            else:
                stage_row(g, a.staging, input_row(g, b, i), staged + i * stride)

    for n in range(count_panels(g, task)):
        panel = nth_panel(g, task, n)
        k_range = row(g.k_ranges, b.matrix, panel)
        clear(acc, b.rows)
        for k in range(k_range[0], k_range[1], a.block):
            record = record_at(panel_weights(g.panels, b.matrix, panel), k, a.block)
            codes = cast(record + SCALE_BYTES, "float8_e4m3fn")
            block = KBlock(staged + (k // 2 if uses_dot else k), stride, codes, a.stream_stride, a.block, block_acc)
            if uses_dot:
                clear(block_acc, b.rows)
                multiply_block(in_pairs(block, scratch + a.regions.strip), b.rows)
            elif b.rows <= FEW_ROWS:
                clear(block_acc, b.rows)
                multiply_block(block, b.rows)
            else:
                multiply_widened(block, b.rows, scratch + a.regions.strip, (block_acc, PANEL))
            add_scaled(record, block_acc, acc, b.rows, scratch + a.regions.scales)
        epilogue(g, acc, panel, b)

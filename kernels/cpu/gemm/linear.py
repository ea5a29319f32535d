"""The ops on packed weights: linear layers, MLA's THD and HTR projections, and the embedding lookup."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.blocks import HADAMARD_SIZE
from latentserve.kernels.cpu.elementwise import OptionalNorm
from latentserve.kernels.cpu.gemm import integers
from latentserve.kernels.cpu.gemm.floats import (
    STREAM_WIDTH,
    STRIP_K,
    FloatGemmArgs,
    FloatScratch,
    Staging,
    float_gemm_kernel,
)
from latentserve.kernels.cpu.gemm.fp8 import SCALE_BYTES, Fp8GemmArgs, Fp8Layout, Fp8Scratch, fp8_gemm_kernel, record_at
from latentserve.kernels.cpu.gemm.integers import IntegerGemmArgs, IntegerScratch, integer_gemm_kernel
from latentserve.kernels.cpu.gemm.packing import FloatLayout, Packed
from latentserve.kernels.cpu.gemm.records import RECORD_WIDTH, IntegerLayout, unpack_group
from latentserve.kernels.cpu.gemm.tasks import Gemm, Panels, panel_weights
from latentserve.kernels.cpu.runtime.arguments import Null, partition
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.runtime.target import PANEL, REGISTER_LANES, STREAMS
from latentserve.kernels.cpu.simd.hadamard import hadamard, load_group, store_group, times
from latentserve.kernels.cpu.simd.pointer import IntPointer, Pointer, cast, floats_at, is_given, row
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import Norm
from latentserve.kernels.ops import Ops

BLOCK_ROWS = 192  # the most rows in a task
STAGED_BYTES = 768 << 10  # a block has fewer rows if they would take more, so that they stay in the L2 cache
MIN_TASK_K = 512  # with fewer inputs than this, a task takes several panels


def block_rows_of(weight: Packed) -> int:
    """Return the most rows that a task multiplies by this weight: a multiple of the register tile's six."""
    if isinstance(weight.layout, IntegerLayout):
        limit = BLOCK_ROWS // 2
        staged_itemsize = 1
    else:
        limit = BLOCK_ROWS
        staged_itemsize = 2 if weight.layout.pairs else 4
    rows_that_fit = STAGED_BYTES / (max(1, weight.shape[-1]) * staged_itemsize)
    return min(limit, max(2, round(rows_that_fit / 6)) * 6)


def gemm(
    launch: Launcher,
    x: Tensor,
    weight: Packed,
    out: Tensor,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    blocks: Tensor | None = None,
    gather: Tensor | None = None,
) -> None:
    """Multiply x [T, C] by one matrix, or x [T, H, C] by one for each head.

    `blocks` and `gather` make it a MoE layer's grouped GEMM. They are described in `Gemm`.
    """
    layout = weight.layout
    inputs = weight.shape[-1]
    num_matrices, num_streams, num_stored, _ = weight.values.shape
    max_rows = block_rows_of(weight)
    num_row_blocks = -(-len(out) // max_rows)
    panels_per_task = max(1, MIN_TASK_K // max(1, inputs))
    in_pairs = isinstance(layout, FloatLayout) and layout.pairs and inputs > 0
    common = Gemm(
        x=x,
        out=out,
        residual=residual,
        norm=OptionalNorm.of(norm),
        panels=Panels(weight.streams.view(torch.int32) if in_pairs else weight.streams, num_streams, num_stored),
        num_zero_panels=weight.k_ranges.shape[1] - num_stored,
        k_ranges=weight.k_ranges,
        column_outputs=weight.column_outputs,
        bias=weight.bias,
        is_gated=bool(weight.gated),
        gate=weight.gate,
        inputs=inputs,
        k_size=inputs + -inputs % layout.block,
        rows=len(out),
        num_row_blocks=num_row_blocks,
        block_rows=-(-len(out) // max(1, 6 * num_row_blocks)) * 6,  # the blocks share the rows evenly
        tasks_per_block=max(1, num_stored // panels_per_task),
        blocks=blocks,
        gather=gather,
    )
    tasks = common.tasks_per_block * (num_row_blocks * num_matrices if blocks is None else len(blocks))
    scratch_rows = max_rows + 1  # a register tile may cover one row more
    if isinstance(layout, IntegerLayout):
        _integer_gemm(launch, tasks, common, weight, layout, scratch_rows)
    elif isinstance(layout, Fp8Layout):
        _fp8_gemm(launch, tasks, common, layout, scratch_rows)
    else:
        _float_gemm(launch, tasks, common, layout, scratch_rows)


def _staging(layout: FloatLayout | Fp8Layout, k_size: int) -> Staging:
    stride = k_size + -k_size % 32 + 16  # an odd number of cache lines, so that rows use different sets
    return Staging(Null(layout.inputs), Null(torch.bfloat16 if layout.pairs else torch.float32), stride)


def _float_gemm(launch: Launcher, tasks: int, g: Gemm, layout: FloatLayout, rows: int) -> None:
    staging = _staging(layout, g.k_size)
    sizes = FloatScratch(staged_block=1, acc=rows * PANEL, staged=rows * staging.stride, strip=STRIP_K * PANEL)
    regions, scratch = partition(sizes)
    has_no_epilogue = g.out.dtype == torch.float32 and g.residual is None and g.bias is None and not g.is_gated
    arguments = FloatGemmArgs(g, staging, g.panels.streams.stride(0), has_no_epilogue, g.out.stride(0), regions)
    launch(float_gemm_kernel, tasks, arguments, scratch)


def _fp8_gemm(launch: Launcher, tasks: int, g: Gemm, layout: Fp8Layout, rows: int) -> None:
    staging = _staging(layout, g.k_size)
    sizes = Fp8Scratch(
        staged_block=1,
        acc=rows * PANEL,
        block_acc=rows * PANEL,
        scales=PANEL,
        staged=rows * staging.stride,
        strip=STRIP_K * PANEL,
    )
    regions, scratch = partition(sizes)
    launch(fp8_gemm_kernel, tasks, Fp8GemmArgs(g, staging, g.panels.streams.stride(0), layout.block, regions), scratch)


def _integer_gemm(launch: Launcher, tasks: int, g: Gemm, weight: Packed, layout: IntegerLayout, rows: int) -> None:
    groups = rows * g.k_size // layout.group
    sizes = IntegerScratch(
        staged_block=1,
        acc=rows * PANEL,
        unpacked=STREAMS * integers.BLOCK_K // layout.group * layout.unpacked.record_bytes // 4,
        codes=rows * g.k_size // 4,
        scales=groups,
        corrections=groups,
        sums=groups,
        row=2 * g.k_size,
    )
    regions, scratch = partition(sizes)
    launch(integer_gemm_kernel, tasks, IntegerGemmArgs(g, layout, weight.balance, weight.order, regions), scratch)


@implements(Ops.linear)
def linear(
    launch: Launcher, x: Tensor, weight: Packed, norm: Norm | None, residual: Tensor | None, out: Tensor
) -> None:
    gemm(launch, x, weight, out, norm=norm, residual=residual)


@implements(Ops.project_k_thd)
def project_k_thd(launch: Launcher, q_nope: Tensor, w_k: Packed, out: Tensor) -> None:
    gemm(launch, q_nope, w_k, out)


@implements(Ops.project_v_htr)
def project_v_htr(launch: Launcher, mixed: Tensor, w_v: Packed, out: Tensor) -> None:
    gemm(launch, mixed, w_v, out)


# The embedding reads a column of the same packed matrix that a tied LM head multiplies by. A task takes one token.


class Lookup(NamedTuple):
    token_ids: Pointer
    out: Pointer
    panels: Panels
    output_columns: Pointer
    width: int


class EmbedArgs(NamedTuple):
    lookup: Lookup
    block: int  # the layout's block of K: 2 for pairs of bf16, 1 for other floats, or the inputs of one FP8 scale


def embed_kernel(a: EmbedArgs, token: int, scratch: int) -> None:
    lookup = a.lookup
    panel, panel_column = divmod(lookup.output_columns[lookup.token_ids[token]], PANEL)
    stream, column = divmod(panel_column, STREAM_WIDTH)
    w = row(panel_weights(lookup.panels, 0, panel), stream)
    out = row(lookup.out, token)
    for k in range(lookup.width):
        offset = (k // 2 * STREAM_WIDTH + column) * 2 + 1 - k % 2 if a.block == 2 else k * STREAM_WIDTH + column
        out[k] = w[offset] if panel < lookup.panels.num_stored else 0


def embed_fp8_kernel(a: EmbedArgs, token: int, scratch: int) -> None:
    lookup = a.lookup
    panel, panel_column = divmod(lookup.output_columns[lookup.token_ids[token]], PANEL)
    stream, column = divmod(panel_column, STREAM_WIDTH)
    w = row(panel_weights(lookup.panels, 0, panel), stream)
    out = row(lookup.out, token)
    for k in range(lookup.width):
        record = record_at(w, k, a.block)
        code = cast(record + SCALE_BYTES, "float8_e4m3fn") + (k % a.block * STREAM_WIDTH + column)
        out[k] = code[0] * cast(record, "float32")[column] if panel < lookup.panels.num_stored else 0


class IntegerEmbedArgs(NamedTuple):
    lookup: Lookup
    layout: IntegerLayout
    balance: Pointer
    order: IntPointer


def embed_integer_kernel(a: IntegerEmbedArgs, token: int, scratch: int) -> None:
    lookup = a.lookup
    panel, column = divmod(lookup.output_columns[lookup.token_ids[token]], PANEL)
    is_stored = panel < lookup.panels.num_stored
    w = panel_weights(lookup.panels, 0, panel)
    out = row(lookup.out, token)
    group_size = a.layout.group

    values = floats_at(scratch)  # one group's dequantised weights
    # The group's unpacked record. This pointer has no stream stride, so it holds just the column's own stream.
    record = values + HADAMARD_SIZE
    lane = column % RECORD_WIDTH
    codes = cast(record + (RECORD_WIDTH * (1 + a.layout.has_offsets) + lane), "int8")
    for c in range(0, lookup.width, group_size):
        if is_stored:
            unpack_group(a.layout, w, c // group_size, column - column % REGISTER_LANES, record)
        for k in range(group_size):
            level = (codes[k // 4 * 4 * RECORD_WIDTH + k % 4] - a.layout.zero_point + 128) % 256 - 128
            values[k] = record[lane] * level if is_stored else 0
            if a.layout.has_offsets and is_stored:
                values[k] += record[RECORD_WIDTH + lane]
        if a.layout.uses_hadamard:
            balance = load_group(a.balance + c, lookup.width - c)
            store_group(values, times(hadamard(load_group(values, HADAMARD_SIZE)), balance))
        for k in range(min(group_size, lookup.width - c)):
            out[a.order[c + k] if is_given(a.order) else c + k] = values[k]


@implements(Ops.embed)
def embed(launch: Launcher, token_ids: Tensor, weight: Packed, out: Tensor) -> None:
    layout = weight.layout
    panels = Panels(weight.streams, layout.num_streams, weight.values.shape[2])
    lookup = Lookup(token_ids, out, panels, weight.output_columns, weight.shape[-1])
    if isinstance(layout, IntegerLayout):
        arguments = IntegerEmbedArgs(lookup, layout, weight.balance, weight.order)
        launch(embed_integer_kernel, len(token_ids), arguments, HADAMARD_SIZE + layout.unpacked.record_bytes // 4)
    else:
        kernel = embed_fp8_kernel if isinstance(layout, Fp8Layout) else embed_kernel
        launch(kernel, len(token_ids), EmbedArgs(lookup, layout.block))

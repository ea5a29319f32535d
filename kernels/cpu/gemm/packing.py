"""Packing weights for the GEMMs: panels of PANEL output columns, each stored along K, the axis that is summed over.

A panel's columns are dealt out to two or four *streams*, which lie far apart in memory, because a core reads faster
from several places in turn than from one. A stream holds its part of one panel after another.

Zeros cost nothing. Outputs whose weights are all zero move to panels of their own, which are not stored, and each
panel notes the range of K where it is not zero. A converted model has many of both.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from latentserve.kernels.blocks import Blocks
from latentserve.kernels.cpu.gemm.floats import NUM_STREAMS, STREAM_WIDTH
from latentserve.kernels.cpu.gemm.fp8 import Fp8Layout
from latentserve.kernels.cpu.gemm.records import IntegerLayout
from latentserve.kernels.cpu.gemm.repack import fill_records
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.runtime.target import CACHE_LINE, PANEL, REGISTER_LANES, STREAMS
from latentserve.kernels.cpu.simd.vector import LEAST_FACTOR
from latentserve.kernels.file_blocks import Quantized
from latentserve.kernels.operands import SILU, Gate, Matrix

ELEMENTS_AT_ONCE = 1 << 20  # bounds the copies made while packing
FIRST_BLOCK_BYTES = 1 << 20  # of an arena
MAX_BLOCK_BYTES = 32 << 20
MEMORY_PAGE = 4096

# Where each column of a panel is stored in bf16: a 32-bit word holds the same lane of two registers.
INTERLEAVED = torch.arange(PANEL).view(-1, REGISTER_LANES, 2).mT.flatten()


def on_huge_pages(size: int) -> Tensor:
    """Allocate bytes that start on a cache line. numpy asks Linux for huge pages for a large array; torch does not."""
    block = torch.from_numpy(np.empty(size + CACHE_LINE, np.uint8))
    return block[-block.data_ptr() % CACHE_LINE :][:size]


class Arena:
    """Allocates weights from large blocks on huge pages. A block is freed with the last weight in it.

    Blocks double in size, so that a small adapter takes no whole huge page.
    The KV cache does not use it, because the first touch of a huge page would stall a step.
    """

    def __init__(self) -> None:
        self.rest = torch.empty(0, dtype=torch.uint8)
        self.block_bytes = FIRST_BLOCK_BYTES

    def take(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = int(np.prod(shape)) * dtype.itemsize
        if size > len(self.rest) or not len(self.rest):
            self.rest = on_huge_pages(max(size, self.block_bytes))
            self.block_bytes = min(2 * len(self.rest), MAX_BLOCK_BYTES)
        taken = self.rest[:size]
        self.rest = self.rest[size + -size % CACHE_LINE :]
        return taken.view(dtype).view(shape)


@dataclass(frozen=True)
class FloatLayout:
    """How a panel holds unquantised weights. Each stream is [K, STREAM_WIDTH]."""

    stored: torch.dtype
    inputs: torch.dtype  # what the activations are rounded to
    pairs: bool = False  # for the bf16 dot: a word holds two steps of K, the first in its high half

    num_streams = NUM_STREAMS

    @property
    def block(self) -> int:
        """K is padded to a multiple of this."""
        return 2 if self.pairs else 1

    def fill(self, panels: Tensor, matrix: Tensor, rows: Tensor) -> Tensor:
        """Write into `panels` the matrix's rows whose indices are in `rows` [panels, PANEL], where -1 is padding.

        Returns [panels, blocks] bool: whether each block of K has a weight that is not zero.
        """
        # Indexing, masks and `any` would say this more plainly, and take torch four times as long.
        chosen = matrix.index_select(0, rows.flatten().clamp(min=0))
        chosen.index_fill_(0, (rows.flatten() < 0).nonzero()[:, 0], 0)
        values = functional.pad(chosen, (0, -matrix.shape[1] % self.block)).unflatten(0, rows.shape)
        nonzero = (values.abs().amax(dim=1) != 0).unflatten(-1, (-1, self.block)).any(dim=-1)
        values = values.to(self.stored).contiguous()  # [panels, PANEL, K]
        if self.inputs == torch.bfloat16:
            # Zero the weights below LEAST_FACTOR. `hardshrink` zeroes its threshold too, so that is the bf16 below it.
            values = functional.hardshrink(values, LEAST_FACTOR * (1 - 2**-8))
        if self.pairs:
            words = values.view(torch.int32)
            values = words << 16 | words >> 16 & 0xFFFF
        by_stream = values.unflatten(1, (-1, STREAM_WIDTH)).mT
        panels.view(values.dtype).view(by_stream.shape).copy_(by_stream)
        return nonzero

    def read(self, panels: Tensor) -> Tensor:
        """Read back each stored column, as a row."""
        words = panels.unflatten(2, (panels.shape[2] // STREAM_WIDTH // self.block, STREAM_WIDTH, self.block))
        return words.transpose(2, 3).flip(4).flatten(3).flatten(0, 2)


Layout: TypeAlias = FloatLayout | IntegerLayout | Fp8Layout


@dataclass(frozen=True)
class Packed:
    """The CPU backend's weight: one matrix or a stack, in panels."""

    layout: Layout
    shape: tuple[int, ...]  # of the plain matrix, or stack
    gated: Gate | bool  # if so, the first half of each panel is gates, and the second half their up-projections
    values: Tensor  # [matrices, streams, stored panels, a stream's elements of one panel]
    balance: Tensor | None  # [matrices, C]: each matrix's `Blocks.balance`
    order: Tensor | None  # [matrices, C]: each matrix's `Blocks.order`
    k_ranges: Tensor  # [matrices, panels, 2] int32: the start and the end of the part of K that is not zero
    column_outputs: Tensor  # [panels * PANEL] int32: the output that each column computes, or -1 for padding
    output_columns: Tensor  # [N] int32: where each output's weights are stored, as panel * PANEL + lane
    bias: Tensor | None  # [matrices, panels * PANEL] fp32
    # The launches that `prepared.py` keeps for this weight, by the op and the shape of its input.
    prepared: dict[Any, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def outputs(self) -> int:
        return self.shape[-2] // (2 if self.gated else 1)

    @cached_property
    def streams(self) -> Tensor:
        """The streams of one matrix after another."""
        return self.values.flatten(0, 1)

    def panels(self, matrix: int) -> Tensor:
        """View one matrix as [stored panels, streams, elements], as a layout fills and reads it."""
        return self.values[matrix].transpose(0, 1)

    @property
    def gate(self) -> Gate:
        return self.gated if isinstance(self.gated, Gate) else SILU

    @property
    def opened(self) -> "Packed":
        """The same weight without its activation."""
        return replace(self, gated=False)


def _allocate_streams(arena: Arena, count: int, streams: int, panels: int, size: int, dtype: torch.dtype) -> Tensor:
    """Allocate `Packed.values`. Long streams start evenly apart within a page, to use different sets of the L1."""
    length = panels * size * dtype.itemsize
    gap = (MEMORY_PAGE // STREAMS - length) % MEMORY_PAGE if length >= 8 * MEMORY_PAGE else 0
    taken = arena.take(count, streams, (length + gap) // dtype.itemsize, dtype=dtype)
    return taken[..., : panels * size].unflatten(2, (panels, size))


def _padded(rows: Tensor, multiple: int) -> Tensor:
    return functional.pad(rows, (0, -len(rows) % multiple), value=-1)


def _assign_columns(is_stored: Tensor, gated: bool) -> tuple[Tensor, int]:
    """Return `Packed.column_outputs`, and how many panels must be stored."""
    rows = torch.arange(len(is_stored))
    if gated:
        halves = [_padded(half, PANEL // 2).view(-1, PANEL // 2) for half in rows.chunk(2)]
        return torch.cat(halves, dim=1).flatten(), len(halves[0])
    stored = _padded(rows[is_stored], PANEL)
    return torch.cat([stored, _padded(rows[~is_stored], PANEL)]), len(stored) // PANEL


def _nonzero_ranges(nonzero: Tensor, block: int) -> Tensor:
    """Turn nonzero [panels, blocks] into `Packed.k_ranges`. A panel of zeros has an empty range."""
    flags = nonzero.int()
    first = flags.argmax(dim=1)
    end = flags.shape[1] - flags.flip(1).argmax(dim=1)
    return torch.stack([first, end], dim=1) * block * flags.amax(dim=1, keepdim=True)


def pack(
    launch: Launcher,
    matrices: Iterable[Tensor] | Iterable[Quantized],
    count: int | None,
    layout: Layout,
    arena: Arena,
    gated: Gate | bool,
    bias: Tensor | None = None,
) -> Packed:
    """Pack a stack of `count` matrices or, without a count, just one. Quantised layouts take quantised matrices."""
    remaining: Iterator[Any] = iter(matrices)
    first = next(remaining)
    outputs, inputs = first.shape
    k_size = inputs + -inputs % layout.block
    lanes = torch.arange(PANEL)  # where each column of a panel is stored
    by_input = {}
    if isinstance(layout, FloatLayout):
        size = STREAM_WIDTH * k_size
        dtype = layout.stored
        is_nonzero = first.any(dim=1)
        if dtype == torch.bfloat16 and not layout.pairs:
            lanes = INTERLEAVED
    else:
        size = k_size // layout.block * layout.record_bytes
        dtype = torch.uint8
        is_nonzero = first.nonzero_rows() | layout.has_offsets
        if isinstance(first, Blocks):
            for name in first.parts.keys() & {"balance", "order"}:
                by_input[name] = first.parts[name].new_empty(count or 1, inputs)

    # A stack stores even its outputs of zeros, as its matrices share their columns and only the first has been read.
    column_outputs, num_stored = _assign_columns(is_nonzero | (count is not None), bool(gated))
    columns = (column_outputs >= 0).nonzero()[:, 0]
    output_columns = torch.empty(outputs, dtype=torch.int64)
    output_columns[column_outputs[columns]] = columns // PANEL * PANEL + lanes[columns % PANEL]
    packed = Packed(
        layout=layout,
        shape=(outputs, inputs) if count is None else (count, outputs, inputs),
        gated=gated,
        values=_allocate_streams(arena, count or 1, layout.num_streams, num_stored, size, dtype),
        balance=by_input.get("balance"),
        order=by_input.get("order"),
        k_ranges=torch.zeros(count or 1, len(column_outputs) // PANEL, 2, dtype=torch.int32),
        column_outputs=column_outputs.int(),
        output_columns=output_columns.int(),
        bias=None if bias is None else bias.float().view(-1, outputs)[:, column_outputs],
    )
    if not k_size:
        return packed

    stored_rows = column_outputs.view(-1, PANEL)[:num_stored, lanes.argsort()]
    for index, matrix in enumerate(chain([first], remaining)):
        for name, rows in by_input.items():
            rows[index] = matrix.parts[name]
        if isinstance(layout, IntegerLayout):
            fill_records(launch, layout, matrix, stored_rows, packed.values[index], packed.k_ranges[index])
        else:
            _fill_in_pieces(layout, matrix, stored_rows, packed.panels(index), packed.k_ranges[index])
    return packed


def _fill_in_pieces(
    layout: FloatLayout | Fp8Layout, matrix: Any, rows: Tensor, panels: Tensor, k_ranges: Tensor
) -> None:
    """Fill one matrix's panels with torch, a few at a time."""
    panels_at_once = max(1, ELEMENTS_AT_ONCE // (panels.shape[1] * panels.shape[2]))
    for start in range(0, len(panels), panels_at_once):
        chosen = slice(start, min(start + panels_at_once, len(panels)))
        nonzero = layout.fill(panels[chosen], matrix, rows[chosen])
        k_ranges[chosen] = _nonzero_ranges(nonzero, layout.block)


def unpack(packed: Packed) -> Matrix:
    """Return the plain values that a packed weight stands for."""
    inputs = packed.shape[-1]

    def stored_rows(index: int) -> Tensor:
        if isinstance(packed.layout, FloatLayout):
            return packed.layout.read(packed.panels(index))
        balance, order = (None if rows is None else rows[index] for rows in (packed.balance, packed.order))
        return replace(packed.layout.read(packed.panels(index), inputs), balance=balance, order=order).values()

    stored = torch.stack([stored_rows(index) for index in range(len(packed.values))])
    with_zeros = functional.pad(stored, (0, 0, 0, len(packed.column_outputs) - stored.shape[1]))
    values = with_zeros[:, packed.output_columns, :inputs].reshape(packed.shape)
    if packed.bias is None:
        return Matrix(values, None, packed.gated)
    bias_columns = packed.column_outputs.argsort()[-len(packed.output_columns) :]  # padding's -1s sort first
    return Matrix(values, packed.bias[:, bias_columns].view(packed.shape[:-1]), packed.gated)

"""The layout of weights: slabs of output columns, each stored along the depth.

A slab's columns are a few *strands*. A matrix has a *stream* of memory for each, and a product reads those together.

Zeros cost nothing. Outputs whose weights are all zero move to slabs of their own, which are not stored, and each
slab notes the part of the depth where it is not zero. A converted model has many of both.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from latentserve.kernels.blocks import Blocks
from latentserve.kernels.cpu.products.fp8_product import Fp8Records
from latentserve.kernels.cpu.products.records import Records
from latentserve.kernels.cpu.runtime.target import REGISTER_LANES, SLAB, STREAMS
from latentserve.kernels.cpu.simd.tile import TWO
from latentserve.kernels.cpu.simd.vector import LEAST_FACTOR
from latentserve.kernels.operands import SILU, Gate, Matrix

ELEMENTS_AT_ONCE = 1 << 20  # bounds the copies made while packing
BLOCK_BYTES, PAGE = 32 << 20, 4096

# Where each column of a slab is stored in bf16: a 32-bit word holds the same lane of two registers.
WOVEN = torch.arange(SLAB).view(-1, REGISTER_LANES, 2).mT.flatten()


def on_huge_pages(size: int) -> Tensor:
    """Bytes that start on a cache line. numpy asks Linux for huge pages for a large array, and torch does not."""
    block = torch.from_numpy(np.empty(size + 64, np.uint8))
    return block[-block.data_ptr() % 64 :][:size]


class Arena:
    """Memory for weights, cut from large blocks. The cache is not: first touching a huge page would stall a step."""

    def __init__(self) -> None:
        self.rest = torch.empty(0, dtype=torch.uint8)

    def take(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = int(np.prod(shape)) * dtype.itemsize
        if size > len(self.rest) or not len(self.rest):
            self.rest = on_huge_pages(max(size, BLOCK_BYTES))
        taken, self.rest = self.rest[:size], self.rest[size + -size % 64 :]
        return taken.view(dtype).view(shape)


@dataclass(frozen=True)
class Floats:
    stored: torch.dtype
    inputs: torch.dtype  # what the other operand is rounded to
    pairs: bool = False  # for the bf16 dot: a word holds two steps of the depth, the first in its high half

    strands = SLAB // TWO

    @property
    def block(self) -> int:
        """The depth is a multiple of this."""
        return 2 if self.pairs else 1

    def fill(self, slabs: Tensor, matrix: Tensor, rows: Tensor) -> Tensor:
        """Write the matrix's rows [slabs, SLAB], where -1 pads. Returns [slabs, blocks] bool: which are not zero."""
        # Indexing, masks and `any` would say this more plainly, and take torch four times as long.
        chosen = matrix.index_select(0, rows.flatten().clamp(min=0))
        chosen.index_fill_(0, (rows.flatten() < 0).nonzero()[:, 0], 0)
        piece = functional.pad(chosen, (0, -matrix.shape[1] % self.block)).unflatten(0, rows.shape)
        used = (piece.abs().amax(dim=1) != 0).unflatten(-1, (-1, self.block)).any(dim=-1)
        piece = piece.to(self.stored).contiguous()  # [slabs, SLAB, depth]
        if self.inputs == torch.bfloat16:
            piece = functional.hardshrink(piece, LEAST_FACTOR * (1 - 2**-8))  # zeroes all up to the bf16 just below it
        if self.pairs:
            words = piece.view(torch.int32)
            piece = words << 16 | words >> 16 & 0xFFFF
        by_strand = piece.unflatten(1, (-1, TWO)).mT
        slabs.view(piece.dtype).view(by_strand.shape).copy_(by_strand)
        return used

    def read(self, slabs: Tensor) -> Tensor:
        """Each stored column, as a row."""
        words = slabs.unflatten(2, (slabs.shape[2] // TWO // self.block, TWO, self.block))
        return words.transpose(2, 3).flip(4).flatten(3).flatten(0, 2)


@dataclass(frozen=True)
class Packed:
    format: Floats | Records | Fp8Records
    shape: tuple[int, ...]  # of the plain matrix, or stack
    gated: Gate | bool  # the first half of each slab is gates, and the second half their up-projections
    values: Tensor  # [matrices, strands, stored slabs, a strand's elements]
    balance: Tensor | None  # [matrices, C], as is the next: those of `Blocks`
    order: Tensor | None
    spans: Tensor  # [matrices, slabs, 2] int32: the part of the depth that is not zero
    places: Tensor  # [slabs * SLAB] int32: the matrix row in each column, or -1 for padding
    homes: Tensor  # [N] int32: where each matrix row is stored, as slab * SLAB + lane
    bias: Tensor | None  # [matrices, slabs * SLAB] fp32
    prepared: dict[Any, Any] = field(default_factory=dict, init=False, compare=False, repr=False)  # direct calls of it

    @property
    def outputs(self) -> int:
        return self.shape[-2] // (2 if self.gated else 1)

    @cached_property
    def streams(self) -> Tensor:
        """Of one matrix after another."""
        return self.values.flatten(0, 1)

    def slabs(self, matrix: int) -> Tensor:
        """[stored slabs, strands, elements], as a format fills and reads them."""
        return self.values[matrix].transpose(0, 1)

    @property
    def gate(self) -> Gate:
        return self.gated if isinstance(self.gated, Gate) else SILU

    @property
    def opened(self) -> "Packed":
        return replace(self, gated=False)


def _streams(arena: Arena, count: int, strands: int, slabs: int, size: int, dtype: torch.dtype) -> Tensor:
    """Long ones start evenly apart within a page, so that they do not meet in the same sets of the L1 cache."""
    length = slabs * size * dtype.itemsize
    gap = (PAGE // STREAMS - length) % PAGE if length >= 8 * PAGE else 0
    taken = arena.take(count, strands, (length + gap) // dtype.itemsize, dtype=dtype)
    return taken[..., : slabs * size].unflatten(2, (slabs, size))


def _padded(rows: Tensor, multiple: int) -> Tensor:
    return functional.pad(rows, (0, -len(rows) % multiple), value=-1)


def _places(used: Tensor, gated: bool) -> tuple[Tensor, int]:
    """The matrix row for each column, and how many slabs must be stored."""
    rows = torch.arange(len(used))
    if gated:
        places = torch.cat([_padded(half, SLAB // 2).view(-1, SLAB // 2) for half in rows.chunk(2)], dim=1).flatten()
        return places, len(places) // SLAB
    stored = _padded(rows[used], SLAB)
    return torch.cat([stored, _padded(rows[~used], SLAB)]), len(stored) // SLAB


def pack(
    matrices: Iterable[Tensor] | Iterable[Blocks],
    count: int | None,
    format: Floats | Records | Fp8Records,
    arena: Arena,
    gated: Gate | bool,
    bias: Tensor | None = None,
) -> Packed:
    """Pack a stack of `count` matrices or, without a count, a single one. Records take `Blocks`."""
    each: Iterator[Any] = iter(matrices)
    first = next(each)
    (outputs, inputs), lanes = first.shape, torch.arange(SLAB)
    depth = inputs + -inputs % format.block
    if not isinstance(format, Floats):
        size, dtype, parts = depth // format.block * format.size, torch.uint8, first.parts
        used = first.scales.any(dim=0) | format.has_offsets
    else:
        size, dtype, parts, used = TWO * depth, format.stored, {}, first.any(dim=1)
        lanes = WOVEN if dtype == torch.bfloat16 and not format.pairs else lanes
    places, slabs = _places(used | (count is not None), bool(gated))
    columns = (places >= 0).nonzero()[:, 0]
    homes = torch.empty(outputs, dtype=torch.int64)
    homes[places[columns]] = columns // SLAB * SLAB + lanes[columns % SLAB]
    by_input = {name: parts[name].new_empty(count or 1, inputs) for name in ("balance", "order") if name in parts}
    packed = Packed(
        format=format,
        shape=(outputs, inputs) if count is None else (count, outputs, inputs),
        gated=gated,
        values=_streams(arena, count or 1, format.strands, slabs, size, dtype),
        balance=by_input.get("balance"),
        order=by_input.get("order"),
        spans=torch.zeros(count or 1, len(places) // SLAB, 2, dtype=torch.int32),
        places=places.int(),
        homes=homes.int(),
        bias=None if bias is None else bias.float().view(-1, outputs)[:, places],
    )
    at_once = max(1, ELEMENTS_AT_ONCE // max(1, format.strands * size))
    for index, matrix in enumerate(chain([first], each) if depth else []):
        for name, rows in by_input.items():
            rows[index] = matrix.parts[name]
        for slab in range(0, slabs, at_once):
            some = slice(slab, min(slab + at_once, slabs))
            steps = format.fill(packed.slabs(index)[some], matrix, places.view(-1, SLAB)[some, lanes.argsort()]).int()
            span = torch.stack([steps.argmax(dim=1), steps.shape[1] - steps.flip(1).argmax(dim=1)], dim=1)
            packed.spans[index, some] = span * format.block * steps.amax(dim=1, keepdim=True)
    return packed


def unpack(packed: Packed) -> Matrix:
    def stored_rows(index: int) -> Tensor:
        if isinstance(packed.format, Floats):
            return packed.format.read(packed.slabs(index))
        balance, order = (None if rows is None else rows[index] for rows in (packed.balance, packed.order))
        return replace(packed.format.read(packed.slabs(index), packed.shape[-1]), balance=balance, order=order).values()

    stored = torch.stack([stored_rows(index) for index in range(len(packed.values))])
    rows = functional.pad(stored, (0, 0, 0, len(packed.places) - stored.shape[1]))
    bias = None
    if packed.bias is not None:
        bias = packed.bias[:, packed.places.argsort()[-len(packed.homes) :]].view(packed.shape[:-1])
    return Matrix(rows[:, packed.homes, : packed.shape[-1]].reshape(packed.shape), bias, packed.gated)

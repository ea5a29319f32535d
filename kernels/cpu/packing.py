"""The layout of weights: slabs of output columns, each stored along the depth, so that a product reads one stream.

Zeros cost nothing. Outputs whose weights are all zero move to slabs of their own, which are not stored, and each
slab notes the part of the depth where it is not zero. A converted model has many of both.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from latentserve.kernels.cpu.target import REGISTER_LANES
from latentserve.kernels.cpu.vector import LANES, LEAST_FACTOR
from latentserve.kernels.operands import Matrix

SLAB = max(4 * REGISTER_LANES, 2 * LANES)  # output columns
GROUP = 32  # int8 weights along the depth that share a scale
VALUES_AT_ONCE = 1 << 20  # bounds the copies made while packing
BLOCK_BYTES = 32 << 20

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
class Format:
    stored: torch.dtype
    inputs: torch.dtype  # what the other operand is rounded to
    pairs: bool = False  # for the bf16 dot: a word holds two steps of the depth, the first in its high half

    @property
    def step(self) -> int:
        """The depth is a multiple of this."""
        return 2 if self.pairs else GROUP if self.stored == torch.int8 else 1

    @property
    def lanes(self) -> Tensor:
        """[SLAB] where each column of a slab is stored."""
        return WOVEN if self.stored == torch.bfloat16 and not self.pairs else torch.arange(SLAB)


@dataclass(frozen=True)
class Packed:
    format: Format
    shape: tuple[int, ...]  # of the plain matrix, or stack
    gated: bool  # the first half of each slab is gates, and the second half their up-projections
    values: Tensor  # [matrices, stored slabs, depth * SLAB]
    scales: Tensor | None  # [matrices, stored slabs, depth / GROUP * SLAB] bf16
    spans: Tensor  # [matrices, slabs, 2] int32: the part of the depth that is not zero
    places: Tensor  # [slabs * SLAB] int32: the matrix row in each column, or -1 for padding
    homes: Tensor  # [N] int32: where each matrix row is stored, as slab * SLAB + lane
    bias: Tensor | None  # [slabs * SLAB] fp32

    @property
    def outputs(self) -> int:
        return self.shape[-2] // (2 if self.gated else 1)


def _padded(rows: Tensor, multiple: int) -> Tensor:
    return functional.pad(rows, (0, -len(rows) % multiple), value=-1)


def _places(matrix: Tensor, gated: bool, alone: bool) -> tuple[Tensor, int]:
    """The matrix row for each column, and how many slabs must be stored."""
    rows = torch.arange(len(matrix))
    if gated:
        places = torch.cat([_padded(half, SLAB // 2).view(-1, SLAB // 2) for half in rows.chunk(2)], dim=1).flatten()
        return places, len(places) // SLAB
    used = matrix.any(dim=1) if alone else torch.ones(len(rows), dtype=torch.bool)
    stored = _padded(rows[used], SLAB)
    return torch.cat([stored, _padded(rows[~used], SLAB)]), len(stored) // SLAB


def quantize(values: Tensor) -> tuple[Tensor, Tensor]:
    """[.., depth] -> int8 values and a bf16 scale for each group. Their products are exact in fp32."""
    groups = values.float().unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(dim=-1, keepdim=True) / 127).bfloat16()
    steps = (groups / scales.float()).nan_to_num().round().clamp(-127, 127)
    return steps.to(torch.int8).flatten(-2), scales[..., 0]


def pack(
    matrices: Iterable[Tensor], count: int | None, format: Format, arena: Arena, gated: bool, bias: Tensor | None = None
) -> Packed:
    """Pack a stack of `count` matrices or, without a count, a single one."""
    matrices = iter(matrices)
    first = next(matrices)
    outputs, inputs = first.shape
    depth = inputs + -inputs % format.step
    places, slabs = _places(first, gated, alone=count is None)
    columns = (places >= 0).nonzero()[:, 0]
    homes = torch.empty(outputs, dtype=torch.int64)
    homes[places[columns]] = columns // SLAB * SLAB + format.lanes[columns % SLAB]
    quantized = format.stored == torch.int8
    packed = Packed(
        format=format,
        shape=(outputs, inputs) if count is None else (count, outputs, inputs),
        gated=gated,
        values=arena.take(count or 1, slabs, depth * SLAB, dtype=format.stored),
        scales=arena.take(count or 1, slabs, depth // GROUP * SLAB, dtype=torch.bfloat16) if quantized else None,
        spans=torch.zeros(count or 1, len(places) // SLAB, 2, dtype=torch.int32),
        places=places.int(),
        homes=homes.int(),
        bias=None if bias is None else bias.float()[places],
    )
    at_once = max(1, VALUES_AT_ONCE // max(1, depth * SLAB))
    for index, matrix in enumerate(chain([first], matrices) if depth else []):
        for slab in range(0, slabs, at_once):
            _fill(packed, index, slice(slab, min(slab + at_once, slabs)), matrix)
    return packed


def _fill(packed: Packed, index: int, slabs: slice, matrix: Tensor) -> None:
    format = packed.format
    rows = packed.places.view(-1, SLAB)[slabs, format.lanes.argsort()]
    piece = functional.pad(matrix[rows], (0, -matrix.shape[1] % format.step))  # [slabs, SLAB, depth]
    piece[rows < 0] = 0
    used = piece.any(dim=1).unflatten(-1, (-1, format.step)).any(dim=-1).int()
    span = torch.stack([used.argmax(dim=1), used.shape[1] - used.flip(1).argmax(dim=1)], dim=1)
    packed.spans[index, slabs] = span * format.step * used.amax(dim=1, keepdim=True)
    if packed.scales is not None:
        piece, scales = quantize(piece)
        packed.scales[index, slabs] = scales.mT.flatten(1)
    piece = piece.to(format.stored).contiguous()
    if format.inputs == torch.bfloat16:
        piece.masked_fill_(piece.abs() < LEAST_FACTOR, 0)
    if format.pairs:
        words = piece.view(torch.int32)
        piece = words << 16 | words >> 16 & 0xFFFF
    packed.values[index, slabs].view(piece.dtype).view(piece.mT.shape).copy_(piece.mT)


def unpack(packed: Packed) -> Matrix:
    count, slabs, size = packed.values.shape
    side_by_side = 2 if packed.format.pairs else 1
    words = packed.values.view(count, slabs, size // SLAB // side_by_side, SLAB, side_by_side)
    values = words.transpose(2, 3).flip(4).flatten(3)
    if packed.scales is not None:
        scales = packed.scales.view(count, slabs, size // SLAB // GROUP, SLAB).mT
        values = values * scales.float().repeat_interleave(GROUP, dim=-1)
    rows = functional.pad(values.flatten(1, 2), (0, 0, 0, len(packed.places) - slabs * SLAB))
    bias = None
    if packed.bias is not None:
        bias = packed.bias[packed.places.argsort()[-len(packed.homes) :]]
    return Matrix(rows[:, packed.homes, : packed.shape[-1]].reshape(packed.shape), bias, packed.gated)

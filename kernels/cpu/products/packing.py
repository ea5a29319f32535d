"""The layout of weights: slabs of output columns, each stored along the depth, so that a product reads one stream.

Zeros cost nothing. Outputs whose weights are all zero move to slabs of their own, which are not stored, and each
slab notes the part of the depth where it is not zero. A converted model has many of both.

An integer slab is a *record* for each group of the depth: its columns' scales, and then their rows of `Rounded.words`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from latentserve.kernels.cpu.runtime.target import REGISTER_LANES
from latentserve.kernels.cpu.simd.byte_tile import ZERO
from latentserve.kernels.cpu.simd.vector import LANES, LEAST_FACTOR
from latentserve.kernels.operands import Gate, Matrix
from latentserve.kernels.rounding import GROUP, Rounded

SLAB = max(4 * REGISTER_LANES, 2 * LANES)  # output columns
VALUES_AT_ONCE = 1 << 20  # bounds the copies made while packing
BLOCK_BYTES = 32 << 20
RECORD = {torch.int8: 2 + GROUP, torch.uint8: 2 + GROUP // 2}  # bytes for each column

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
    stored: torch.dtype  # uint8 holds two 4-bit codes
    inputs: torch.dtype  # what the other operand is rounded to
    pairs: bool = False  # for the bf16 dot: a word holds two steps of the depth, the first in its high half

    @property
    def step(self) -> int:
        """The depth is a multiple of this."""
        return 2 if self.pairs else GROUP if self.integer else 1

    @property
    def integer(self) -> bool:
        return self.inputs == torch.int8

    def elements(self, depth: int) -> int:
        """In a slab."""
        return SLAB * (depth // GROUP * RECORD[self.stored] if self.integer else depth)

    @property
    def lanes(self) -> Tensor:
        """[SLAB] where each column of a slab is stored."""
        return WOVEN if self.stored == torch.bfloat16 and not self.pairs else torch.arange(SLAB)


@dataclass(frozen=True)
class Packed:
    format: Format
    shape: tuple[int, ...]  # of the plain matrix, or stack
    gated: Gate | bool  # the first half of each slab is gates, and the second half their up-projections
    values: Tensor  # [matrices, stored slabs, a slab's elements]
    balance: Tensor | None  # [matrices, C] fp32, of an integer format
    spans: Tensor  # [matrices, slabs, 2] int32: the part of the depth that is not zero
    places: Tensor  # [slabs * SLAB] int32: the matrix row in each column, or -1 for padding
    homes: Tensor  # [N] int32: where each matrix row is stored, as slab * SLAB + lane
    bias: Tensor | None  # [matrices, slabs * SLAB] fp32

    @property
    def outputs(self) -> int:
        return self.shape[-2] // (2 if self.gated else 1)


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
    matrices: Iterable[Tensor] | Iterable[Rounded],
    count: int | None,
    format: Format,
    arena: Arena,
    gated: Gate | bool,
    bias: Tensor | None = None,
) -> Packed:
    """Pack a stack of `count` matrices or, without a count, a single one. An integer format's are `Rounded`."""
    each: Iterator[Any] = iter(matrices)
    first = next(each)
    outputs, inputs = first.shape
    depth = inputs + -inputs % format.step
    used = (first.scales.T if format.integer else first).any(dim=1)
    places, slabs = _places(used | (count is not None), bool(gated))
    columns = (places >= 0).nonzero()[:, 0]
    homes = torch.empty(outputs, dtype=torch.int64)
    homes[places[columns]] = columns // SLAB * SLAB + format.lanes[columns % SLAB]
    packed = Packed(
        format=format,
        shape=(outputs, inputs) if count is None else (count, outputs, inputs),
        gated=gated,
        values=arena.take(count or 1, slabs, format.elements(depth), dtype=format.stored),
        balance=torch.empty(count or 1, inputs) if format.integer else None,
        spans=torch.zeros(count or 1, len(places) // SLAB, 2, dtype=torch.int32),
        places=places.int(),
        homes=homes.int(),
        bias=None if bias is None else bias.float().view(-1, outputs)[:, places],
    )
    at_once, fill = max(1, VALUES_AT_ONCE // max(1, depth * SLAB)), _fill_integers if format.integer else _fill_floats
    for index, matrix in enumerate(chain([first], each) if depth else []):
        if packed.balance is not None:
            packed.balance[index] = matrix.balance
        for slab in range(0, slabs, at_once):
            some = slice(slab, min(slab + at_once, slabs))
            rows = places.view(-1, SLAB)[some, format.lanes.argsort()]
            steps = fill(packed.values[index, some], format, matrix, rows).int()
            span = torch.stack([steps.argmax(dim=1), steps.shape[1] - steps.flip(1).argmax(dim=1)], dim=1)
            packed.spans[index, some] = span * format.step * steps.amax(dim=1, keepdim=True)
    return packed


def _fill_floats(slabs: Tensor, format: Format, matrix: Tensor, rows: Tensor) -> Tensor:
    """Write the matrix's rows [slabs, SLAB]. Returns [slabs, depth / step] bool: where a slab is not zero."""
    # Indexing, masks and `any` would say this more plainly, and take torch four times as long.
    chosen = matrix.index_select(0, rows.flatten().clamp(min=0))
    chosen.index_fill_(0, (rows.flatten() < 0).nonzero()[:, 0], 0)
    piece = functional.pad(chosen, (0, -matrix.shape[1] % format.step)).unflatten(0, rows.shape)  # [slabs, SLAB, depth]
    used = (piece.abs().amax(dim=1) != 0).unflatten(-1, (-1, format.step)).any(dim=-1)
    piece = piece.to(format.stored).contiguous()
    if format.inputs == torch.bfloat16:
        piece = functional.hardshrink(piece, LEAST_FACTOR * (1 - 2**-8))  # zeroes all up to the bf16 just below it
    if format.pairs:
        words = piece.view(torch.int32)
        piece = words << 16 | words >> 16 & 0xFFFF
    slabs.view(piece.dtype).view(piece.mT.shape).copy_(piece.mT)
    return used


def _fill_integers(slabs: Tensor, format: Format, matrix: Rounded, rows: Tensor) -> Tensor:
    scales, words = _records(slabs, format)
    scales.copy_(matrix.scales[:, rows].masked_fill(rows < 0, 0).transpose(0, 1))
    chosen = matrix.words.index_select(1, rows.flatten().clamp(min=0)).view(*words.shape[1:3], *rows.shape)
    torch.bitwise_xor(chosen.permute(2, 0, 1, 3), _raising(format), out=words)
    return scales.any(dim=2)


def _records(slabs: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Views of integer slabs: scales [slabs, groups, SLAB], and words [slabs, groups, words of a group, SLAB]."""
    records = slabs.unflatten(1, (-1, SLAB * RECORD[format.stored]))
    return records[..., : 2 * SLAB].view(torch.bfloat16), records[..., 2 * SLAB :].view(torch.int32).unflatten(
        2, (-1, SLAB)
    )


def _raising(format: Format) -> int:
    """The bits of a word that adding `ZERO` to its int8 weights flips."""
    return int.from_bytes(bytes([ZERO if format.stored == torch.int8 else 0] * 4), signed=True)


def unpack(packed: Packed) -> Matrix:
    format, (_, slabs, size) = packed.format, packed.values.shape

    def stored_rows(index: int) -> Tensor:
        if packed.balance is not None:
            scales, words = _records(packed.values[index], format)
            plain = (words ^ _raising(format)).permute(1, 2, 0, 3).flatten(2).flatten(0, 1)
            return Rounded(plain, scales.transpose(0, 1).flatten(1), packed.balance[index]).values()
        side_by_side = 2 if format.pairs else 1
        words = packed.values[index].view(slabs, size // SLAB // side_by_side, SLAB, side_by_side)
        return words.transpose(1, 2).flip(3).flatten(2).flatten(0, 1)

    stored = torch.stack([stored_rows(index) for index in range(len(packed.values))])
    rows = functional.pad(stored, (0, 0, 0, len(packed.places) - slabs * SLAB))
    bias = None
    if packed.bias is not None:
        bias = packed.bias[:, packed.places.argsort()[-len(packed.homes) :]].view(packed.shape[:-1])
    return Matrix(rows[:, packed.homes, : packed.shape[-1]].reshape(packed.shape), bias, packed.gated)

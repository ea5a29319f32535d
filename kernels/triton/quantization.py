"""Weights on the GPU: plain rows in the GEMM's input type, or quantised `Blocks`, dequantised a tile at a time.

A quantised matrix is one buffer with its parts end to end, so a kernel takes one pointer and a constant `Layout`. The
buffer has the type of the GEMM's inputs, which is how a kernel learns that type. Codes are loaded in octets: runs of
eight input channels.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.blocks import HADAMARD_SIZE, Blocks
from latentserve.kernels.operands import Gate, Matrix
from latentserve.kernels.triton.runtime.launch import TYPES
from latentserve.kernels.triton.runtime.numerics import dot, to_float32

BLOCK_K = tl.constexpr(HADAMARD_SIZE)  # the input channels of a tile: one group of the Hadamard rotation
PART_ALIGNMENT = 128  # bytes


@dataclass(frozen=True)
class Layout:
    """A quantised matrix's format, and the byte in its buffer at which each of its parts starts."""

    bits: int
    block: int
    group: int
    lowest_level: int
    level_table: tuple[int, ...] | None  # the int8 levels, four to a word. It is None for a range of levels, or FP8.
    fp8: bool  # whether a code is an E4M3 float
    fp8_factors: bool  # whether a factor is an E4M3 float
    scale_type: tl.dtype
    offset_type: tl.dtype | None
    rows: int  # of the matrix
    size: int  # of the buffer, in bytes
    words: int
    scales: int
    offsets: int | None = None
    factors: int | None = None
    offset_factors: int | None = None
    balance: int | None = None
    order: int | None = None

    @classmethod
    def of(cls, matrix: Blocks) -> "Layout":
        form = matrix.form
        starts: dict[str, Any] = {}
        size = 0
        for name, part in matrix.parts.items():
            starts[name] = size
            size += part.nbytes + -part.nbytes % PART_ALIGNMENT
        level_table = None
        if not isinstance(form.levels, range) and not form.fp8:
            level_table = tuple(torch.tensor(form.levels, dtype=torch.int8).view(torch.int32).tolist())
        return cls(
            bits=form.bits,
            block=form.block,
            group=form.group,
            lowest_level=int(form.levels[0]),
            level_table=level_table,
            fp8=form.fp8,
            fp8_factors=form.fp8_factors,
            scale_type=TYPES[form.scales],
            offset_type=TYPES[form.offsets] if form.offsets else None,
            rows=matrix.shape[0],
            size=size,
            **starts,
        )


@dataclass(frozen=True, kw_only=True)
class QuantizedMatrix(Matrix):
    """A quantised matrix, or a stack of them. Its `values` have a buffer for each."""

    layout: Layout
    template: Blocks  # one matrix's parts, with no memory
    count: int | None  # of matrices, if it is a stack

    @property
    def shape(self) -> tuple[int, ...]:
        return self.template.shape if self.count is None else (self.count, *self.template.shape)

    def parts_of(self, buffer: Tensor) -> dict[str, Tensor]:
        """Return views of one matrix's parts in its buffer."""
        views = {}
        for name, part in self.template.parts.items():
            start = getattr(self.layout, name)
            views[name] = buffer.view(torch.uint8)[start : start + part.nbytes].view(part.dtype).view(part.shape)
        return views

    def dequantized(self) -> Matrix:
        matrices = [self.template.with_parts(self.parts_of(buffer)).values() for buffer in self.values]
        return Matrix(torch.stack(matrices).view(self.shape), self.bias, self.gated, self.opened)


def layout_of(weight: Matrix) -> Layout | None:
    return weight.layout if isinstance(weight, QuantizedMatrix) else None


# Packing, on the host's side


def pack(matrix: Matrix, dtype: torch.dtype, device: torch.device) -> Matrix:
    return Matrix(matrix.values.to(device, dtype).contiguous(), _pack_bias(matrix.bias, device), matrix.gated)


def pack_stack(
    matrices: Iterable[Tensor],
    count: int,
    gated: Gate | bool,
    bias: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Matrix:
    """Copy matrices to the device one at a time, so that the host never holds them all."""
    stack = torch.empty(0)
    for index, matrix in enumerate(matrices):
        if index == 0:
            stack = torch.empty(count, *matrix.shape, dtype=dtype, device=device)
        stack[index] = matrix
    return pack(Matrix(stack, bias, gated), dtype, device)


def pack_blocks(
    matrices: Iterable[Blocks],
    count: int | None,
    gated: Gate | bool,
    bias: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
) -> QuantizedMatrix:
    matrices = iter(matrices)
    first = next(matrices)
    layout = Layout.of(first)
    template = first.with_parts({name: part.to("meta") for name, part in first.parts.items()})
    buffers = torch.empty(count or 1, layout.size // dtype.itemsize, dtype=dtype, device=device)
    packed = QuantizedMatrix(buffers, _pack_bias(bias, device), gated, layout=layout, template=template, count=count)
    for buffer, matrix in zip(buffers, chain([first], matrices), strict=True):
        for name, view in packed.parts_of(buffer).items():
            view.copy_(matrix.parts[name])
    return packed


def _pack_bias(bias: Tensor | None, device: torch.device) -> Tensor | None:
    return None if bias is None else bias.to(device, torch.float32).contiguous()


# Dequantising, in a kernel. L is the `Layout`.


@triton.jit
def part_ptr(weight_ptr: tl.tensor, START: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    return (weight_ptr + START // (weight_ptr.dtype.element_ty.primitive_bitwidth // 8)).to(tl.pointer_type(TYPE))


@triton.jit
def load_part(part: tl.tensor, rows: tl.tensor, outputs: tl.tensor, mask: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Load [rows, 1, outputs] from a part whose last axis is the matrix's outputs."""
    return tl.load(part + rows.to(tl.int64)[:, None] * L.rows + outputs[None, :], mask=mask, other=0)[:, None, :]


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Widen the E4M3 floats in the low bytes of int32 values. Cards before sm_89 have no instruction for it.

    Moved into a float16's fields, a code's bits stand for 1/256 of its value, even if it is subnormal.
    """
    bits = (codes & 128) << 8 | (codes & 127) << 7
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def load_levels(
    weight_ptr: tl.tensor, octets: tl.tensor, outputs: tl.tensor, mask: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """Unpack the codes of some octets, and return their levels as [octets, 8, outputs] in fp32."""
    words = part_ptr(weight_ptr, L.words, tl.int32)
    octet_in_group = octets % (L.group // 8)
    group_start = octets // (L.group // 8) * (L.group * L.bits // 32)
    lane = tl.arange(0, 8)[None, :, None]
    byte_shift = lane % 4 * 8
    half = lane // 4
    if L.bits == 8:
        first_word = load_part(words, 2 * octets, outputs, mask, L)
        second_word = load_part(words, 2 * octets + 1, outputs, mask, L)
        codes = tl.where(half == 0, first_word, second_word) >> byte_shift & 255
    else:
        codes = load_part(words, group_start + octet_in_group, outputs, mask, L) >> (byte_shift + 4 * half) & 15
    if L.bits % 4:  # the fifth and sixth bits follow the group's nibbles
        first_bit = 2 * octet_in_group * (L.bits - 4)
        high_bits = load_part(words, group_start + L.group // 8 + first_bit // 8, outputs, mask, L)
        shift = byte_shift + (first_bit % 8)[:, None, None] + half * (L.bits - 4)
        codes |= (high_bits >> shift & (1 << L.bits - 4) - 1) << 4
    if L.fp8:
        levels = from_e4m3(codes)
    elif L.level_table is None:
        levels = (codes + L.lowest_level).to(tl.float32)
    else:
        low_word = tl.where(codes < 4, L.level_table[0], L.level_table[1])
        high_word = tl.where(codes < 12, L.level_table[2], L.level_table[3])
        levels = (tl.where(codes < 8, low_word, high_word) << (24 - codes % 4 * 8) >> 24).to(tl.float32)
    return levels


@triton.jit
def load_scales(
    weight_ptr: tl.tensor,
    octets: tl.tensor,
    outputs: tl.tensor,
    mask: tl.tensor,
    START: tl.constexpr,
    TYPE: tl.constexpr,
    FACTORS: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Load the blocks' scales or offsets, whichever are at START, times their groups' factors."""
    values = to_float32(load_part(part_ptr(weight_ptr, START, TYPE), octets // (L.block // 8), outputs, mask, L))
    if FACTORS is not None:
        factors = load_part(part_ptr(weight_ptr, FACTORS, tl.int8), octets // (L.group // 8), outputs, mask, L)
        if L.fp8_factors:
            values *= from_e4m3(factors.to(tl.int32))
        else:
            values *= factors.to(tl.float32)
    return values


@triton.jit
def undo_hadamard(levels: tl.tensor) -> tl.tensor:
    """Rotate levels [8, 8, outputs] back. Levels and signs are whole numbers that 16 bits hold, so it is exact."""
    common_bits = tl.arange(0, BLOCK_K)[:, None] & tl.arange(0, BLOCK_K)[None, :]
    parity = 0x6996 >> ((common_bits ^ common_bits >> 4) & 15) & 1  # the constant is a table of the nibbles' parities
    hadamard = (1 - 2 * parity).to(tl.float16)
    rotated = tl.reshape(levels, (BLOCK_K, levels.shape[2])).to(tl.float16)
    unrotated = dot(hadamard, rotated, tl.full(rotated.shape, 0.0, tl.float32))
    return tl.reshape(unrotated * 0.125, levels.shape)


@triton.jit
def dequantize_tile(
    weight_ptr: tl.tensor,
    k_start: tl.tensor,
    outputs: tl.tensor,
    output_mask: tl.tensor,
    C: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Return a [BLOCK_K, outputs] tile of weights in fp32."""
    octets = k_start // 8 + tl.arange(0, BLOCK_K // 8)
    mask = (8 * octets < (C + L.block - 1) // L.block * L.block)[:, None] & output_mask[None, :]
    levels = load_levels(weight_ptr, octets, outputs, mask, L)
    if L.balance is not None:
        levels = undo_hadamard(levels)
    values = levels * load_scales(weight_ptr, octets, outputs, mask, L.scales, L.scale_type, L.factors, L)
    if L.offsets is not None:
        values += load_scales(weight_ptr, octets, outputs, mask, L.offsets, L.offset_type, L.offset_factors, L)
    values = tl.reshape(values, (BLOCK_K, outputs.shape[0]))
    if L.balance is not None:
        k = k_start + tl.arange(0, BLOCK_K)
        values *= tl.load(part_ptr(weight_ptr, L.balance, tl.float32) + k, mask=k < C, other=0.0)[:, None]
    return values


@triton.jit
def input_channels(weight_ptr: tl.tensor, k: tl.tensor, C: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """Return the input channels that some indices along K stand for. GPTQ's activation order permutes them."""
    if L is not None and L.order is not None:
        k = tl.load(part_ptr(weight_ptr, L.order, tl.int32) + k, mask=k < C, other=C)
    return k

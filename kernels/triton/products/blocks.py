"""`Blocks` on the card, and widening a tile of them as it is loaded.

A matrix is one buffer with its parts end to end, so a kernel takes one pointer and a constant `Layout`. The buffer is
typed as the product's inputs are.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.blocks import HADAMARD_SIZE, Blocks
from latentserve.kernels.triton.runtime.launch import TYPES
from latentserve.kernels.triton.runtime.numerics import dot, widen

TURNED = tl.constexpr(HADAMARD_SIZE)


@dataclass(frozen=True)
class Layout:
    bits: int
    block: int
    group: int
    lowest: int  # level
    table: tuple[int, ...] | None  # of levels, four to a word, if they are no range
    scale_type: tl.dtype
    offset_type: tl.dtype | None
    rows: int  # of the matrix
    size: int  # in bytes, as are the places where its parts start
    words: int
    scales: int
    offsets: int | None = None
    factors: int | None = None
    offset_factors: int | None = None
    balance: int | None = None
    order: int | None = None
    fp8: bool = False  # a code is an E4M3 float
    fp8_factors: bool = False  # and so is a factor

    @classmethod
    def of(cls, matrix: Blocks) -> "Layout":
        form, places, size = matrix.form, dict[str, Any](), 0
        for name, part in matrix.parts.items():
            places[name], size = size, size + part.nbytes + -part.nbytes % 128
        table = None
        if not isinstance(form.levels, range) and not form.fp8:
            table = tuple(torch.tensor(form.levels, dtype=torch.int8).view(torch.int32).tolist())
        types = TYPES[form.scales], TYPES[form.offsets] if form.offsets else None
        codes = form.bits, form.block, form.group, int(form.levels[0]), table
        return cls(*codes, *types, matrix.shape[0], size, **places, fp8=form.fp8, fp8_factors=form.fp8_factors)


def views(buffer: Tensor, layout: Layout, like: Blocks) -> dict[str, Tensor]:
    """Of the parts of one matrix in its buffer."""
    data, parts = buffer.view(torch.uint8), like.parts.items()
    return {name: data[getattr(layout, name) :][: own.nbytes].view(own.dtype).view(own.shape) for name, own in parts}


@triton.jit
def part(weight_ptr: tl.tensor, START: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    return (weight_ptr + START // (weight_ptr.dtype.element_ty.primitive_bitwidth // 8)).to(tl.pointer_type(TYPE))


@triton.jit
def load_part(start: tl.tensor, rows: tl.tensor, outputs: tl.tensor, live: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """[rows, 1, outputs]."""
    return tl.load(start + rows.to(tl.int64)[:, None] * L.rows + outputs[None, :], mask=live, other=0)[:, None, :]


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Widen the E4M3 floats in the low bytes of int32 values. Cards before sm_89 have no instruction for it.

    Moved into a float16's fields, a code's bits stand for 1/256 of its value, even if it is subnormal.
    """
    bits = (codes & 128) << 8 | (codes & 127) << 7
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def load_levels(
    weight_ptr: tl.tensor, eights: tl.tensor, outputs: tl.tensor, live: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """[eights, 8, outputs] fp32, where each of `eights` is that many inputs."""
    words, within = part(weight_ptr, L.words, tl.int32), eights % (L.group // 8)
    first, lane = eights // (L.group // 8) * (L.group * L.bits // 32), tl.arange(0, 8)[None, :, None]
    byte, half = lane % 4 * 8, lane // 4
    if L.bits == 8:
        even, odd = load_part(words, 2 * eights, outputs, live, L), load_part(words, 2 * eights + 1, outputs, live, L)
        codes = tl.where(half == 0, even, odd) >> byte & 255
    else:
        codes = load_part(words, first + within, outputs, live, L) >> (byte + 4 * half) & 15
    if L.bits % 4:
        bit = 2 * within * (L.bits - 4)
        high = load_part(words, first + L.group // 8 + bit // 8, outputs, live, L)
        codes |= (high >> (byte + (bit % 8)[:, None, None] + half * (L.bits - 4)) & (1 << L.bits - 4) - 1) << 4
    if L.fp8:
        levels = from_e4m3(codes)
    elif L.table is None:
        levels = (codes + L.lowest).to(tl.float32)
    else:
        low, high = tl.where(codes < 4, L.table[0], L.table[1]), tl.where(codes < 12, L.table[2], L.table[3])
        levels = (tl.where(codes < 8, low, high) << (24 - codes % 4 * 8) >> 24).to(tl.float32)
    return levels


@triton.jit
def load_floats(
    weight_ptr: tl.tensor,
    eights: tl.tensor,
    outputs: tl.tensor,
    live: tl.tensor,
    START: tl.constexpr,
    TYPE: tl.constexpr,
    FACTORS: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """The scales or the offsets, times their factors."""
    values = widen(load_part(part(weight_ptr, START, TYPE), eights // (L.block // 8), outputs, live, L))
    if FACTORS is not None:
        factors = load_part(part(weight_ptr, FACTORS, tl.int8), eights // (L.group // 8), outputs, live, L)
        if L.fp8_factors:
            values *= from_e4m3(factors.to(tl.int32))
        else:
            values *= factors.to(tl.float32)
    return values


@triton.jit
def widened(
    weight_ptr: tl.tensor, first: tl.tensor, outputs: tl.tensor, wanted: tl.tensor, C: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    """[HADAMARD_SIZE, outputs] fp32: the weights at so many places of the depth, from `first`."""
    eights, places = first // 8 + tl.arange(0, TURNED // 8), first + tl.arange(0, TURNED)
    live = (8 * eights < (C + L.block - 1) // L.block * L.block)[:, None] & wanted[None, :]
    levels = load_levels(weight_ptr, eights, outputs, live, L)
    if L.balance is not None:  # levels and signs are whole numbers that 16 bits hold, so the turn is exact
        signs = tl.arange(0, TURNED)[:, None] & tl.arange(0, TURNED)[None, :]
        signs = 1 - 2 * (0x6996 >> ((signs ^ signs >> 4) & 15) & 1)
        plain = tl.reshape(levels, (TURNED, outputs.shape[0])).to(tl.float16)
        turned = dot(signs.to(tl.float16), plain, tl.full(plain.shape, 0.0, tl.float32))
        levels = tl.reshape(turned * 0.125, levels.shape)
    values = levels * load_floats(weight_ptr, eights, outputs, live, L.scales, L.scale_type, L.factors, L)
    if L.offsets is not None:
        values += load_floats(weight_ptr, eights, outputs, live, L.offsets, L.offset_type, L.offset_factors, L)
    values = tl.reshape(values, (TURNED, outputs.shape[0]))
    if L.balance is not None:
        values *= tl.load(part(weight_ptr, L.balance, tl.float32) + places, mask=places < C, other=0.0)[:, None]
    return values


@triton.jit
def inputs_at(weight_ptr: tl.tensor, places: tl.tensor, C: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """The inputs that some places of the depth stand for."""
    if L is not None and L.order is not None:
        places = tl.load(part(weight_ptr, L.order, tl.int32) + places, mask=places < C, other=C)
    return places

"""How a slab holds `Blocks`. Each of its strands is a *record* for each block of the depth.

A record is its columns' scales and offsets, and then for each group their factors and their words.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.blocks import Blocks, Form
from latentserve.kernels.cpu.runtime.constant import Constant
from latentserve.kernels.cpu.runtime.target import REGISTER_LANES, REGISTERS, SLAB, STREAMS
from latentserve.kernels.cpu.simd.byte_tile import MULTIPLY_PAIRS

STRAND = SLAB // STREAMS  # columns


@dataclass(frozen=True)
class Tile(Constant):
    """The sums that a product holds at once."""

    rows: int
    registers: int

    @property
    def columns(self) -> int:
        return self.registers * REGISTER_LANES


@dataclass(frozen=True)
class Records(Constant):
    """Sizes and places are in bytes."""

    form: Form
    opened: bool = False  # for many rows, a record is one group: a byte for each level, and factors multiplied in

    strands = STREAMS
    one_row, two_rows, four_rows = Tile(1, SLAB // REGISTER_LANES), Tile(2, 4), Tile(4, 4 if REGISTERS == 32 else 2)

    @property
    def most_rows(self) -> Tile:
        return Tile(6, 4) if REGISTERS == 32 else Tile(2, 4)

    @cached_property
    def open(self) -> "Records":
        return replace(self, opened=True)

    @property
    def for_many(self) -> "Records":
        return self if self.in_bytes else self.open

    @cached_property
    def stored(self) -> Form:
        form = self.form
        wide = Form(range(256), form.group, form.group, torch.float32, form.offsets and torch.float32)
        return wide if self.opened else form

    @cached_property
    def raised(self) -> int:
        """x86 multiplies unsigned weights, so levels are held this much higher, and a sum starts as much lower."""
        return -min(self.form.levels) if MULTIPLY_PAIRS or not self.wide else 0

    @cached_property
    def wide(self) -> bool:
        """Whether two products could pass 16 bits, in which x86 without VNNI adds them."""
        return max(self.form.levels) - min(self.form.levels) > 128

    @cached_property
    def in_record(self) -> dict[str, int]:
        """Where each part starts. Those of a group are the first group's."""
        form, places, at = self.stored, dict[str, int](), 0
        offsets = form.offsets.itemsize if form.offsets else 0
        sizes = {"scales": form.scales.itemsize, "offsets": offsets, "factors": form.factors}
        for name, size in (sizes | {"offset_factors": form.factors and bool(offsets), "words": 1}).items():
            places |= {name: at} if size else {}
            at += STRAND * size
        return places

    @cached_property
    def size(self) -> int:
        return round(STRAND * self.block * self.stored.bytes_per_weight)

    @cached_property
    def group_size(self) -> int:
        return (self.size - self.in_record.get("factors", self.in_record["words"])) // (self.block // self.group)

    @property
    def block(self) -> int:
        return self.stored.block

    @property
    def group(self) -> int:
        return self.form.group

    @property
    def in_bytes(self) -> bool:
        return self.stored.bits == 8

    @property
    def has_offsets(self) -> bool:
        return self.form.offsets is not None

    @property
    def turned(self) -> bool:
        return self.form.turned

    def fill(self, slabs: Tensor, matrix: Blocks, rows: Tensor) -> Tensor:
        """Write the matrix's rows [slabs, SLAB], where -1 pads. Returns [slabs, blocks] bool: which are not zero."""
        first, last = int(rows[0, 0]), int(rows[-1, -1])
        in_order = last - first + 1 == rows.numel() and rows.flatten().equal(torch.arange(first, last + 1))
        chosen = matrix.rows(slice(first, last + 1) if in_order else rows.flatten().clamp(min=0))
        used, rows = torch.zeros(len(slabs), len(matrix.scales), dtype=torch.bool), rows.unflatten(1, (STREAMS, -1))
        for name, view in self._views(slabs).items():
            view.copy_(chosen.parts[name].unflatten(1, rows.shape).transpose(0, 1).unflatten(1, view.shape[1:-2]))
            if name in ("scales", "offsets"):
                used |= view.masked_fill_(rows[:, None] < 0, 0).flatten(2).any(dim=2)
            elif name == "words" and self._flipped:
                view ^= self._flipped
        return used

    def read(self, slabs: Tensor, inputs: int) -> Blocks:
        """Each stored column, as a row."""
        parts = {name: view.flatten(1, -3).transpose(0, 1).flatten(1) for name, view in self._views(slabs).items()}
        return Blocks(self.form, inputs, **parts | {"words": parts["words"] ^ self._flipped})

    @property
    def _flipped(self) -> int:
        """The bits of a word that make its bytes signed."""
        return 0x80808080 - 2**32 if self.in_bytes and not self.raised else 0

    def _views(self, slabs: Tensor) -> dict[str, Tensor]:
        """Each part as [slabs, blocks, ..., STREAMS, STRAND]."""
        form, views = self.form, {}
        blocks, groups = (slabs.shape[2] // self.size, self.size), (form.block // form.group, self.group_size)
        kinds: dict[str, Any] = {
            "scales": (form.scales,),
            "offsets": (form.offsets,),
            "words": (torch.int32, groups, (form.words, 4 * STRAND)),
        }
        for name, start in self.in_record.items():
            dtype, *inner = kinds.get(name, (torch.int8, groups))
            axes = [
                (len(slabs), slabs.stride(0)),
                blocks,
                *inner,
                (STREAMS, slabs.stride(1)),
                (STRAND * dtype.itemsize, 1),
            ]
            sizes, strides = zip(*axes, strict=True)
            views[name] = slabs.as_strided(sizes, strides, slabs.storage_offset() + start).view(dtype)
        return views

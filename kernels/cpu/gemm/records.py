"""How a panel holds integer `Blocks`, and the microkernel that is generated for each quantisation format.

Each stream of a panel has a *record* for each quantisation block of inputs, like one of llama.cpp's interleaved blocks.
A record is its columns' scales and offsets, and then for each group their factors and their words of codes.
`kernels/blocks.py` defines block, group, factor, level, code and quad.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from latentserve.kernels.blocks import Blocks, Form
from latentserve.kernels.cpu.runtime.arguments import Constant
from latentserve.kernels.cpu.runtime.target import (
    CACHE_LINE,
    FETCH_DISTANCE,
    FETCH_LEVEL,
    PANEL,
    REGISTER_LANES,
    REGISTERS,
    STREAMS,
)
from latentserve.kernels.cpu.simd.byte_tile import BYTES, MULTIPLY_PAIRS, Quad, add_quads, looked_up
from latentserve.kernels.cpu.simd.pointer import ELEMENTS, I8, I32, I64, Numba, call, constant, widen
from latentserve.kernels.cpu.simd.tile import FLOATS, WORDS
from latentserve.kernels.cpu.simd.vector import broadcast, fused

RECORD_WIDTH = PANEL // STREAMS  # columns


@dataclass(frozen=True)
class TileShape(Constant):
    """The sums that the microkernel holds in registers at once."""

    rows: int
    registers: int

    @property
    def columns(self) -> int:
        return self.registers * REGISTER_LANES


@dataclass(frozen=True)
class IntegerLayout(Constant):
    """The records of one `Form`. Sizes and offsets are in bytes."""

    form: Form
    is_unpacked: bool = False  # if so, a record is one group, with a byte for each level and its factors multiplied in

    num_streams = STREAMS
    one_row = TileShape(1, PANEL // REGISTER_LANES)
    two_rows = TileShape(2, 4)
    four_rows = TileShape(4, 4 if REGISTERS == 32 else 2)
    eight_rows = TileShape(8, 2)
    most_rows = TileShape(6, 4) if REGISTERS == 32 else TileShape(2, 4)

    @cached_property
    def unpacked(self) -> "IntegerLayout":
        return replace(self, is_unpacked=True)

    @property
    def for_many_rows(self) -> "IntegerLayout":
        """The layout that a block of many rows reads. Narrow codes are unpacked once for all of them."""
        return self if self.has_byte_codes else self.unpacked

    @cached_property
    def stored(self) -> Form:
        """The form of what the records hold."""
        if not self.is_unpacked:
            return self.form
        return Form(range(256), self.group, self.group, torch.float32, self.form.offsets and torch.float32)

    @cached_property
    def zero_point(self) -> int:
        """What is added to each level, as x86 multiplies unsigned weights. The inputs' `corrections` cancel it."""
        return -min(self.form.levels) if MULTIPLY_PAIRS or not self.may_saturate else 0

    @cached_property
    def may_saturate(self) -> bool:
        """Whether two products could pass 16 bits, in which x86 without VNNI adds them."""
        return max(self.form.levels) - min(self.form.levels) > 128

    @cached_property
    def part_offsets(self) -> dict[str, int]:
        """Where each part that the form has starts in a record. Those of a group are the first group's."""
        form = self.stored
        column_bytes = {
            "scales": form.scales.itemsize,
            "offsets": form.offsets.itemsize if form.offsets else 0,
            "factors": int(form.factors),
            "offset_factors": int(form.factors and self.has_offsets),
        }
        offsets = {}
        offset = 0
        for name, size in column_bytes.items():
            if size:
                offsets[name] = offset
                offset += RECORD_WIDTH * size
        return offsets | {"words": offset}

    @cached_property
    def record_bytes(self) -> int:
        return round(RECORD_WIDTH * self.block * self.stored.bytes_per_weight)

    @cached_property
    def group_bytes(self) -> int:
        header = self.part_offsets.get("factors", self.part_offsets["words"])
        return (self.record_bytes - header) // (self.block // self.group)

    @property
    def block(self) -> int:
        return self.stored.block

    @property
    def group(self) -> int:
        return self.form.group

    @property
    def has_byte_codes(self) -> bool:
        return self.stored.bits == 8

    @property
    def has_offsets(self) -> bool:
        return self.form.offsets is not None

    @property
    def uses_hadamard(self) -> bool:
        return self.form.uses_hadamard

    @cached_property
    def slot_offsets(self) -> dict[str, list[int]]:
        """For each part, where in a record each of its values in a block starts, in the order of `Blocks`."""
        positions = torch.arange(self.record_bytes)
        offsets = {}
        for name, view in self._views(torch.empty(1, STREAMS, self.record_bytes, dtype=torch.uint8)).items():
            first_column = view[0, 0, ..., 0, 0]
            strides = [stride * view.itemsize for stride in first_column.stride()]
            offsets[name] = (
                positions.as_strided(first_column.shape, strides, self.part_offsets[name]).flatten().tolist()
            )
        return offsets

    def read(self, panels: Tensor, inputs: int) -> Blocks:
        """Read back each stored column, as a row."""
        parts = {name: view.flatten(1, -3).transpose(0, 1).flatten(1) for name, view in self._views(panels).items()}
        return Blocks(self.form, inputs, **parts | {"words": parts["words"] ^ self.sign_bits})

    @property
    def sign_bits(self) -> int:
        """The bits to flip in a word of codes, where the processor multiplies signed bytes."""
        return 0x80808080 - 2**32 if self.has_byte_codes and not self.zero_point else 0

    def _views(self, panels: Tensor) -> dict[str, Tensor]:
        """View each part as [panels, blocks, ..., STREAMS, RECORD_WIDTH]."""
        form = self.form
        # An axis is a size and a stride.
        blocks = panels.shape[2] // self.record_bytes, self.record_bytes
        groups = form.block // form.group, self.group_bytes
        types_and_axes: dict[str, Any] = {
            "scales": (form.scales,),
            "offsets": (form.offsets,),
            "factors": (torch.int8, groups),
            "offset_factors": (torch.int8, groups),
            "words": (torch.int32, groups, (form.words, 4 * RECORD_WIDTH)),
        }
        views = {}
        for name, start in self.part_offsets.items():
            dtype, *inner = types_and_axes[name]
            columns = (STREAMS, panels.stride(1)), (RECORD_WIDTH * dtype.itemsize, 1)
            sizes, strides = zip((len(panels), panels.stride(0)), blocks, *inner, *columns, strict=True)
            views[name] = panels.as_strided(sizes, strides, panels.storage_offset() + start).view(dtype)
        return views


def _pointer_at(builder: ir.IRBuilder, start: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
    """Emit a pointer to `kind`, so many bytes after `start`."""
    return builder.bitcast(builder.gep(start, [I64(offset)]), kind.as_pointer())


def _format_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class GroupReader:
    """Emits the loads of one group's parts. Register j is that of the columns from `column + j * REGISTER_LANES`."""

    builder: ir.IRBuilder
    layout: IntegerLayout
    record: ir.Value  # in the stream that has the first column
    group: ir.Value  # `record` plus the bytes of the earlier groups in its block
    stream_stride: ir.Value
    column: ir.Value  # within its record

    @classmethod
    def of(
        cls, builder: ir.IRBuilder, layout: IntegerLayout, w: ir.Value, number: ir.Value, column: ir.Value
    ) -> "GroupReader":
        """Find group `number`, from a column of the panel at `w`."""
        groups_per_block = I64(layout.block // layout.group)
        stream_stride = builder.extract_value(w, 1)
        stream_offset = builder.mul(builder.udiv(column, I64(RECORD_WIDTH)), stream_stride)
        record_offset = builder.mul(builder.udiv(number, groups_per_block), I64(layout.record_bytes))
        record = builder.gep(builder.extract_value(w, 0), [builder.add(stream_offset, record_offset)])
        group = builder.gep(record, [builder.mul(builder.urem(number, groups_per_block), I64(layout.group_bytes))])
        return cls(builder, layout, record, group, stream_stride, builder.urem(column, I64(RECORD_WIDTH)))

    def in_stream(self, start: ir.Value, stream: int) -> ir.Value:
        return self.builder.gep(start, [self.builder.mul(self.stream_stride, I64(stream))])

    def address(self, part: str, j: int, word: int = 0) -> ir.Value:
        form = self.layout.stored
        stream, column = divmod(j * REGISTER_LANES, RECORD_WIDTH)
        dtype = {"scales": form.scales, "offsets": form.offsets, "words": torch.int32}.get(part) or torch.int8
        start = self.in_stream(self.record if part in ("scales", "offsets") else self.group, stream)
        start = self.builder.gep(start, [self.builder.mul(self.column, I64(dtype.itemsize))])
        offset = self.layout.part_offsets[part] + (word * RECORD_WIDTH + column) * dtype.itemsize
        return _pointer_at(self.builder, start, offset, ir.VectorType(ELEMENTS[_format_of(dtype)], REGISTER_LANES))

    def load(self, part: str, j: int, word: int = 0) -> ir.Value:
        return self.builder.load(self.address(part, j, word), align=1)

    def floats(self, part: str, j: int) -> ir.Value:
        """Load the scales or the offsets, times their factors."""
        form = self.layout.stored
        values = widen(self.builder, self.load(part, j), _format_of(getattr(form, part)))
        if not form.factors:
            return values
        factors = self.load("factors" if part == "scales" else "offset_factors", j)
        return self.builder.fmul(values, widen(self.builder, factors, "float8_e4m3fn" if form.fp8_factors else "int8"))

    def levels(self, quad: int, j: int) -> ir.Value:
        """Load a quad's levels, as the bytes that the processor multiplies."""
        builder = self.builder
        form = self.layout.stored
        if form.bits == 8:
            return builder.bitcast(self.load("words", j, quad), BYTES)
        words = self.load("words", j, quad // 2)
        low = builder.bitcast(builder.lshr(words, constant(words, 4 * (quad % 2))), BYTES)
        if not isinstance(form.levels, range):
            return looked_up(builder, [level + self.layout.zero_point for level in form.levels], low)
        low = builder.and_(low, constant(low, 15))
        if not (extra_bits := form.bits - 4):
            return low
        word, shift = divmod(quad * extra_bits, 8)
        words = self.load("words", j, form.group // 8 + word)
        high = (builder.lshr if shift > 4 else builder.shl)(words, constant(words, abs(shift - 4)))
        return builder.or_(low, builder.and_(builder.bitcast(high, BYTES), constant(low, 2**form.bits - 16)))

    def prefetch(self, quad: int, streams: int) -> None:
        """Prefetch cache lines `FETCH_DISTANCE` ahead. Each quad takes a share, so the prefetches are spread evenly."""
        size = -(-self.layout.record_bytes * self.layout.group // self.layout.block)
        quads = self.layout.group // 4
        lines = list(product(range(0, size, CACHE_LINE), range(streams)))
        for line, stream in lines[quad * len(lines) // quads : (quad + 1) * len(lines) // quads]:
            ahead = _pointer_at(self.builder, self.in_stream(self.group, stream), FETCH_DISTANCE + line, I8)
            call(self.builder, "llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(4 - FETCH_LEVEL), I32(1))


@intrinsic
def add_group(
    _: Numba, shape: Numba, layout: Numba, w: Numba, group: Numba, column: Numba, x: Numba, acc: Numba, prefetch: Numba
) -> Numba:
    """Add one group's products to a tile of `acc`, whose row stride is `PANEL`.

    `x` is a `QuantizedRows` that points at the group's inputs for the tile's first row.
    """
    records: IntegerLayout = layout.value
    rows = range(shape.value.rows)
    registers = range(shape.value.registers)

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        *_, inputs, first_acc, should_prefetch = args
        weights = GroupReader.of(builder, records, *args[2:5])
        out = builder.extract_value(first_acc, 0)

        def input_word(part: str, offset: int, kind: ir.Type) -> ir.Value:
            """Broadcast four bytes of one of the inputs' parts."""
            start = builder.extract_value(inputs, [x.fields.index(part), 0])
            word = builder.load(_pointer_at(builder, start, offset, I32))
            return builder.bitcast(broadcast(builder, word, REGISTER_LANES), kind)

        def quads() -> Iterator[Quad]:
            for quad in range(records.group // 4):
                with builder.if_then(should_prefetch):
                    weights.prefetch(quad, shape.value.columns // RECORD_WIDTH)
                codes = (input_word("codes", i * records.group + 4 * quad, BYTES) for i in rows)
                yield [weights.levels(quad, j) for j in registers], codes

        starts = [input_word("corrections", 4 * i, WORDS) if records.zero_point else WORDS(None) for i in rows]
        max_level = max(records.form.levels) + records.zero_point
        dots = add_quads(builder, {(i, j): starts[i] for i in rows for j in registers}, quads(), max_level)
        # Without this barrier LLVM tries to hold the fp32 sums in registers too, and spills both.
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        for j in registers:
            scales = weights.floats("scales", j)
            offsets = weights.floats("offsets", j) if records.has_offsets else None
            for i in rows:
                target = _pointer_at(builder, out, 4 * (i * PANEL + j * REGISTER_LANES), FLOATS)
                input_scale = input_word("scales", 4 * i, FLOATS)
                dot = builder.sitofp(dots[i, j], FLOATS)
                total = fused(builder, dot, builder.fmul(input_scale, scales), builder.load(target, align=1))
                if offsets:
                    total = fused(builder, input_word("sums", 4 * i, FLOATS), offsets, total)
                builder.store(total, target, align=1)

    return types.void(shape, layout, w, types.int64, types.int64, x, acc, types.boolean), emit


@intrinsic
def unpack_group(_: Numba, layout: Numba, w: Numba, group: Numba, column: Numba, out: Numba) -> Numba:
    """Write one register's columns of a group as an unpacked record at `out`."""
    records: IntegerLayout = layout.value

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        source = GroupReader.of(builder, records, *args[1:4])
        target = GroupReader.of(builder, records.unpacked, args[4], I64(0), args[3])
        for part in ("scales", "offsets") if records.has_offsets else ("scales",):
            builder.store(source.floats(part, 0), target.address(part, 0), align=1)
        for quad in range(records.group // 4):
            builder.store(builder.bitcast(source.levels(quad, 0), WORDS), target.address("words", 0, quad), align=1)

    return types.void(layout, w, types.int64, types.int64, out), emit

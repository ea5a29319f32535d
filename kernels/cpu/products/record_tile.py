"""The code for one group of a slab's records, written out for their form when a kernel is compiled."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from latentserve.kernels.cpu.products.records import STRAND, Records
from latentserve.kernels.cpu.products.slabs import LINE
from latentserve.kernels.cpu.runtime.target import FETCH_DISTANCE, FETCH_LEVEL, REGISTER_LANES, SLAB
from latentserve.kernels.cpu.simd.byte_tile import BYTES, Step, add_steps, looked_up
from latentserve.kernels.cpu.simd.pointer import ELEMENTS, I8, I32, I64, Numba, call, constant, widen
from latentserve.kernels.cpu.simd.tile import FLOATS, WORDS
from latentserve.kernels.cpu.simd.vector import broadcast, fused


def _at(builder: ir.IRBuilder, start: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
    return builder.bitcast(builder.gep(start, [I64(offset)]), kind.as_pointer())


@dataclass(frozen=True)
class Group:
    """Register j is that of the columns from `column + j * REGISTER_LANES`."""

    builder: ir.IRBuilder
    records: Records
    record: ir.Value  # in the stream that has the first column
    own: ir.Value  # the record, moved on by the earlier groups of its block
    apart: ir.Value  # the streams' stride
    column: ir.Value  # within its strand

    @classmethod
    def of(cls, builder: ir.IRBuilder, records: Records, w: ir.Value, number: ir.Value, column: ir.Value) -> "Group":
        groups, apart = I64(records.block // records.group), builder.extract_value(w, 1)
        first = builder.mul(builder.udiv(column, I64(STRAND)), apart)
        record = builder.gep(
            builder.extract_value(w, 0),
            [builder.add(first, builder.mul(builder.udiv(number, groups), I64(records.size)))],
        )
        own = builder.gep(record, [builder.mul(builder.urem(number, groups), I64(records.group_size))])
        return cls(builder, records, record, own, apart, builder.urem(column, I64(STRAND)))

    def in_stream(self, start: ir.Value, stream: int) -> ir.Value:
        return self.builder.gep(start, [self.builder.mul(self.apart, I64(stream))])

    def address(self, part: str, j: int, row: int = 0) -> ir.Value:
        form, (stream, column) = self.records.stored, divmod(j * REGISTER_LANES, STRAND)
        dtype = {"scales": form.scales, "offsets": form.offsets, "words": torch.int32}.get(part) or torch.int8
        start = self.in_stream(self.record if part in ("scales", "offsets") else self.own, stream)
        start = self.builder.gep(start, [self.builder.mul(self.column, I64(dtype.itemsize))])
        offset = self.records.in_record[part] + (row * STRAND + column) * dtype.itemsize
        return _at(self.builder, start, offset, ir.VectorType(ELEMENTS[_name(dtype)], REGISTER_LANES))

    def load(self, part: str, j: int, row: int = 0) -> ir.Value:
        return self.builder.load(self.address(part, j, row), align=1)

    def floats(self, part: str, j: int) -> ir.Value:
        """The scales or the offsets, times their factors."""
        builder, form, factors = self.builder, self.records.stored, "factors" if part == "scales" else "offset_factors"
        values = widen(builder, self.load(part, j), _name(getattr(form, part)))
        if not form.factors:
            return values
        factor_format = "float8_e4m3fn" if form.fp8_factors else "int8"
        return builder.fmul(values, widen(builder, self.load(factors, j), factor_format))

    def levels(self, step: int, j: int) -> ir.Value:
        """As the processor multiplies them."""
        builder, form = self.builder, self.records.stored
        if form.bits == 8:
            return builder.bitcast(self.load("words", j, step), BYTES)
        words = self.load("words", j, step // 2)
        low = builder.bitcast(builder.lshr(words, constant(words, 4 * (step % 2))), BYTES)
        if not isinstance(form.levels, range):
            return looked_up(builder, [level + self.records.raised for level in form.levels], low)
        low = builder.and_(low, constant(low, 15))
        if not (extra := form.bits - 4):
            return low
        row, shift = divmod(step * extra, 8)
        words = self.load("words", j, form.group // 8 + row)
        high = (builder.lshr if shift > 4 else builder.shl)(words, constant(words, abs(shift - 4)))
        return builder.or_(low, builder.and_(builder.bitcast(high, BYTES), constant(low, 2**form.bits - 16)))

    def fetch_ahead(self, step: int, streams: int) -> None:
        """A step's share of what lies ahead. The shares of a block's groups cover its records."""
        size, steps = -(-self.records.size * self.records.group // self.records.block), self.records.group // 4
        lines = list(product(range(0, size, LINE), range(streams)))
        for line, stream in lines[step * len(lines) // steps : (step + 1) * len(lines) // steps]:
            ahead = _at(self.builder, self.in_stream(self.own, stream), FETCH_DISTANCE + line, I8)
            call(self.builder, "llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(4 - FETCH_LEVEL), I32(1))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@intrinsic
def add_group(
    _: Numba, shape: Numba, records: Numba, w: Numba, group: Numba, column: Numba, x: Numba, sums: Numba, fetch: Numba
) -> Numba:
    """Add a group's products to a tile of `sums`, whose rows are a slab apart. `x` is a `Staged` of its first row."""
    own, rows, registers = records.value, range(shape.value.rows), range(shape.value.registers)

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        weights, out = Group.of(builder, own, *args[2:5]), builder.extract_value(args[6], 0)

        def word(part: str, offset: int, kind: ir.Type) -> ir.Value:
            start = builder.extract_value(args[5], [x.fields.index(part), 0])
            return builder.bitcast(
                broadcast(builder, builder.load(_at(builder, start, offset, I32)), REGISTER_LANES), kind
            )

        def steps() -> Iterator[Step]:
            for step in range(own.group // 4):
                with builder.if_then(args[7]):
                    weights.fetch_ahead(step, shape.value.columns // STRAND)
                inputs = (word("steps", i * own.group + 4 * step, BYTES) for i in rows)
                yield [weights.levels(step, j) for j in registers], inputs

        starts = [word("starts", 4 * i, WORDS) if own.raised else WORDS(None) for i in rows]
        dots = add_steps(
            builder, {(i, j): starts[i] for i in rows for j in registers}, steps(), max(own.form.levels) + own.raised
        )
        # Without this barrier LLVM tries to hold the sums in registers too, and spills both.
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        for j in registers:
            scales, offsets = weights.floats("scales", j), weights.floats("offsets", j) if own.has_offsets else None
            for i in rows:
                at, scale = (
                    _at(builder, out, 4 * (i * SLAB + j * REGISTER_LANES), FLOATS),
                    word("scales", 4 * i, FLOATS),
                )
                dot = builder.sitofp(dots[i, j], FLOATS)
                total = fused(builder, dot, builder.fmul(scale, scales), builder.load(at, align=1))
                if offsets:
                    total = fused(builder, word("totals", 4 * i, FLOATS), offsets, total)
                builder.store(total, at, align=1)

    return types.void(shape, records, w, types.int64, types.int64, x, sums, types.boolean), emit


@intrinsic
def open_group(_: Numba, records: Numba, w: Numba, group: Numba, column: Numba, out: Numba) -> Numba:
    """Write one register's columns of a group as the opened record at `out`."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        source = Group.of(builder, records.value, *args[1:4])
        target = Group.of(builder, records.value.open, args[4], I64(0), args[3])
        for part in ("scales", "offsets")[: 1 + records.value.has_offsets]:
            builder.store(source.floats(part, 0), target.address(part, 0), align=1)
        for step in range(records.value.group // 4):
            builder.store(builder.bitcast(source.levels(step, 0), WORDS), target.address("words", 0, step), align=1)

    return types.void(records, w, types.int64, types.int64, out), emit

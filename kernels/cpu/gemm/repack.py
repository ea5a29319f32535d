"""The kernels that write a quantised matrix into its panels' records (`records.py`), in one pass on every thread.

The source is either `Blocks`, whose values are only copied, or a file's own structs, such as ggml's `block_q4_K`, whose
bits are also shifted and masked. A format is described to the kernels by tables, so each is compiled once for all
formats. A task fills a panel.

A *part* is one of the tensors of `Blocks`, such as its scales or its 32-bit words of codes. A *slot* is one value of a
block for all a record's columns, such as their scales or their third word of codes. A *move* is one shift and mask,
which takes some of a value's bits from a struct (`file_blocks.Move`).
"""

import functools
from typing import NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from latentserve.kernels.blocks import Blocks
from latentserve.kernels.cpu.gemm.records import RECORD_WIDTH, IntegerLayout
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.runtime.target import PANEL, STREAMS
from latentserve.kernels.cpu.simd.pointer import I8, I32, I64, Numba, Pointer, address, call, cast, floats_at, row
from latentserve.kernels.cpu.simd.vector import VectorType, broadcast
from latentserve.kernels.file_blocks import BlockStruct, FileBlocks, Quantized

TABLE_SIZE = 256  # a part that is decoded by a lookup table takes a byte at most in the file

WORDS = ir.VectorType(I32, RECORD_WIDTH)
column_words = VectorType(RECORD_WIDTH, I32)  # a word for each of a record's columns


class Panels(NamedTuple):
    """One matrix's panels, and the layout of their records."""

    records: Pointer  # [streams, panels, bytes]
    rows: Pointer  # [panels, PANEL] int64: the matrix's row for each column, or -1 for padding
    k_ranges: Pointer  # [panels, 2], which the kernels write too
    blocks: int
    block: int
    record_bytes: int
    slots: Pointer  # [slots, 3]: each one's offset in the record, the bytes of a value, and the bits to flip in it
    num_slots: int
    num_float_slots: int  # the first slots are the scales and any offsets


class CopyArgs(NamedTuple):
    panels: Panels
    sources: Pointer  # [slots, 2]: the address of the first block's values, and the bytes from a block to the next


class UnpackArgs(NamedTuple):
    panels: Panels
    row_addresses: Pointer  # [N]
    struct_bytes: int
    word_starts: Pointer  # [words]: the bytes of a struct at which its words start
    num_words: int
    moves: Pointer  # [moves, 3]: the word, its rotation to the left, and the mask
    slot_moves: Pointer  # [slots, 2]: the end of each one's moves, and whether it has a table
    tables: Pointer  # [slots, TABLE_SIZE]


@intrinsic
def splat_word(_: Numba, word: Numba) -> Numba:
    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        return broadcast(builder, builder.trunc(args[0], I32), RECORD_WIDTH)

    return column_words(types.int64), emit


@intrinsic
def gather_words(_: Numba, addresses: Numba, offset: Numba) -> Numba:
    """Load the word that lies `offset` bytes after each column's address."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        words = WORDS(None)
        for column in range(RECORD_WIDTH):
            start = builder.load(address(builder, addresses, args[0], I64(column)))
            word = builder.load(builder.inttoptr(builder.add(start, args[1]), I32.as_pointer()), align=1)
            words = builder.insert_element(words, word, I32(column))
        return words

    return column_words(addresses, types.int64), emit


@intrinsic
def add_bits(_: Numba, words: Numba, source: Numba, rotation: Numba, mask: Numba) -> Numba:
    """Load the words at `source`, rotate them left and mask them, and XOR the result into `words`."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        loaded = builder.load(builder.bitcast(builder.extract_value(args[1], 0), WORDS.as_pointer()), align=1)
        rotations, masks = (broadcast(builder, builder.trunc(number, I32), RECORD_WIDTH) for number in args[2:])
        rotated = call(builder, f"llvm.fshl.v{RECORD_WIDTH}i32", WORDS, loaded, loaded, rotations)
        return builder.xor(args[0], builder.and_(rotated, masks))

    return column_words(words, source, types.int64, types.int64), emit


@intrinsic
def look_up(_: Numba, table: Numba, words: Numba) -> Numba:
    """Replace each word with that entry of an int32 table."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        found = WORDS(None)
        for column in map(I32, range(RECORD_WIDTH)):
            index = builder.zext(builder.extract_element(args[1], column), I64)
            found = builder.insert_element(found, builder.load(address(builder, table, args[0], index)), column)
        return found

    return column_words(table, words), emit


@intrinsic
def store_slot(_: Numba, target: Numba, words: Numba, size: Numba) -> Numba:
    """Write the low `size` bytes of each word, side by side. `size` is 1, 2 or 4."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        for size in (1, 2, 4):
            kind = ir.VectorType(ir.IntType(8 * size), RECORD_WIDTH)
            with builder.if_then(builder.icmp_signed("==", args[2], I64(size))):
                slot = builder.bitcast(builder.extract_value(args[0], 0), kind.as_pointer())
                builder.store(builder.trunc(args[1], kind), slot, align=1)

    return types.void(target, words, types.int64), emit


@intrinsic
def copy_slot(_: Numba, source: Numba, target: Numba, size: Numba, flipped: Numba) -> Numba:
    """Copy a slot whose values lie side by side at the address `source`, and flip these bits in each word."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        for size in (1, 2, 4):
            kind = ir.VectorType(ir.IntType(8 * size), RECORD_WIDTH)
            with builder.if_then(builder.icmp_signed("==", args[2], I64(size))):
                values = builder.load(builder.inttoptr(args[0], kind.as_pointer()), align=1)
                flips = broadcast(builder, builder.trunc(args[3], kind.element), RECORD_WIDTH)
                slot = builder.bitcast(builder.extract_value(args[1], 0), kind.as_pointer())
                builder.store(builder.xor(values, flips), slot, align=1)

    return types.void(types.int64, target, types.int64, types.int64), emit


@intrinsic
def byte_at(_: Numba, at: Numba) -> Numba:
    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        return builder.zext(builder.load(builder.inttoptr(args[0], I8.as_pointer())), I64)

    return types.int64(types.int64), emit


@inline
def record_of(panels: Panels, panel: int, stream: int, block: int) -> Pointer:
    return row(panels.records, stream, panel) + block * panels.record_bytes


@inline
def is_zero(panels: Panels, panel: int, block: int) -> bool:
    """Return whether all of a panel's scales and offsets for one block are zero, of either sign."""
    for stream in range(STREAMS):
        for index in range(panels.num_float_slots):
            slot = row(panels.slots, index)
            values = record_of(panels, panel, stream, block) + slot[0]
            for byte in range(RECORD_WIDTH * slot[1]):
                has_sign = (byte + 1) % slot[1] == 0
                if values[byte] & (0x7F if has_sign else 0xFF):
                    return False
    return True


@inline
def finish_panel(panels: Panels, panel: int) -> None:
    """Zero the scales and offsets of the columns that are padding, and note the range of K that is not zero."""
    for column in range(PANEL):
        if row(panels.rows, panel)[column] >= 0:
            continue
        for block in range(panels.blocks):
            record = record_of(panels, panel, column // RECORD_WIDTH, block)
            for index in range(panels.num_float_slots):
                slot = row(panels.slots, index)
                for byte in range(slot[1]):
                    record[slot[0] + column % RECORD_WIDTH * slot[1] + byte] = 0
    end = panels.blocks
    while end and is_zero(panels, panel, end - 1):
        end -= 1
    first = 0
    while first < end and is_zero(panels, panel, first):
        first += 1
    row(panels.k_ranges, panel)[0] = first * panels.block
    row(panels.k_ranges, panel)[1] = end * panels.block


@inline
def is_consecutive(rows: Pointer) -> bool:
    """Return whether a record's columns are neighbouring rows, in order and with no padding."""
    consecutive = rows[0] >= 0
    for column in range(RECORD_WIDTH):
        consecutive &= rows[column] == rows[0] + column
    return consecutive


def copy_blocks_kernel(a: CopyArgs, panel: int, scratch: int) -> None:
    panels = a.panels
    for stream in range(STREAMS):
        rows = row(panels.rows, panel) + stream * RECORD_WIDTH
        consecutive = is_consecutive(rows)
        for block in range(panels.blocks):
            record = record_of(panels, panel, stream, block)
            for index in range(panels.num_slots):
                slot = row(panels.slots, index)
                size = slot[1]
                source = row(a.sources, index)[0] + block * row(a.sources, index)[1]
                if consecutive:
                    copy_slot(source + rows[0] * size, record + slot[0], size, slot[2])
                    continue
                gathered = cast(floats_at(scratch), "uint8")
                for column in range(RECORD_WIDTH):
                    for byte in range(size):
                        gathered[column * size + byte] = byte_at(source + max(rows[column], 0) * size + byte)
                copy_slot(scratch, record + slot[0], size, slot[2])
    finish_panel(panels, panel)


@inline
def write_record(a: UnpackArgs, staged: Pointer, record: Pointer) -> None:
    """Make each slot from the structs' words in `staged` [words, RECORD_WIDTH]."""
    first_move = 0
    for index in range(a.panels.num_slots):
        slot = row(a.panels.slots, index)
        end_move = row(a.slot_moves, index)[0]
        words = splat_word(slot[2])
        for number in range(first_move, end_move):
            move = row(a.moves, number)
            words = add_bits(words, staged + move[0] * RECORD_WIDTH, move[1], move[2])
        if row(a.slot_moves, index)[1]:
            words = look_up(row(a.tables, index), words)
        store_slot(record + slot[0], words, slot[1])
        first_move = end_move


def unpack_structs_kernel(a: UnpackArgs, panel: int, scratch: int) -> None:
    panels = a.panels
    addresses = cast(floats_at(scratch), "int64")  # [RECORD_WIDTH]
    staged = cast(addresses + RECORD_WIDTH, "int32")  # [words, RECORD_WIDTH]
    for stream in range(STREAMS):
        rows = row(panels.rows, panel) + stream * RECORD_WIDTH
        for column in range(RECORD_WIDTH):
            addresses[column] = a.row_addresses[max(rows[column], 0)]
        for block in range(panels.blocks):
            for word in range(a.num_words):
                words = gather_words(addresses, block * a.struct_bytes + a.word_starts[word])
                store_slot(staged + word * RECORD_WIDTH, words, 4)
            write_record(a, staged, record_of(panels, panel, stream, block))
    finish_panel(panels, panel)


def fill_records(
    launch: Launcher, layout: IntegerLayout, matrix: Quantized, rows: Tensor, records: Tensor, k_ranges: Tensor
) -> None:
    """Write the matrix's rows [panels, PANEL], where -1 pads, into records [streams, panels, bytes] and `k_ranges`."""
    sign_bits = layout.sign_bits ^ (matrix.struct.sign_bits if isinstance(matrix, FileBlocks) else 0)
    slots = _slot_table(layout, sign_bits)
    panels = Panels(
        records=records,
        rows=rows.contiguous(),
        k_ranges=k_ranges,
        blocks=records.shape[2] // layout.record_bytes,
        block=layout.block,
        record_bytes=layout.record_bytes,
        slots=slots,
        num_slots=len(slots),
        num_float_slots=2 if layout.has_offsets else 1,
    )
    if isinstance(matrix, Blocks):
        _copy_blocks(launch, layout, matrix, panels)
    else:
        _unpack_structs(launch, layout, matrix, panels)


def _copy_blocks(launch: Launcher, layout: IntegerLayout, matrix: Blocks, panels: Panels) -> None:
    parts = {}  # holds any copies until the launch is over
    sources = []
    for name, offsets in layout.slot_offsets.items():
        part = matrix.parts[name]
        shape = panels.blocks * len(offsets), matrix.shape[0]
        if part.shape != shape or not part.is_cpu:
            raise ValueError(f"The {name} of these blocks must be {list(shape)} on the CPU, not {list(part.shape)}.")
        part = part.to(layout.form.dtypes[name])
        parts[name] = part = part if part.stride(1) == 1 else part.contiguous()
        row_bytes = part.stride(0) * part.itemsize
        sources += [(part.data_ptr() + index * row_bytes, len(offsets) * row_bytes) for index in range(len(offsets))]
    launch(copy_blocks_kernel, len(panels.rows), CopyArgs(panels, torch.tensor(sources)), scratch=RECORD_WIDTH)


def _unpack_structs(launch: Launcher, layout: IntegerLayout, matrix: FileBlocks, panels: Panels) -> None:
    addresses = [structs.data_ptr() + torch.arange(len(structs)) * structs.stride(0) for structs in matrix.tensors]
    word_starts, moves, slot_moves, tables = _move_tables(layout, matrix.struct)
    arguments = UnpackArgs(
        panels=panels,
        row_addresses=torch.cat(addresses)[matrix.row_indices],
        struct_bytes=matrix.struct.size,
        word_starts=word_starts,
        num_words=len(word_starts),
        moves=moves,
        slot_moves=slot_moves,
        tables=tables,
    )
    launch(unpack_structs_kernel, len(panels.rows), arguments, scratch=(2 + len(word_starts)) * RECORD_WIDTH)


@functools.cache
def _slot_table(layout: IntegerLayout, sign_bits: int) -> Tensor:
    """Return `Panels.slots`. `sign_bits` are flipped in the words of codes."""
    slots = []
    for name, offsets in layout.slot_offsets.items():
        size = layout.form.dtypes[name].itemsize
        slots += [(offset, size, sign_bits if name == "words" else 0) for offset in offsets]
    return torch.tensor(slots)


@functools.cache
def _move_tables(layout: IntegerLayout, struct: BlockStruct) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the `word_starts`, `moves`, `slot_moves` and `tables` of `UnpackArgs`."""
    slots = [(moves, struct.table(name)) for name in layout.slot_offsets for moves in struct.moves[name]]
    word_starts = sorted({move.start for moves, _ in slots for move in moves})
    all_moves: list[tuple[int, int, int]] = []
    slot_moves = []
    tables = torch.zeros(len(slots), TABLE_SIZE, dtype=torch.int32)
    for index, (moves, table) in enumerate(slots):
        all_moves += [(word_starts.index(start), shift % 32, mask) for start, shift, mask in moves]
        slot_moves.append((len(all_moves), int(table is not None)))
        if table is not None:
            tables[index, : len(table)] = torch.from_numpy(table)
    return torch.tensor(word_starts), torch.tensor(all_moves), torch.tensor(slot_moves), tables

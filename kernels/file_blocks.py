"""A quantised matrix as its file holds it: each row is an array of structs, such as ggml's `block_q4_K`.

A `BlockStruct` says where each bit of the codes, scales and factors lies in the struct. From that it derives the shifts
and masks that turn a struct into the parts of `Blocks`. NumPy applies them here, and the CPU backend applies the same
ones in a kernel that writes its packed weights directly.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from latentserve.kernels.blocks import Blocks, Form, pack_codes

BYTES_AT_ONCE = 1 << 20  # so that the copies made from them stay in the processor's caches

# [values, bits]: for each value, the positions of its bits in the struct, lowest first. Bit b of byte i is 8 * i + b.
Bits: TypeAlias = NDArray[np.int64]


class Part(NamedTuple):
    """One part of `Blocks`, such as the scales or the factors, within a struct."""

    bits: Bits
    table: NDArray[np.int64] | None = None  # the bits that `Blocks` holds for each stored number, if they differ


class Move(NamedTuple):
    """Some bits of a value: the struct's 32-bit word at the byte `start`, shifted and then masked."""

    start: int
    shift: int  # to the left or, if it is negative, to the right
    mask: int


@dataclass(frozen=True, eq=False)
class BlockStruct:
    """How a file stores one block of a `Form`."""

    form: Form
    size: int  # in bytes
    codes: Bits
    parts: dict[str, Part]  # by their names in `Blocks`
    signed: bool = False  # whether the codes are levels in two's complement, which only a form of 8 bits may have

    @cached_property
    def moves(self) -> dict[str, list[list[Move]]]:
        """For each part of `Blocks` and each of its values in one block, the moves that are ORed to make the value."""
        bits_by_part = {"words": self._word_bits()} | {name: part.bits for name, part in self.parts.items()}
        return {name: list(map(self._moves_for, bits.tolist())) for name, bits in bits_by_part.items()}

    @property
    def sign_bits(self) -> int:
        """The bits to flip in a word of codes, to turn it into indices of the levels."""
        return 0x80808080 if self.signed else 0

    def table(self, name: str) -> NDArray[np.int64] | None:
        return self.parts[name].table if name in self.parts else None

    def unpack(self, name: str, structs: Tensor) -> Tensor:
        """Return one part of `Blocks`. structs [N, blocks, size] uint8 -> [blocks * values in each, N]."""
        outputs, blocks, _ = structs.shape
        dtype = self.form.dtypes[name]
        table = self.table(name)
        starts = {move.start for moves in self.moves[name] for move in moves}
        part = np.empty((blocks, len(self.moves[name]), outputs), f"i{dtype.itemsize}")
        rows_at_once = max(1, BYTES_AT_ONCE // (blocks * self.size))
        for first in range(0, outputs, rows_at_once):
            rows = slice(first, first + rows_at_once)
            data = structs.numpy()[rows]
            words = {start: data[..., start : start + 4].view(np.uint32)[..., 0].T.copy() for start in starts}
            for index, moves in enumerate(self.moves[name]):
                value = np.full((blocks, len(data)), self.sign_bits if name == "words" else 0, np.uint32)
                for start, shift, mask in moves:
                    value ^= (words[start] << shift if shift > 0 else words[start] >> -shift) & mask
                part[:, index, rows] = value if table is None else table[value]
        return torch.from_numpy(part).flatten(0, 1).view(dtype)

    def _word_bits(self) -> Bits:
        """Return the positions of the bits of `Blocks.words`, with -1 for a bit that is always zero.

        `pack_codes` shows where each bit of each code goes, when it is given a row in which only that bit is set.
        """
        inputs, width = self.codes.shape
        codes = np.kron(np.eye(inputs, dtype=np.uint8), 1 << np.arange(width, dtype=np.uint8)[:, None])
        words = pack_codes(self.form, torch.from_numpy(codes)).numpy().view(np.uint32)
        word, row = words.nonzero()
        positions = np.full((len(words), 32), -1)
        positions[word, np.log2(words[word, row]).round().astype(int)] = self.codes.flatten()[row]
        return positions

    def _moves_for(self, positions: list[int]) -> list[Move]:
        """Return the moves that collect these bits. Words are aligned as the codes are, and end within the struct."""
        first_code_byte = int(self.codes.min()) // 8
        masks = defaultdict[tuple[int, int], int](int)
        for target, position in enumerate(positions):
            if position >= 0:
                byte = position // 8
                aligned = byte - (byte - first_code_byte) % 4
                start = min(max(aligned, 0), self.size - 4)
                masks[start, target - (position - 8 * start)] |= 1 << target
        return [Move(start, shift, mask) for (start, shift), mask in masks.items()]


@dataclass(frozen=True)
class FileBlocks:
    """A quantised matrix [N, C] that is still in its file's structs. Selecting and joining rows copies none of them."""

    struct: BlockStruct
    tensors: tuple[Tensor, ...]  # each [rows, blocks, the struct's size] uint8, and contiguous
    row_indices: Tensor  # [N] int64: each output's row, counted through all the tensors

    @classmethod
    def of(cls, struct: BlockStruct, structs: Tensor) -> "FileBlocks":
        return cls(struct, (structs.contiguous(),), torch.arange(len(structs)))

    @property
    def form(self) -> Form:
        return self.struct.form

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_indices), self.tensors[0].shape[1] * self.form.block

    def rows(self, chosen: slice | Tensor) -> "FileBlocks":
        """Select some of the N outputs."""
        return replace(self, row_indices=self.row_indices[chosen])

    def joins(self, other: object) -> bool:
        """Return whether `other` has the same struct and inputs, so that the two can be concatenated."""
        return isinstance(other, FileBlocks) and other.struct is self.struct and other.shape[1] == self.shape[1]

    def joined(self, others: Sequence["FileBlocks"]) -> "FileBlocks":
        """Concatenate the outputs of this matrix and of others that it `joins`."""
        tensors: list[Tensor] = []
        indices = []
        for matrix in (self, *others):
            indices.append(matrix.row_indices + sum(map(len, tensors)))
            tensors += matrix.tensors
        return FileBlocks(self.struct, tuple(tensors), torch.cat(indices))

    def nonzero_rows(self) -> Tensor:
        """Return [N] bool: whether each output has a scale that is not zero."""
        by_tensor = []
        for structs in self.tensors:
            nonzero = self.struct.unpack("scales", structs[:, :1]).any(
                dim=0
            )  # the first block settles almost every row
            if not nonzero.all():
                nonzero = self.struct.unpack("scales", structs).any(dim=0)
            by_tensor.append(nonzero)
        return torch.cat(by_tensor)[self.row_indices]

    def unpacked(self) -> Blocks:
        """Return the same matrix as `Blocks`."""
        structs = self.tensors[0] if len(self.tensors) == 1 else torch.cat(self.tensors)
        if not self.row_indices.equal(torch.arange(len(structs))):
            structs = structs[self.row_indices]
        return Blocks(
            self.form, self.shape[1], **{name: self.struct.unpack(name, structs) for name in self.form.dtypes}
        )

    def values(self) -> Tensor:
        """Dequantise the matrix, to [N, C] fp32."""
        return self.unpacked().values()


Quantized: TypeAlias = Blocks | FileBlocks

"""Block-quantised weights: one representation that holds any quantised file's own codes and scales, and ours.

    weight = scale * factor * level[code] + offset * offset_factor

A row is cut into *blocks* of inputs, each with a scale and perhaps an offset. A block is cut into *groups*, each
perhaps with its own factors on those two. (llama.cpp's K-quants call them super-blocks and blocks.) A `Form` says which
of these parts a format has. Levels and factors are integers, except FP8's levels and NVFP4's factors, which are E4M3.

Our own int8 and int4 first multiply each group by a Hadamard matrix, which spreads an outlier over all its values. The
matrix is its own inverse, so applying it to a GEMM's inputs as well cancels it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

HADAMARD_SIZE = 64  # also the block and the group of our own forms
BY_OUTPUT = ("words", "scales", "offsets", "factors", "offset_factors")  # the parts whose last axis is N
# What each byte stands for as an E4M3 float: a sign, four bits of exponent and three of mantissa. No weight may have
# the codes 127 and 255, which are NaN.
_E4M3_MAGNITUDES = [(8 + code % 8) * 2.0 ** (code // 8 - 10) if code >= 8 else code * 2.0**-9 for code in range(128)]
E4M3 = (*_E4M3_MAGNITUDES, *(-magnitude for magnitude in _E4M3_MAGNITUDES))


@dataclass(frozen=True)
class Form:
    """A quantisation format: which parts its `Blocks` have, and their sizes and types."""

    levels: Sequence[Any]  # what each code stands for: a range of 16, 32, 64 or 256, a table of 16, or `E4M3`
    block: int = 32  # a power of two, up to 256
    group: int = 32  # the CPU quantises a GEMM's inputs by the same groups
    scales: torch.dtype = torch.float16
    offsets: torch.dtype | None = None
    factors: bool = False  # whether each group has a factor on its block's scale, and another on any offset
    uses_hadamard: bool = False  # whether each group was multiplied by the Hadamard matrix before it was quantised
    fp8_factors: bool = False  # whether a factor is an E4M3 float rather than an int8

    @property
    def fp8(self) -> bool:
        """Whether the levels are `E4M3`. Such a form has fp32 scales and no other part."""
        return self.levels == E4M3

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def words(self) -> int:
        """The number of 32-bit words that hold one group's codes."""
        return self.group * self.bits // 32

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        """The type of each part that the form has, among those whose last axis is N."""
        factors = torch.int8 if self.factors else None
        dtypes = torch.int32, self.scales, self.offsets, factors, self.offsets and factors
        return {name: dtype for name, dtype in zip(BY_OUTPUT, dtypes, strict=True) if dtype}

    @property
    def bytes_per_weight(self) -> float:
        block_bytes = self.scales.itemsize + (self.offsets.itemsize if self.offsets else 0)
        group_bytes = self.factors * (2 if self.offsets else 1)
        return self.bits / 8 + block_bytes / self.block + group_bytes / self.group


# The levels of our int4. They quantise a normal distribution of this standard deviation with 2% more error than the
# best 16 values would. Being small, they let a processor without VNNI add several products in 16 bits.
LEVELS = (-20, -15, -12, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 12, 15, 20)
LEVELS_STD = 7.35
OWN_FORMS = {  # our int8 never uses the level -128
    "int8": Form(range(-128, 128), HADAMARD_SIZE, HADAMARD_SIZE, torch.bfloat16, uses_hadamard=True),
    "int4": Form(LEVELS, HADAMARD_SIZE, HADAMARD_SIZE, torch.bfloat16, uses_hadamard=True),
}
E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the values of 4-bit floats
NVFP4 = Form(E2M1, 256, 16, torch.float32, factors=True, fp8_factors=True)


def fp8_form(block: int) -> Form:
    """Return the form of FP8 weights that have one scale for every `block` inputs."""
    return Form(E4M3, block, 16, torch.float32)


@dataclass(frozen=True)
class Blocks:
    """A quantised matrix [N, C], whose inputs are padded to whole blocks.

    Four neighbouring inputs make a *quad*, and each byte of a word holds the code of one of them. With 8 bits, a word
    is one quad. With fewer it is two: one in the bytes' low nibbles, then one in the high nibbles. A group's words are
    followed by those that hold its codes' fifth and sixth bits, one quad after another from each byte's lowest bit.
    """

    form: Form
    inputs: int
    words: Tensor  # [padded C * bits / 32, N] int32
    scales: Tensor  # [blocks, N]
    offsets: Tensor | None = None  # [blocks, N]
    factors: Tensor | None = None  # [groups, N] int8
    offset_factors: Tensor | None = None  # [groups, N] int8
    balance: Tensor | None = None  # [C] fp32, in our own forms: a per-channel scale, as in AWQ, divided out first
    order: Tensor | None = None  # [C] int32: the input that each column stands for, as after GPTQ's act-order

    @classmethod
    def of(cls, form: Form, codes: Tensor, order: Tensor | None = None, **parts: Tensor) -> "Blocks":
        """Pack codes [N, C] uint8, with the other parts given as [N, blocks] or [N, groups]."""
        transposed = {name: part.T.contiguous() for name, part in parts.items()}
        return cls(form, codes.shape[1], pack_codes(form, codes), order=order, **transposed)

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[1], self.inputs

    @property
    def parts(self) -> dict[str, Tensor]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}

    def with_parts(self, parts: dict[str, Any]) -> "Blocks":
        return replace(self, **parts)

    def rows(self, chosen: slice | Tensor) -> "Blocks":
        """Select some of the N outputs."""
        return self._by_output(lambda name: self.parts[name][:, chosen])

    def nonzero_rows(self) -> Tensor:
        """Return [N] bool: whether each output has a scale that is not zero."""
        nonzero = self.scales[:1].any(dim=0)  # the first block settles almost every row
        return nonzero if nonzero.all() else self.scales.any(dim=0)

    def joins(self, other: object) -> bool:
        """Return whether `other` has the same form, balance and order, so that the two can be concatenated."""
        if not isinstance(other, Blocks):
            return False
        shared = [(self.parts.get(name), other.parts.get(name)) for name in ("balance", "order")]
        alike = (a is b or (a is not None and b is not None and a.equal(b)) for a, b in shared)
        return self.form == other.form and all(alike)

    def joined(self, others: Sequence["Blocks"]) -> "Blocks":
        """Concatenate the outputs of this matrix and of others that it `joins`."""
        return self._by_output(lambda name: torch.cat([matrix.parts[name] for matrix in (self, *others)], dim=1))

    def values(self) -> Tensor:
        """Dequantise the matrix, to [N, C] fp32."""
        levels = torch.tensor(self.form.levels, dtype=torch.float32, device=self.words.device)[self._codes().int()]
        values = levels @ hadamard().to(levels.device) if self.form.uses_hadamard else levels
        values *= self._by_group(self.scales, self.factors)
        if self.offsets is not None:
            values += self._by_group(self.offsets, self.offset_factors)
        values = values.flatten(1)[:, : self.inputs]
        values = values if self.balance is None else values * self.balance
        return values if self.order is None else values[:, self.order.argsort()]

    def _codes(self) -> Tensor:
        """Unpack the codes, to [N, groups, group] uint8."""
        form = self.form
        words = self.words.T.unflatten(1, (-1, form.words))
        if form.bits < 8:
            low, high = words.tensor_split([form.group // 8], dim=2)
            words = torch.stack([low, low >> 4], dim=3).flatten(2) & _in_each_byte(15)
        if extra_bits := form.bits % 4:
            shifted = torch.stack([high >> shift for shift in range(0, 8, extra_bits)], dim=3).flatten(2)
            words |= (shifted & _in_each_byte(2**extra_bits - 1)) << 4
        return words.contiguous().view(torch.uint8)

    def _by_group(self, by_block: Tensor, factors: Tensor | None) -> Tensor:
        """Expand the blocks' scales or offsets to [N, groups, 1], times the groups' factors."""
        by_group = by_block.float().repeat_interleave(self.form.block // self.form.group, dim=0)
        if factors is not None:
            by_group = by_group * (factors.view(torch.float8_e4m3fn).float() if self.form.fp8_factors else factors)
        return by_group.T[..., None]

    def _by_output(self, part: Callable[[str], Any]) -> "Blocks":
        return self.with_parts({name: part(name) for name in BY_OUTPUT if name in self.parts})


def pack_codes(form: Form, codes: Tensor) -> Tensor:
    """Pack codes [N, C] uint8 as `Blocks.words`."""
    padding = -codes.shape[1] % form.block
    padded = functional.pad(codes, (0, padding)) if padding else codes
    words = quads = padded.contiguous().view(torch.int32).unflatten(1, (-1, form.group // 4))
    if extra_bits := form.bits % 4:
        high = (quads >> 4 & _in_each_byte(2**extra_bits - 1)).unflatten(2, (-1, 8 // extra_bits))
        high = functools.reduce(Tensor.bitwise_or, (high[..., i] << i * extra_bits for i in range(8 // extra_bits)))
        quads = quads & _in_each_byte(15)
    if form.bits < 8:
        pairs = quads.view(torch.int64)
        words = (pairs | pairs >> 28).int()
        words = torch.cat([words, high], dim=2) if extra_bits else words
    return words.flatten(1).T.contiguous()


def _in_each_byte(bits: int) -> int:
    return bits * 0x01010101


class Calibrator(Protocol):
    """What a backend offers if its quantisation gains from seeing a matrix's inputs (GPTQ). It works on the host."""

    def plain_backend(self) -> Any:
        """Return an unquantised `Backend` to run the calibration text on. It gives the same bits on any processor."""

    def round(self, values: Tensor, samples: Tensor) -> Blocks:
        """Quantise values [N, C], given any number of samples of its inputs, [T, C] fp32."""


@functools.cache
def hadamard(size: int = HADAMARD_SIZE) -> Tensor:
    """Return Sylvester's Hadamard matrix, scaled to be orthonormal."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / size**0.5

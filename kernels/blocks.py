"""Weights as small codes: the one form that holds a quantised file's own codes and scales, and ours.

    weight = scale * factor * level[code] + offset * offset_factor

A row is cut into *blocks* of inputs, each with a scale and perhaps an offset, and a block into *groups*, each perhaps
with its own factors on those two. A format is the choice of these parts: a `Form`. Levels and factors are whole
numbers, but for FP8's levels and NVFP4's factors, which are 8-bit floats.

In our own forms each group is first *turned* by a Hadamard matrix, which spreads an outlier over all its values. The
matrix is its own inverse, so turning a product's inputs alike cancels it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

HADAMARD_SIZE = 64
BY_OUTPUT = ("words", "scales", "offsets", "factors", "offset_factors")  # the parts whose last axis is N
# What each byte stands for as an E4M3 float: a sign, four bits of exponent and three of mantissa. No weight may have
# the codes 127 and 255, which are NaN.
_E4M3_MAGNITUDES = [(8 + code % 8) * 2.0 ** (code // 8 - 10) if code >= 8 else code * 2.0**-9 for code in range(128)]
E4M3 = (*_E4M3_MAGNITUDES, *(-magnitude for magnitude in _E4M3_MAGNITUDES))


@dataclass(frozen=True)
class Form:
    levels: Sequence[Any]  # what each code stands for: a range of 16, 32, 64 or 256, a table of 16, or `E4M3`
    block: int = 32  # a power of two, up to 256
    group: int = 32  # the CPU rounds a product's inputs by groups too
    scales: torch.dtype = torch.float16
    offsets: torch.dtype | None = None
    factors: bool = False
    turned: bool = False
    fp8_factors: bool = False  # a factor's byte is an E4M3 float

    @property
    def fp8(self) -> bool:
        """Whether the levels are `E4M3`. Such a form has fp32 scales and no other part."""
        return self.levels == E4M3

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def words(self) -> int:
        """Of a group's codes."""
        return self.group * self.bits // 32

    @property
    def bytes_per_weight(self) -> float:
        floats = self.scales.itemsize + (self.offsets.itemsize if self.offsets else 0)
        return self.bits / 8 + floats / self.block + self.factors * (2 if self.offsets else 1) / self.group


# They round a normal distribution of this spread with 2% more error than the best 16 values. Being small, they let a
# processor without VNNI add several products in 16 bits.
LEVELS, LEVELS_SPREAD = (-20, -15, -12, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 12, 15, 20), 7.35
OWN_FORMS = {
    "int8": Form(
        range(-128, 128), HADAMARD_SIZE, HADAMARD_SIZE, torch.bfloat16, turned=True
    ),  # it never uses the level -128
    "int4": Form(LEVELS, HADAMARD_SIZE, HADAMARD_SIZE, torch.bfloat16, turned=True),
}
E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the values of 4-bit floats
NVFP4 = Form(E2M1, 256, 16, torch.float32, factors=True, fp8_factors=True)


def fp8_form(block: int) -> Form:
    return Form(E4M3, block, 16, torch.float32)


@dataclass(frozen=True)
class Blocks:
    """A matrix [N, C]. The depth is C, padded to whole blocks.

    A byte of a word holds a code for one of four neighbouring inputs, which make a *step*. With 8 bits a word is one
    step. Otherwise it is two: one in the bytes' low halves, then one in the high halves. A group's words are followed
    by those with its codes' fifth and sixth bits, a step after another from each byte's lowest bit.
    """

    form: Form
    inputs: int
    words: Tensor  # [depth * bits / 32, N] int32
    scales: Tensor  # [blocks, N]
    offsets: Tensor | None = None  # [blocks, N]
    factors: Tensor | None = None  # [groups, N] int8
    offset_factors: Tensor | None = None  # [groups, N] int8
    balance: Tensor | None = None  # [C] fp32, if it is turned: the weights were divided by this before the turn
    order: Tensor | None = None  # [C] int32: the input that each place of the depth stands for, if not its own

    @classmethod
    def of(cls, form: Form, codes: Tensor, order: Tensor | None = None, **parts: Tensor) -> "Blocks":
        """From codes [N, C] uint8, and the other parts as [N, blocks] or [N, groups]."""
        padded = functional.pad(codes, (0, -codes.shape[1] % form.block)) if codes.shape[1] % form.block else codes
        words = steps = padded.contiguous().view(torch.int32).unflatten(1, (-1, form.group // 4))
        if extra := form.bits % 4:
            high = (steps >> 4 & _in_each_byte(2**extra - 1)).unflatten(2, (-1, 8 // extra))
            high = functools.reduce(Tensor.bitwise_or, (high[..., i] << i * extra for i in range(8 // extra)))
            steps = steps & _in_each_byte(15)
        if form.bits < 8:
            pairs = steps.view(torch.int64)
            words = (pairs | pairs >> 28).int()
            words = torch.cat([words, high], dim=2) if extra else words
        transposed = {name: part.T.contiguous() for name, part in parts.items()}
        return cls(form, codes.shape[1], words.flatten(1).T.contiguous(), order=order, **transposed)

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[1], self.inputs

    @property
    def parts(self) -> dict[str, Tensor]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}

    def with_parts(self, parts: dict[str, Any]) -> "Blocks":
        return replace(self, **parts)

    def rows(self, chosen: slice | Tensor) -> "Blocks":
        return self._by_output(lambda name: self.parts[name][:, chosen])

    def joins(self, other: "Blocks") -> bool:
        """Whether the two could be one matrix's rows."""
        shared = [(self.parts.get(name), other.parts.get(name)) for name in ("balance", "order")]
        alike = (a is b or (a is not None and b is not None and a.equal(b)) for a, b in shared)
        return self.form == other.form and all(alike)

    def joined(self, others: Sequence["Blocks"]) -> "Blocks":
        return self._by_output(lambda name: torch.cat([one.parts[name] for one in (self, *others)], dim=1))

    def values(self) -> Tensor:
        """[N, C] fp32: the matrix that it stands for."""
        levels = torch.tensor(self.form.levels, dtype=torch.float32, device=self.words.device)[self._codes().int()]
        values = levels @ hadamard().to(levels.device) if self.form.turned else levels
        values *= self._by_group(self.scales, self.factors)
        if self.offsets is not None:
            values += self._by_group(self.offsets, self.offset_factors)
        values = values.flatten(1)[:, : self.inputs]
        values = values if self.balance is None else values * self.balance
        return values if self.order is None else values[:, self.order.argsort()]

    def _codes(self) -> Tensor:
        """[N, groups, group] uint8."""
        form, words = self.form, self.words.T.unflatten(1, (-1, self.form.words))
        if form.bits < 8:
            low, high = words[..., : form.group // 8], words[..., form.group // 8 :]
            words = torch.stack([low, low >> 4], dim=3).flatten(2) & _in_each_byte(15)
        if extra := form.bits % 4:
            shifted = torch.stack([high >> shift for shift in range(0, 8, extra)], dim=3).flatten(2)
            words |= (shifted & _in_each_byte(2**extra - 1)) << 4
        return words.contiguous().view(torch.uint8)

    def _by_group(self, by_block: Tensor, factors: Tensor | None) -> Tensor:
        each = by_block.float().repeat_interleave(self.form.block // self.form.group, dim=0)
        if factors is not None:
            each = each * (factors.view(torch.float8_e4m3fn).float() if self.form.fp8_factors else factors)
        return each.T[..., None]

    def _by_output(self, part: Callable[[str], Any]) -> "Blocks":
        return self.with_parts({name: part(name) for name in BY_OUTPUT if name in self.parts})


def _in_each_byte(bits: int) -> int:
    return bits * 0x01010101


class Calibrator(Protocol):
    """What a backend offers if its rounding gains from seeing a matrix's inputs. It works on the host."""

    def plain_backend(self) -> Any:
        """A `Backend` that does not quantise, and gives the same bits everywhere, to find those inputs with."""

    def round(self, values: Tensor, samples: Tensor) -> Blocks:
        """values [N, C], and any number of its inputs [T, C] fp32."""


@functools.cache
def hadamard() -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < HADAMARD_SIZE:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / HADAMARD_SIZE**0.5

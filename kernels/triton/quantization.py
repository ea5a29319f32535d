"""Weights on the GPU: plain rows in the GEMM's input type, or quantised `Blocks`, repacked for `dequantize.py` to read.

A quantised matrix is one buffer with its parts end to end, so a kernel takes one pointer and a constant `Layout`. The
buffer has the type of the GEMM's inputs, which is how a kernel learns that type.

Only the codes are repacked. Their words are stored as [tiles of N, tiles of K, outputs, words], so that a warp reads
one stretch of memory. Their fifth and sixth bits become a part of their own.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from latentserve.kernels.blocks import HADAMARD_SIZE, Blocks, Form
from latentserve.kernels.operands import Gate, Matrix
from latentserve.kernels.triton.runtime.launch import TYPES, Launcher
from latentserve.kernels.triton.runtime.policy import k_width

TILE_N = 16  # the outputs whose codes are stored together
TILE_K = HADAMARD_SIZE  # and the inputs
PART_ALIGNMENT = 128  # bytes
SIGN_BITS = (7, 15, 23, 31, 3, 11, 19, 27)  # of a word's eight inputs, in sign-magnitude form


@dataclass(frozen=True)
class Layout:
    """A quantised matrix's format, and the byte in its buffer at which each of its parts starts."""

    bits: int
    block: int
    group: int
    lowest_level: int
    level_table: tuple[int, ...] | None  # the levels plus 128, four to a word, if they are a table with no `magnitudes`
    magnitudes: tuple[int, ...] | None  # of the levels, four to a word, if the codes are in sign-magnitude form
    scales_pairs: bool  # whether one bf16 instruction turns two levels into weights
    fp8: bool  # whether a code is an E4M3 float
    fp8_factors: bool  # whether a factor is an E4M3 float
    scale_type: tl.dtype
    offset_type: tl.dtype | None
    k_width: int  # the neighbouring inputs that a thread gives to a tensor-core instruction
    rows: int  # of the matrix
    k_tiles: int  # that each row is stored in
    size: int  # of the buffer, in bytes
    words: int
    scales: int
    high_bits: int | None = None
    offsets: int | None = None
    factors: int | None = None
    offset_factors: int | None = None
    balance: int | None = None
    order: int | None = None

    @classmethod
    def of(cls, matrix: Blocks, launch: Launcher) -> "Layout":
        form = matrix.form
        starts: dict[str, Any] = {}
        size = 0
        parts = _repack(matrix)
        for name, part in parts.items():
            starts[name] = size
            size += part.nbytes + -part.nbytes % PART_ALIGNMENT
        level_table = None
        magnitude_table = None
        if magnitudes := _magnitudes(form):
            magnitude_table = _as_words(magnitudes)
        elif not isinstance(form.levels, range) and not form.fp8:
            level_table = _as_words([level + 128 for level in form.levels])
        has_bf16_scales_alone = form.scales == torch.bfloat16 and not (form.factors or form.offsets)
        return cls(
            bits=form.bits,
            block=form.block,
            group=form.group,
            lowest_level=int(form.levels[0]),
            level_table=level_table,
            magnitudes=magnitude_table,
            scales_pairs=bool(magnitudes) and has_bf16_scales_alone and launch.dtype == torch.bfloat16,
            fp8=form.fp8,
            fp8_factors=form.fp8_factors,
            scale_type=TYPES[form.scales],
            offset_type=TYPES[form.offsets] if form.offsets else None,
            k_width=k_width(launch.card, min(part.itemsize for part in matrix.parts.values())),
            rows=matrix.shape[0],
            k_tiles=parts["words"].shape[1],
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

    def dequantized(self) -> Matrix:
        shapes = _repack(self.template)
        matrices = []
        for buffer in self.values:
            parts = {name: _view_of_part(buffer, self.layout, name, like) for name, like in shapes.items()}
            matrices.append(_undo_repack(parts, self.template).values())
        return Matrix(torch.stack(matrices).view(self.shape), self.bias, self.gated, self.opened)


def layout_of(weight: Matrix) -> Layout | None:
    return weight.layout if isinstance(weight, QuantizedMatrix) else None


# Packing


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
    launch: Launcher,
) -> QuantizedMatrix:
    dtype = launch.dtype
    device = launch.device
    matrices = iter(matrices)
    first = next(matrices)
    template = first.with_parts({name: part.to("meta") for name, part in first.parts.items()})
    layout = Layout.of(template, launch)
    buffers = torch.empty(count or 1, layout.size // dtype.itemsize, dtype=dtype, device=device)
    for buffer, matrix in zip(buffers, chain([first], matrices), strict=True):
        for name, part in _repack(matrix.with_parts({"words": matrix.words.to(device)})).items():
            _view_of_part(buffer, layout, name, part).copy_(part)
    return QuantizedMatrix(buffers, _pack_bias(bias, device), gated, layout=layout, template=template, count=count)


def _pack_bias(bias: Tensor | None, device: torch.device) -> Tensor | None:
    return None if bias is None else bias.to(device, torch.float32).contiguous()


def _view_of_part(buffer: Tensor, layout: Layout, name: str, like: Tensor) -> Tensor:
    start = getattr(layout, name)
    return buffer.view(torch.uint8)[start : start + like.nbytes].view(like.dtype).view(like.shape)


def _as_words(table: Sequence[int]) -> tuple[int, ...]:
    return tuple(torch.tensor(table, dtype=torch.uint8).view(torch.int32).tolist())


# Repacking the codes


def _low_bits(form: Form) -> int:
    """Return the bits of a code that are not among its `high_bits`."""
    return 8 if form.bits == 8 else 4


def _repack(matrix: Blocks) -> dict[str, Tensor]:
    """Return a matrix's parts as its buffer holds them."""
    form = matrix.form
    parts = matrix.parts
    by_group = matrix.words.unflatten(0, (-1, form.words))
    low, high = by_group.tensor_split([form.group * _low_bits(form) // 32], dim=1)
    if form.bits % 4:
        parts["high_bits"] = high.flatten(0, 1)
    words = low.flatten(0, 1)
    if _magnitudes(form):
        words = _to_sign_magnitude(words, form)
    words_in_tile = TILE_K * _low_bits(form) // 32
    words = functional.pad(words, (0, -words.shape[1] % TILE_N, 0, -len(words) % words_in_tile))
    tiles = words.unflatten(1, (-1, TILE_N)).unflatten(0, (-1, words_in_tile))
    return parts | {"words": tiles.permute(2, 0, 3, 1)}


def _undo_repack(parts: dict[str, Tensor], template: Blocks) -> Blocks:
    form = template.form
    num_groups = len(template.words) // form.words
    words = parts["words"].permute(1, 3, 0, 2).flatten(2).flatten(0, 1)
    words = words[: num_groups * form.group * _low_bits(form) // 32, : template.shape[0]]
    if _magnitudes(form):
        words = _from_sign_magnitude(words, form)
    if form.bits % 4:
        by_group = [part.unflatten(0, (num_groups, -1)) for part in (words, parts["high_bits"])]
        words = torch.cat(by_group, dim=1).flatten(0, 1)
    return template.with_parts({name: parts[name] for name in template.parts} | {"words": words})


# Sign-magnitude form, for a table of levels with eight magnitudes of either sign, as in our int4 and FP4. One
# instruction then looks up a byte for each of four codes. The low three bits of a word's nibble i pick the magnitude of
# its input i, whose sign is at `SIGN_BITS[i]`.


def _magnitudes(form: Form) -> Sequence[int] | None:
    """Return the eight magnitudes of a form that is stored as signs and magnitudes, and None for any other."""
    magnitudes = sorted({level for level in form.levels if level >= 0})
    is_symmetric = set(form.levels) == {sign * magnitude for sign in (1, -1) for magnitude in magnitudes}
    return magnitudes if is_symmetric and len(magnitudes) == 8 else None


def _code_shift(position: int) -> int:
    """Return the lowest bit of the code of one of a word's eight inputs, in `Blocks`."""
    return position % 4 * 8 + position // 4 * 4


def _to_sign_magnitude(words: Tensor, form: Form) -> Tensor:
    magnitudes = _magnitudes(form) or ()
    nibbles = words.new_tensor([magnitudes.index(abs(level)) + 8 * (level < 0) for level in form.levels])
    result = torch.zeros_like(words)
    for position, sign_bit in enumerate(SIGN_BITS):
        nibble = nibbles[words >> _code_shift(position) & 15]
        result |= (nibble & 7) << 4 * position | nibble >> 3 << sign_bit
    return result


def _from_sign_magnitude(words: Tensor, form: Form) -> Tensor:
    magnitudes = _magnitudes(form) or ()
    codes = words.new_tensor([form.levels.index(sign * magnitude) for sign in (1, -1) for magnitude in magnitudes])
    result = torch.zeros_like(words)
    for position, sign_bit in enumerate(SIGN_BITS):
        result |= codes[words >> 4 * position & 7 | (words >> sign_bit & 1) << 3] << _code_shift(position)
    return result

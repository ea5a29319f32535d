"""Quantising a matrix to our own int8 or int4. Every sum has a fixed order, so any processor gives the same bytes.

int4 is calibrated by GPTQ, in QuIP's form. An error e in a row of weights costs e H e, where the Hessian H holds the
inputs' second moments. With H = U' D U, that is the sum of D[k] (e[k] + U[k, k + 1:] . e[k + 1:]) ** 2. So rounding
goes from the last input to the first, and moves each weight to cancel the errors so far. H is kept only in blocks
along its diagonal.
"""

from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

from latentserve.kernels.blocks import HADAMARD_SIZE, LEVELS, LEVELS_STD, Blocks, Form
from latentserve.kernels.cpu import elementwise
from latentserve.kernels.cpu.runtime.arguments import partition
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.hadamard import hadamard, load_group, store_group, times
from latentserve.kernels.cpu.simd.pointer import Numba, Pointer, cast, constant, floats_at, is_given, narrow, row
from latentserve.kernels.cpu.simd.small_gemm import ACCUMULATE, OVERWRITE, small_gemm
from latentserve.kernels.cpu.simd.transpose import transpose
from latentserve.kernels.cpu.simd.vector import (
    F32S,
    I32S,
    LANES,
    Vector,
    fabs,
    fma,
    if_less,
    load,
    maximum,
    rounded,
    splat,
    sqrt,
    store,
    vector,
)
from latentserve.kernels.operands import Norm

GROUP = HADAMARD_SIZE  # inputs that share a scale
BLOCK = 512  # inputs whose errors may cancel each other
STRIDE = BLOCK + LANES  # between rows of a block in scratch, and of the Hessian
SAMPLES_AT_ONCE = 64
PRIOR = 16.0  # pseudo-samples in which all inputs are alike, which steady the statistics of an expert with few tokens
DAMPING = 0.02  # the share of the Hessian's mean diagonal that is added to its diagonal. Fewer samples add more.
ROWS = 64  # the rows of the matrix that a task takes
# Calibration tries these multiples of the scale that a group's RMS suggests, and keeps the one with the least error.
SCALE_MULTIPLIERS = (1.0, 0.94, 1.06, 0.88, 1.12, 1.2)


# The calibration statistics of sample inputs. A task takes one block of the inputs.


class InputStatistics(NamedTuple):
    balance: Tensor  # [padded C], as in `Blocks`
    feedback: Tensor  # [blocks, BLOCK, STRIDE]: U, above its diagonal, which feeds rounding errors back


class HessianScratch(NamedTuple):
    samples: int  # [SAMPLES_AT_ONCE, STRIDE]
    transposed: int  # [STRIDE, SAMPLES_AT_ONCE]


class HessianArgs(NamedTuple):
    samples: Pointer
    num_samples: int
    inputs: int
    k_size: int  # the inputs, padded to whole groups
    balance: Pointer  # the kernel's outputs are `balance` and `feedback`
    feedback: Pointer
    regions: HessianScratch


@inline
def find_balance(a: HessianArgs, start: int, size: int) -> None:
    """Set each input's balance to its mean square to the power -1/4, so a large input's weights round finely."""
    for c in range(start, start + size, LANES):
        squares = splat(PRIOR)
        for t in range(a.num_samples):
            x = load(row(a.samples, t) + c, a.inputs - c)
            squares = fma(x, x, squares)
        store(a.balance + c, sqrt(sqrt((a.num_samples + PRIOR) / squares)))


@inline
def accumulate_hessian(a: HessianArgs, start: int, size: int, hessian: Pointer, scratch: Pointer) -> None:
    """Add X' X to a block of the Hessian, where X is the samples as the GEMM sees them: balanced and transformed."""
    staged = scratch + a.regions.samples
    transposed = scratch + a.regions.transposed
    for first in range(0, a.num_samples, SAMPLES_AT_ONCE):
        count = min(SAMPLES_AT_ONCE, a.num_samples - first)
        for t in range(count):
            for c in range(start, start + size, GROUP):
                x = times(load_group(row(a.samples, first + t) + c, a.inputs - c), load_group(a.balance + c, GROUP))
                store_group(staged + (t * STRIDE + c - start), hadamard(x))
        for t in range(0, count, LANES):
            transpose(staged + t * STRIDE, STRIDE, size, transposed + t, SAMPLES_AT_ONCE)
        left = transposed, SAMPLES_AT_ONCE
        small_gemm(left, (staged, STRIDE), (hessian, STRIDE), size, count, size, staged, ACCUMULATE)


@inline
def factorize(hessian: Pointer, size: int) -> None:
    """Turn H into U in place, by Gaussian elimination."""
    for k in range(size):
        pivot = hessian + k * STRIDE
        inverse = np.float32(1) / pivot[k]
        for i in range(k + 1, size):
            target = hessian + i * STRIDE
            factor = -pivot[i] * inverse
            for j in range(i // LANES * LANES, size, LANES):
                store(target + j, fma(load(pivot + j), factor, load(target + j)))
        for j in range(k // LANES * LANES, size, LANES):
            store(pivot + j, load(pivot + j) * inverse)


def hessian_kernel(a: HessianArgs, block: int, scratch: int) -> None:
    start = block * BLOCK
    size = min(BLOCK, a.k_size - start)
    hessian = row(a.feedback, block)
    find_balance(a, start, size)
    accumulate_hessian(a, start, size, hessian, floats_at(scratch))
    trace = 0.0
    for k in range(size):
        trace += hessian[k * STRIDE + k]
    for k in range(size):
        hessian[k * STRIDE + k] += (trace / size + 1e-6) * (DAMPING + size / (8 * a.num_samples + PRIOR))
    factorize(hessian, size)


def input_statistics(launch: Launcher, samples: Tensor) -> InputStatistics:
    """Summarise samples [T, C]. Each is normed first, or the few tokens with huge activations would decide it all."""
    num_samples, inputs = samples.shape
    normed = torch.empty(num_samples, inputs)
    elementwise.norm(launch, samples, Norm(torch.ones(inputs), 1e-30), normed)
    normed.nan_to_num_(0, 0, 0)

    k_size = inputs + -inputs % GROUP
    num_blocks = -(-inputs // BLOCK)
    found = InputStatistics(torch.empty(k_size), torch.zeros(num_blocks, BLOCK, STRIDE))
    regions, scratch = partition(HessianScratch(samples=SAMPLES_AT_ONCE * STRIDE, transposed=STRIDE * SAMPLES_AT_ONCE))
    arguments = HessianArgs(normed, num_samples, inputs, k_size, found.balance, found.feedback, regions)
    launch(hessian_kernel, num_blocks, arguments, scratch)
    return found


# Quantising. A task takes ROWS rows over one block of the inputs. It transposes them, so that a lane works on a row.


class QuantizeScratch(NamedTuple):
    staged: int  # [LANES, STRIDE]: some rows, before they are transposed
    weights: int  # [STRIDE, ROWS]. For int4, each group is replaced by its rounding errors.
    adjusted: int  # [GROUP, ROWS]: the values that a group should round to, and then its codes


class QuantizeArgs(NamedTuple):
    values: Pointer
    inverse_balance: Pointer
    feedback: Pointer  # given when calibrating
    bits: int
    outputs: int
    inputs: int
    k_size: int
    row_tiles: int
    words: Pointer  # the kernel's outputs are `words` and `scales`, as in `Blocks`
    scales: Pointer
    regions: QuantizeScratch


@intrinsic
def word_of(_: Numba, a: Numba, b: Numba, c: Numba, d: Numba) -> Numba:
    """Round four vectors to int8, and pack each lane's four bytes into a word. The words are typed as fp32."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        word = I32S(None)
        for index, value in enumerate(args):
            byte = builder.zext(narrow(builder, value, "int8"), I32S)
            word = builder.or_(word, builder.shl(byte, constant(byte, 8 * index)))
        return builder.bitcast(word, F32S)

    return vector(a, b, c, d), emit


@inline
def inverse_of(scale: Vector) -> Vector:
    return if_less(0, scale, 1 / scale, 0)


@inline
def quantize_int8(a: QuantizeArgs, weights: Pointer, words: Pointer, count: int) -> Vector:
    """Quantise one group of inputs for up to LANES rows, of which `count` are real. Returns each row's scale."""
    absmax = fabs(load(weights))
    for k in range(1, GROUP):
        absmax = maximum(absmax, fabs(load(weights + k * ROWS)))
    scale = rounded(absmax * ((1 + 2**-8) / 127), a.scales)  # so that its own rounding cannot push a weight past 127
    inverse = inverse_of(scale)
    for k in range(0, GROUP, 4):
        w = weights + k * ROWS
        word = word_of(
            load(w) * inverse, load(w + ROWS) * inverse, load(w + 2 * ROWS) * inverse, load(w + 3 * ROWS) * inverse
        )
        store(row(words, k // 4), word, count)
    return scale


@inline
def nearest_level(x: Vector) -> tuple[Vector, Vector]:
    """Return the nearest of int4's levels, as its code and as its value."""
    magnitude = fabs(x)
    code = splat(8)
    level = splat(LEVELS[8])
    for i in range(9, 16):
        edge = (LEVELS[i - 1] + LEVELS[i]) / 2
        code = if_less(edge, magnitude, i, code)
        level = if_less(edge, magnitude, LEVELS[i], level)
    return if_less(x, 0, 15 - code, code), if_less(x, 0, 0 - level, level)


@inline
def fit_scale(a: QuantizeArgs, weights: Pointer, adjusted: Pointer) -> Vector:
    """Choose int4's scale. A group of zeros keeps a scale of zero, whatever errors it might have cancelled."""
    squares = splat(0)
    abs_sum = splat(0)
    for k in range(0, GROUP * ROWS, ROWS):
        squares = fma(load(adjusted + k), load(adjusted + k), squares)
        abs_sum += fabs(load(weights + k))
    suggested = if_less(abs_sum, 1e-37, 0, sqrt(squares / GROUP) / LEVELS_STD)
    best = rounded(suggested, a.scales)
    if not is_given(a.feedback):
        return best
    least_error = splat(3e38)
    for candidate in range(len(SCALE_MULTIPLIERS)):
        scale = rounded(suggested * SCALE_MULTIPLIERS[candidate], a.scales)
        inverse = inverse_of(scale)
        error = splat(0)
        for k in range(0, GROUP * ROWS, ROWS):
            difference = load(adjusted + k) - nearest_level(load(adjusted + k) * inverse)[1] * scale
            error = fma(difference, difference, error)
        best = if_less(error, least_error, scale, best)
        least_error = if_less(error, least_error, error, least_error)
    return best


@inline
def two_nibbles(codes: Pointer) -> Vector:
    """Join a code with the one four inputs later, as the value of a byte."""
    return fma(load(codes + 4 * ROWS), 16, load(codes))


@inline
def quantize_int4(
    a: QuantizeArgs, weights: Pointer, adjusted: Pointer, feedback: Pointer, words: Pointer, count: int
) -> Vector:
    """Quantise one group of inputs for up to LANES rows, and leave its errors in `weights`. Returns each row's scale.

    When calibrating, `adjusted` arrives holding GPTQ's corrections for the errors of the groups rounded so far.
    """
    for k in range(0, GROUP * ROWS, ROWS):
        store(adjusted + k, load(weights + k) + load(adjusted + k) if is_given(a.feedback) else load(weights + k))
    scale = fit_scale(a, weights, adjusted)
    inverse = inverse_of(scale)
    for k in range(GROUP - 1, -1, -1):
        code, level = nearest_level(load(adjusted + k * ROWS) * inverse)
        error = load(weights + k * ROWS) - level * scale
        store(weights + k * ROWS, error)
        store(adjusted + k * ROWS, code)
        if is_given(a.feedback):
            for i in range(k):
                store(adjusted + i * ROWS, fma(error, feedback[i * STRIDE + k], load(adjusted + i * ROWS)))
    for k in range(0, GROUP, 8):
        at = adjusted + k * ROWS
        word = word_of(two_nibbles(at), two_nibbles(at + ROWS), two_nibbles(at + 2 * ROWS), two_nibbles(at + 3 * ROWS))
        store(row(words, k // 8), word, count)
    return scale


@inline
def stage_weights(a: QuantizeArgs, first_row: int, start: int, size: int, staged: Pointer, weights: Pointer) -> None:
    """Balance, transform and transpose a task's rows into `weights`. Past the matrix's end, its last row stands in."""
    for j in range(0, ROWS, LANES):
        for i in range(LANES):
            source = row(a.values, min(first_row + j + i, a.outputs - 1))
            for c in range(start, start + size, GROUP):
                group = times(load_group(source + c, a.inputs - c), load_group(a.inverse_balance + c, GROUP))
                store_group(staged + (i * STRIDE + c - start), hadamard(group))
        transpose(staged, STRIDE, size, weights + j, ROWS)


def quantize_kernel(a: QuantizeArgs, task: int, address: int) -> None:
    block = task // a.row_tiles
    first_row = task % a.row_tiles * ROWS
    start = block * BLOCK
    size = min(BLOCK, a.k_size - start)
    scratch = floats_at(address)
    weights = scratch + a.regions.weights
    adjusted = scratch + a.regions.adjusted
    stage_weights(a, first_row, start, size, scratch + a.regions.staged, weights)
    for k in range(size - GROUP, -1, -GROUP):
        group = (start + k) // GROUP
        feedback = row(a.feedback, block, k) + k
        if is_given(a.feedback):
            errors = weights + (k + GROUP) * ROWS, ROWS
            small_gemm(
                (feedback + GROUP, STRIDE), errors, (adjusted, ROWS), GROUP, size - k - GROUP, ROWS, adjusted, OVERWRITE
            )
        for j in range(0, min(ROWS, a.outputs - first_row), LANES):
            count = a.outputs - first_row - j
            words = row(cast(a.words, "float32"), group * GROUP * a.bits // 32) + (first_row + j)
            if a.bits == 8:
                scale = quantize_int8(a, weights + (k * ROWS + j), words, count)
            else:
                scale = quantize_int4(a, weights + (k * ROWS + j), adjusted + j, feedback, words, count)
            store(row(a.scales, group) + (first_row + j), scale, count)


def quantize(launch: Launcher, values: Tensor, form: Form, statistics: InputStatistics | None = None) -> Blocks:
    """Quantise values [N, C] to one of our own forms. Only int4 takes `statistics`."""
    outputs, inputs = values.shape
    k_size = inputs + -inputs % GROUP
    balance = statistics.balance if statistics else torch.ones(k_size)
    words = torch.empty(k_size * form.bits // 32, outputs, dtype=torch.int32)
    scales = torch.empty(k_size // GROUP, outputs, dtype=torch.bfloat16)
    regions, scratch = partition(QuantizeScratch(staged=LANES * STRIDE, weights=STRIDE * ROWS, adjusted=GROUP * ROWS))
    arguments = QuantizeArgs(
        values=(values if values.itemsize == 2 else values.float()).contiguous(),
        inverse_balance=torch.ones(k_size) / balance,
        feedback=statistics.feedback if statistics else None,
        bits=form.bits,
        outputs=outputs,
        inputs=inputs,
        k_size=k_size,
        row_tiles=-(-outputs // ROWS),
        words=words,
        scales=scales,
        regions=regions,
    )
    launch(quantize_kernel, arguments.row_tiles * -(-k_size // BLOCK), arguments, scratch)
    if form.bits == 8:
        words.view(torch.uint8).add_(128)  # from a level to its code
    return Blocks(form, inputs, words, scales, balance=balance[:inputs].clone())

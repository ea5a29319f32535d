"""Rounding a matrix to int8 or to 4 bits. Every sum has a fixed order, so the bytes are the same on any processor.

A task takes 64 rows over one block of the depth. It turns them and transposes them, so that a lane works on a row.
"""

import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

from latentserve.kernels.blocks import HADAMARD_SIZE, LEVELS, LEVELS_STD, Blocks, Form
from latentserve.kernels.cpu.products.groups import load_group, store_group, times, turn
from latentserve.kernels.cpu.products.moments import BLOCK, STRIDE, Moments
from latentserve.kernels.cpu.runtime.jit import Absent, Arguments, Regions, floats, inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Numba, Pointer, cast, constant, given, narrow, row
from latentserve.kernels.cpu.simd.small_product import FRESH, multiply
from latentserve.kernels.cpu.simd.transpose import transpose
from latentserve.kernels.cpu.simd.vector import (
    F32S,
    I32S,
    LANES,
    Vector,
    fma,
    if_less,
    load,
    magnitude,
    maximum,
    root,
    rounded,
    splat,
    store,
    vector,
)

ROWS = 64
STRETCHES = (1.0, 0.94, 1.06, 0.88, 1.12, 1.2)  # of the scale that a group's spread suggests, tried when calibrating


@intrinsic
def word_of(_: Numba, a: Numba, b: Numba, c: Numba, d: Numba) -> Numba:
    """Four values, rounded to bytes, as the bits of each lane."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        word = I32S(None)
        for place, value in enumerate(args):
            byte = builder.zext(narrow(builder, value, "int8"), I32S)
            word = builder.or_(word, builder.shl(byte, constant(byte, 8 * place)))
        return builder.bitcast(word, F32S)

    return vector(a, b, c, d), emit


@inline
def inverse_of(scale: Vector) -> Vector:
    return if_less(0, scale, 1 / scale, 0)


@inline
def nearest(steps: Vector) -> tuple[Vector, Vector]:
    """The 4-bit code, and the level that it stands for."""
    size, code, level = magnitude(steps), splat(8), splat(LEVELS[8])
    for i in range(9, 16):
        edge = (LEVELS[i - 1] + LEVELS[i]) / 2
        code, level = if_less(edge, size, i, code), if_less(edge, size, LEVELS[i], level)
    return if_less(steps, 0, 15 - code, code), if_less(steps, 0, 0 - level, level)


@inline
def round_to_int8(a: Arguments, weights: Pointer, words: Pointer, count: int) -> Vector:
    """One group of a vector of rows. Returns its scales."""
    peak = magnitude(load(weights))
    for k in range(1, HADAMARD_SIZE):
        peak = maximum(peak, magnitude(load(weights + k * ROWS)))
    scale = rounded(peak * ((1 + 2**-8) / 127), a.scales)  # so that its own rounding cannot push a weight past 127
    by = inverse_of(scale)
    for k in range(0, HADAMARD_SIZE, 4):
        w = weights + k * ROWS
        word = word_of(load(w) * by, load(w + ROWS) * by, load(w + 2 * ROWS) * by, load(w + 3 * ROWS) * by)
        store(row(words, k // 4), word, count)
    return scale


@inline
def fit_scale(a: Arguments, weights: Pointer, aims: Pointer) -> Vector:
    """A group of zeros keeps a scale of zero, whatever errors it might have cancelled."""
    squares, own = splat(0), splat(0)
    for k in range(0, HADAMARD_SIZE * ROWS, ROWS):
        squares, own = fma(load(aims + k), load(aims + k), squares), own + magnitude(load(weights + k))
    spread = if_less(own, 1e-37, 0, root(squares / HADAMARD_SIZE) / LEVELS_STD)
    best, least = rounded(spread, a.scales), splat(3e38)
    for stretch in range(len(STRETCHES) if given(a.feedback) else 0):
        scale, error = rounded(spread * STRETCHES[stretch], a.scales), splat(0)
        by = inverse_of(scale)
        for k in range(0, HADAMARD_SIZE * ROWS, ROWS):
            miss = load(aims + k) - nearest(load(aims + k) * by)[1] * scale
            error = fma(miss, miss, error)
        best, least = if_less(error, least, scale, best), if_less(error, least, error, least)
    return best


@inline
def round_to_int4(
    a: Arguments, weights: Pointer, aims: Pointer, feedback: Pointer, words: Pointer, count: int
) -> Vector:
    """As `round_to_int8`. `aims` come as what earlier groups' errors ask for. `weights` become their own errors."""
    for k in range(0, HADAMARD_SIZE * ROWS, ROWS):
        store(aims + k, load(weights + k) + load(aims + k) if given(a.feedback) else load(weights + k))
    scale = fit_scale(a, weights, aims)
    by = inverse_of(scale)
    for k in range(HADAMARD_SIZE - 1, -1, -1):
        code, level = nearest(load(aims + k * ROWS) * by)
        error = load(weights + k * ROWS) - level * scale
        store(weights + k * ROWS, error)
        store(aims + k * ROWS, code)
        for i in range(k if given(a.feedback) else 0):
            store(aims + i * ROWS, fma(error, feedback[i * STRIDE + k], load(aims + i * ROWS)))
    for k in range(0, HADAMARD_SIZE, 8):
        codes = aims + k * ROWS
        word = word_of(pair(codes), pair(codes + ROWS), pair(codes + 2 * ROWS), pair(codes + 3 * ROWS))
        store(row(words, k // 8), word, count)
    return scale


@inline
def pair(codes: Pointer) -> Vector:
    return fma(load(codes + 4 * ROWS), 16, load(codes))


@inline
def turn_rows(a: Arguments, first: int, start: int, depth: int, staged: Pointer, weights: Pointer) -> None:
    for j in range(0, ROWS, LANES):
        for i in range(LANES):
            source = row(a.values, min(first + j + i, a.outputs - 1))
            for c in range(start, start + depth, HADAMARD_SIZE):
                group = times(load_group(source + c, a.inputs - c), load_group(a.inverse_balance + c, HADAMARD_SIZE))
                store_group(staged + (i * STRIDE + c - start), turn(group))
        transpose(staged, STRIDE, depth, weights + j, ROWS)


def round_kernel(a: Arguments, task: int, address: int) -> None:
    block, first, scratch = task // a.row_tiles, task % a.row_tiles * ROWS, floats(address)
    start, weights, aims = block * BLOCK, scratch + a.weights_at, scratch + a.aims_at
    depth = min(BLOCK, a.depth - start)
    turn_rows(a, first, start, depth, scratch + a.staged_at, weights)
    for k in range(depth - HADAMARD_SIZE, -1, -HADAMARD_SIZE):
        feedback, group = row(a.feedback, block, k) + k, (start + k) // HADAMARD_SIZE
        if given(a.feedback):
            errors = weights + (k + HADAMARD_SIZE) * ROWS, ROWS
            multiply(
                (feedback + HADAMARD_SIZE, STRIDE),
                errors,
                (aims, ROWS),
                HADAMARD_SIZE,
                depth - k - HADAMARD_SIZE,
                ROWS,
                aims,
                FRESH,
            )
        for j in range(0, min(ROWS, a.outputs - first), LANES):
            own, count = weights + (k * ROWS + j), a.outputs - first - j
            words = row(cast(a.words, "float32"), group * HADAMARD_SIZE * a.bits // 32) + (first + j)
            if a.bits == 8:
                scale = round_to_int8(a, own, words, count)
            else:
                scale = round_to_int4(a, own, aims + j, feedback, words, count)
            store(row(a.scales, group) + (first + j), scale, count)


def round_matrix(launch: Launcher, values: Tensor, form: Form, moments: Moments | None = None) -> Blocks:
    """values [N, C], to one of our own forms. Only 4 bits take `moments`."""
    (outputs, inputs), bits = values.shape, form.bits
    depth, row_tiles = inputs + -inputs % HADAMARD_SIZE, -(-outputs // ROWS)
    balance = moments.balance if moments else torch.ones(depth)
    words = torch.empty(depth * bits // 32, outputs, dtype=torch.int32)
    scales = torch.empty(depth // HADAMARD_SIZE, outputs, dtype=torch.bfloat16)
    scratch = Regions(staged=LANES * STRIDE, weights=STRIDE * ROWS, aims=HADAMARD_SIZE * ROWS)
    launch(
        round_kernel,
        row_tiles * -(-depth // BLOCK),
        scratch.size,
        **scratch.starts,
        values=(values if values.itemsize == 2 else values.float()).contiguous(),
        inverse_balance=torch.ones(depth) / balance,
        feedback=moments.feedback if moments else Absent(),
        words=words,
        scales=scales,
        bits=bits,
        outputs=outputs,
        inputs=inputs,
        depth=depth,
        row_tiles=row_tiles,
    )
    if bits == 8:
        words.view(torch.uint8).add_(128)  # from a level to its code
    return Blocks(form, inputs, words, scales, balance=balance[:inputs].clone())

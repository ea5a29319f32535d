"""The short convolution and the gated delta rule.

Prompts and single tokens run the same recurrence, a token at a time, so a state's bits do not depend on how its tokens
were cut into steps. A task takes one sequence, and some channels or one head.
"""

import math

import numpy as np
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.cpu.elementwise import logistic
from latentserve.kernels.cpu.runtime.jit import Arguments, Regions, floats, inline, optional
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Pointer, copy, given, prefetch_stream, row
from latentserve.kernels.cpu.simd.vector import LANES, Vector, exp, fma, load, magnitude, maximum, splat, store, total
from latentserve.kernels.operands import STRIP, TAPS, UNIT_EPS, Decay
from latentserve.kernels.state_indices import NONE, READ, WRITES, ZEROS

CHANNELS = 512  # in a task of the convolution
BLOCK = 8  # tokens whose factors stay in the L1 cache while each strip of a state takes them
QUERY, KEY, KEPT, PROBE = range(4)  # a token's factors for each row. The probe is the key times what is kept.


@inline
def first_run(a: Arguments, sequence: int, head: int, first: int, count: int) -> int:
    """The sequence's first token that reads a state. So many of the results before it are made zeros."""
    token = a.cu_seqlens_q[sequence]
    while token < a.cu_seqlens_q[sequence + 1] and row(a.moves, token)[READ] == NONE:
        for c in range(0, count, LANES):
            store(row(a.out, token, head) + (first + c), splat(0), count - c)
        token += 1
    return token


def convolve_kernel(a: Arguments, task: int, scratch: int) -> None:
    sequence, first, earlier = task // a.parts, task % a.parts * CHANNELS, floats(scratch)
    count = min(CHANNELS, a.width - first)
    for token in range(first_run(a, sequence, 0, first, count), a.cu_seqlens_q[sequence + 1]):
        move = row(a.moves, token)
        for tap in range(TAPS - 1 if move[READ] != NONE else 0):
            for c in range(0, count, LANES):
                stored = (
                    splat(0) if move[READ] == ZEROS else load(row(a.states, move[READ], tap) + (first + c), count - c)
                )
                store(earlier + (tap * CHANNELS + c), stored)
        for c in range(0, count, LANES):
            y, left = load(a.bias + (first + c), count - c) if given(a.bias) else splat(0), count - c
            for tap in range(TAPS):
                x = (
                    load(earlier + (tap * CHANNELS + c))
                    if tap < TAPS - 1
                    else load(row(a.x, token) + (first + c), left)
                )
                y = fma(x, load(row(a.taps, tap) + (first + c), left), y)
                if tap:
                    store(earlier + ((tap - 1) * CHANNELS + c), x)
            store(row(a.out, token) + (first + c), y * logistic(y) if a.silu else y, left)
        for write in WRITES:
            for tap in range(TAPS - 1 if move[write] != NONE else 0):
                copy(earlier + tap * CHANNELS, row(a.states, move[write], tap) + first, count)


def convolve(
    launch: Launcher,
    x: Tensor,
    taps: Tensor,
    states: Tensor,
    batch: Batch,
    bias: Tensor | None,
    silu: bool,
    out: Tensor,
) -> Tensor:
    parts = -(-x.shape[1] // CHANNELS)
    operands = {"x": x, "taps": taps, "bias": optional(bias), "states": states, "out": out, "silu": silu}
    places = {"cu_seqlens_q": batch.cu_seqlens_q, "moves": batch.moves, "width": x.shape[1], "parts": parts}
    launch(convolve_kernel, len(batch.q_lens) * parts, TAPS * CHANNELS, **operands, **places)
    return out


@inline
def softplus(x: Vector) -> Vector:
    """By the series of ln(1 + u) in z = u / (2 + u), which is at most a third."""
    u = exp(0 - magnitude(x))
    z, series = u / (u + 2), splat(0)
    for odd in range(15, 0, -2):
        series = fma(series, z * z, np.float32(2) / np.float32(odd))
    return fma(series, z, maximum(x, 0))


@inline
def at_unit_length(x: Pointer, width: int, factor: float, out: Pointer) -> None:
    squares = splat(0)
    for c in range(0, width, LANES):
        squares = fma(load(x + c, width - c), load(x + c, width - c), squares)
    for c in range(0, width, LANES):
        store(out + c, load(x + c, width - c) * np.float32(factor / math.sqrt(total(squares) + UNIT_EPS)))


@inline
def stage_factors(a: Arguments, token: int, head: int, factors: Pointer) -> None:
    at_unit_length(row(a.q, token, head // a.each), a.depth, a.scale, factors + QUERY * a.pitch)
    at_unit_length(row(a.k, token, head // a.each), a.depth, np.float32(1), factors + KEY * a.pitch)
    forget, bias, kept = row(a.forget, token, head), row(a.bias, head), splat(0)
    for c in range(0, a.depth, LANES):
        if a.by_row or c == 0:
            x = load(forget + c, a.depth - c) + load(bias + c, a.depth - c) if a.by_row else splat(forget[0]) + bias[0]
            kept = exp(softplus(x) * -a.rates[head])
        store(factors + (KEPT * a.pitch + c), kept)
        store(factors + (PROBE * a.pitch + c), kept * load(factors + (KEY * a.pitch + c)))


@inline
def run_strip(a: Arguments, tokens: tuple[int, int], head: int, column: int, state: Pointer, scratch: Pointer) -> None:
    """`state` is the strip before these tokens. The pass that adds one token also finds what the next one recalls."""
    at, size, recalled = column * a.depth, STRIP * a.depth, splat(0)
    factors, working = scratch + a.factors_at, scratch + (a.working_at + at)
    for i in range(a.depth):
        prefetch_stream(state, size + i * STRIP)
        recalled = fma(load(state + i * STRIP), factors[PROBE * a.pitch + i], recalled)
    for token in range(*tokens):
        move, result, following = row(a.moves, token), splat(0), factors + 4 * a.pitch * (token + 1 < tokens[1])
        news = load(row(a.v, token, head) + column, a.width - column) - recalled
        news, recalled = news * logistic(splat(row(a.write, token)[head])), splat(0)
        target = working if move[WRITES[0]] == NONE else row(a.states, move[WRITES[0]], head) + at
        for i in range(a.depth):
            own = fma(news, factors[KEY * a.pitch + i], load(state + i * STRIP) * factors[KEPT * a.pitch + i])
            store(target + i * STRIP, own)
            result = fma(own, factors[QUERY * a.pitch + i], result)
            recalled = fma(own, following[PROBE * a.pitch + i], recalled)
        store(row(a.out, token, head) + column, result, a.width - column)
        if move[WRITES[1]] != NONE:
            copy(target, row(a.states, move[WRITES[1]], head) + at, size)
        state, factors = target, following


def delta_rule_kernel(a: Arguments, task: int, address: int) -> None:
    (sequence, head), scratch = divmod(task, a.heads), floats(address)
    first, end, working = first_run(a, sequence, head, 0, a.width), a.cu_seqlens_q[sequence + 1], scratch + a.working_at
    while first < end:
        last, slot = first + 1, row(a.moves, first)[READ]
        while last < min(end, first + BLOCK) and row(a.moves, last)[READ] == NONE:
            last += 1
        for token in range(first, last):
            stage_factors(a, token, head, scratch + (a.factors_at + (token - first) * 4 * a.pitch))
        for i in range(0, a.state_size if slot == ZEROS else 0, LANES):
            store(working + i, splat(0))
        slot = row(a.moves, first - 1)[WRITES[0]] if slot == NONE else slot
        state = row(a.states, slot, head) if slot >= 0 else working
        for column in range(0, a.width, STRIP):
            run_strip(a, (first, last), head, column, state + column * a.depth, scratch)
        first = last


def delta_rule(
    launch: Launcher,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forget: Tensor,
    write: Tensor,
    decay: Decay,
    states: Tensor,
    batch: Batch,
    out: Tensor,
) -> Tensor:
    (_, heads, width), depth = v.shape, q.shape[2]
    pitch, state_size = depth + -depth % LANES, math.prod(states.shape[2:])
    scratch = Regions(factors=BLOCK * 4 * pitch, working=state_size)
    operands = {"q": q, "k": k, "v": v, "forget": forget, "write": write, "states": states, "out": out, **vars(decay)}
    operands |= {"cu_seqlens_q": batch.cu_seqlens_q, "moves": batch.moves, "by_row": forget.shape[2] > 1}
    sizes = {"heads": heads, "each": heads // q.shape[1], "depth": depth, "width": width, "pitch": pitch}
    sizes |= {"state_size": state_size, **scratch.starts}
    launch(delta_rule_kernel, len(batch.q_lens) * heads, scratch.size, scale=1 / math.sqrt(depth), **operands, **sizes)
    return out

"""Logprobs and sampling. A task takes one row of logits, from its logit bias to its draw.

A token's *mass* is its unnormalised probability as an integer, so that sums are exact in any order.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from latentserve.kernels.cpu.runtime.arguments import partition
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, floats_at, row
from latentserve.kernels.cpu.simd.vector import LANES, exp, lane, load, maximum, reduce_add, reduce_max, splat, store
from latentserve.kernels.cpu.topk import BINS, Cutoff, find_cutoff, is_kept, shortlist
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import MASS_UNIT, POINT_UNIT, LogProbs, Places, Samplers
from latentserve.kernels.ops import Ops

SUM_BLOCK = 1024  # a long sum is taken in blocks, so that small terms are not lost against a large total
DRAW_BLOCK = 256  # the tokens whose masses are computed at once, or that a search skips at once

# A token's tally for the penalties: its lowest bit says that it is in the prompt, and the rest count it in the output.
IN_PROMPT = 1
IN_OUTPUT = 2


@inline
def log(x: float) -> float:
    """Return the logarithm of a softmax's sum, which is 1 or more, or NaN. libm's bits vary by processor."""
    halvings = 0
    while 1.4 < x < np.inf:
        x = x / 2
        halvings += 1
    ratio = (x - 1) / (x + 1)
    series = 0.0
    for odd in range(19, 0, -2):
        series = series * (ratio * ratio) + 1 / odd
    return 2 * ratio * series + halvings * 0.6931471805599453


class LogSoftmaxArgs(NamedTuple):
    logits: Pointer
    out: Pointer
    best: Pointer
    best_values: Pointer
    width: int


def log_softmax_kernel(a: LogSoftmaxArgs, token: int, scratch: int) -> None:
    logits = row(a.logits, token)
    out = row(a.out, token)
    width = a.width

    row_max = np.float32(-np.inf)
    best = 0
    for block in range(0, width, SUM_BLOCK):
        maxima = splat(-np.inf)
        for c in range(block, min(block + SUM_BLOCK, width), LANES):
            maxima = maximum(maxima, load(logits + c, width - c, -np.inf))
        for j in range(LANES):
            if lane(maxima, j) > row_max:
                row_max = lane(maxima, j)
                best = block
    while best < width - 1 and logits[best] < row_max:
        best += 1
    a.best[token] = best

    row_sum = 0.0
    for block in range(0, width, SUM_BLOCK):
        sums = splat(0)
        for c in range(block, min(block + SUM_BLOCK, width), LANES):
            sums += exp(load(logits + c, width - c, -np.inf) - row_max)
        row_sum += reduce_add(sums)
    log_sum = np.float32(log(row_sum))
    for c in range(0, width, LANES):
        store(out + c, load(logits + c, width - c) - row_max - log_sum, width - c)
    a.best_values[token] = out[best]


@implements(Ops.log_softmax)
def log_softmax(launch: Launcher, logits: Tensor, out: LogProbs) -> None:
    num_rows, width = logits.shape
    launch(log_softmax_kernel, num_rows, LogSoftmaxArgs(logits, out.values, out.best, out.best_values, width))


class SampleScratch(NamedTuple):
    candidates: int  # int32 token ids. Before that it holds the penalties' tallies, and a block of fp32 masses.
    masses: int  # int64
    bins: int  # int64


class SampleArgs(NamedTuple):
    logits: Pointer
    logprobs: Pointer
    best: Pointer
    best_values: Pointer
    samplers: Samplers
    places: Places
    out: Pointer
    width: int
    max_alternatives: int
    regions: SampleScratch


@inline
def apply_penalties(samplers: Samplers, req_index: int, length: int, logits: Pointer, tallies: Pointer) -> None:
    """Penalise each distinct token of the first `length` in the history, once."""
    history = row(samplers.history, req_index)
    repetition = samplers.repetition_penalty[req_index]
    for i in range(length):
        tallies[history[i]] = 0
    for i in range(length):
        tallies[history[i]] = IN_PROMPT if i < samplers.prompt_length[req_index] else tallies[history[i]] + IN_OUTPUT
    for i in range(length):
        token = history[i]
        if tallies[token]:
            value = logits[token] / repetition if logits[token] > 0 else logits[token] * repetition
            count = tallies[token] >> 1
            if count:
                frequency_penalty = np.float32(samplers.frequency_penalty[req_index]) * np.float32(count)
                value -= np.float32(samplers.presence_penalty[req_index]) + frequency_penalty
            logits[token] = value
            tallies[token] = 0


@inline
def process_logits(a: SampleArgs, r: int, logits: Pointer, scratch: Pointer) -> None:
    """Apply the logit bias, the penalties and the grammar's bitmask to row `r`, in place."""
    req_index = int(a.places.seat[r])
    if a.samplers.biased[req_index]:
        bias = row(a.samplers.bias, req_index)
        for c in range(0, a.width, LANES):
            store(logits + c, load(logits + c, a.width - c) + load(bias + c, a.width - c), a.width - c)
    if a.samplers.penalised[req_index]:
        tallies = cast(scratch + a.regions.candidates, "int32")
        apply_penalties(a.samplers, req_index, int(a.places.length[r]), logits, tallies)
    if a.places.grammar[r] >= 0:
        allowed = row(a.places.allowed, a.places.grammar[r])
        for c in range(0, a.width, 32):
            bits = allowed[c >> 5]
            for i in range(min(32, a.width - c)):
                logits[c + i] = logits[c + i] if bits >> i & 1 else np.float32(-np.inf)


@inline
def max_of(logits: Pointer, width: int) -> float:
    maxima = splat(-np.inf)
    for c in range(0, width, LANES):
        maxima = maximum(maxima, load(logits + c, width - c, -np.inf))
    return lane(reduce_max(maxima), 0)


@inline
def cutoff_at(a: SampleArgs, values: Pointer, row_max: float, by_mass: bool, wanted: int, scratch: Pointer) -> Cutoff:
    """Find the top-k cutoff that keeps `wanted` tokens or, if `by_mass`, the top-p cutoff that keeps that much mass."""
    masses = cast(scratch + a.regions.masses, "int64")
    candidates = cast(scratch + a.regions.candidates, "int32")
    bins = cast(scratch + a.regions.bins, "int64")
    count, wanted = shortlist(values, a.width, row_max, masses, by_mass, max(wanted, 1), candidates, bins)
    return find_cutoff(values, count, masses, by_mass, wanted, candidates, bins)


@inline
def truncate(logits: Pointer, masses: Pointer, width: int, cutoff: Cutoff, min_mass: int) -> int:
    """Zero the masses of tokens past the cutoff, and those under `min_mass`. Returns the total of the rest."""
    total = 0
    for i in range(width):
        mass = masses[i] * (is_kept(logits, i, cutoff) & (masses[i] >= min_mass))
        masses[i] = mass
        total += mass
    return total


@inline
def token_at(masses: Pointer, width: int, point: int) -> int:
    """Return the token in which `point` falls, when the masses are laid end to end."""
    token = 0
    while token + DRAW_BLOCK < width:
        block_mass = 0
        for i in range(DRAW_BLOCK):
            block_mass += masses[token + i]
        if block_mass > point:
            break
        point -= block_mass
        token += DRAW_BLOCK
    while masses[token] <= point:
        point -= masses[token]
        token += 1
    return token


@inline
def draw(a: SampleArgs, r: int, logits: Pointer, row_max: float, scratch: Pointer) -> int:
    """Apply the temperature, top-k, top-p and min-p, and draw a token."""
    req_index = a.places.seat[r]
    width = a.width
    temperature = a.samplers.temperature[req_index]
    unrounded = scratch + a.regions.candidates
    masses = cast(scratch + a.regions.masses, "int64")
    total = 0
    for first in range(0, width, DRAW_BLOCK):
        size = min(DRAW_BLOCK, width - first)
        for c in range(0, size, LANES):
            store(unrounded + c, exp((load(logits + (first + c), size - c) - row_max) / temperature) * MASS_UNIT)
        for i in range(size):
            mass = int(unrounded[i])
            masses[first + i] = mass
            total += mass

    top_k = int(a.samplers.top_k[req_index])
    if 0 < top_k < width:
        total = truncate(logits, masses, width, cutoff_at(a, logits, row_max, False, top_k, scratch), 0)
    cutoff = Cutoff(0, width)  # which keeps every token
    top_p = a.samplers.top_p[req_index]
    if top_p < 1:
        cutoff = cutoff_at(a, logits, row_max, True, math.ceil(np.float64(total) * top_p), scratch)
    total = truncate(logits, masses, width, cutoff, int(a.samplers.min_p[req_index] * MASS_UNIT))
    point = min(int(np.float64(total) * (a.places.point[r] / POINT_UNIT)), total - 1)
    return token_at(masses, width, point)


@inline
def sample_row(a: SampleArgs, r: int, scratch: Pointer) -> int:
    """Return the sampled token, or -1 if none is allowed."""
    req_index = a.places.seat[r]
    logits = row(a.logits, r)
    argmax = a.best[r]
    if a.samplers.biased[req_index] or a.samplers.penalised[req_index] or a.places.grammar[r] >= 0:
        process_logits(a, r, logits, scratch)
        row_max = max_of(logits, a.width)
        argmax = 0
        while logits[argmax] < row_max:
            argmax += 1
    if not math.isfinite(logits[argmax]):
        return -1
    return draw(a, r, logits, logits[argmax], scratch) if a.samplers.temperature[req_index] else argmax


@inline
def write_token(a: SampleArgs, r: int, column: int, token: int) -> None:
    out = row(a.out, r, column)
    out[0] = token
    out[1] = cast(row(a.logprobs, r), "int32")[token] if token >= 0 else 0


@inline
def write_alternatives(a: SampleArgs, r: int, count: int, scratch: Pointer) -> int:
    """Write the `count` likeliest tokens by rising id, from column 1. Returns the first unused column."""
    logprobs = row(a.logprobs, r)
    cutoff = cutoff_at(a, logprobs, a.best_values[r], False, count, scratch)
    column = 1
    for first in range(0, a.width, DRAW_BLOCK):
        end = min(first + DRAW_BLOCK, a.width)
        hits = 0  # counting vectorises, and most blocks have none
        for token in range(first, end):
            hits += is_kept(logprobs, token, cutoff)
        if hits:
            for token in range(first, end):
                if is_kept(logprobs, token, cutoff) and column <= a.max_alternatives:
                    write_token(a, r, column, token)
                    column += 1
    return column


def sample_kernel(a: SampleArgs, r: int, address: int) -> None:
    scratch = floats_at(address)
    first_unused = 1
    if math.isnan(a.best_values[r]):
        write_token(a, r, 0, a.best[r])
    else:
        given = int(a.places.given[r])
        write_token(a, r, 0, given if given >= 0 else sample_row(a, r, scratch))
        if a.places.alternatives[r]:
            first_unused = write_alternatives(a, r, min(int(a.places.alternatives[r]), a.width), scratch)
    for column in range(first_unused, a.max_alternatives + 1):
        write_token(a, r, column, -1)


@implements(Ops.sample)
def sample(
    launch: Launcher, logits: Tensor, logprobs: LogProbs, samplers: Samplers, places: Places, most: int, out: Tensor
) -> None:
    num_rows, width = logits.shape
    regions, scratch = partition(SampleScratch(candidates=width, masses=2 * width, bins=2 * BINS))
    arguments = SampleArgs(
        logits=logits,
        logprobs=logprobs.values,
        best=logprobs.best,
        best_values=logprobs.best_values,
        samplers=samplers,
        places=places,
        out=out,
        width=width,
        max_alternatives=most,
        regions=regions,
    )
    launch(sample_kernel, num_rows, arguments, scratch)

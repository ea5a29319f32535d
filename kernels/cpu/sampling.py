"""Choosing tokens. A task takes one row of logits from its bias to its draw."""

import math

import numpy as np
from torch import Tensor

from latentserve.kernels.cpu.ranking import DIGITS, Cut, find_cut, is_kept, shortlist
from latentserve.kernels.cpu.runtime.jit import Arguments, Regions, floats, inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, row
from latentserve.kernels.cpu.simd.vector import LANES, exp, lane, largest, load, maximum, splat, store
from latentserve.kernels.operands import MASS_UNIT, POINT_UNIT, LogProbs, Places, Samplers

IN_PROMPT, IN_ANSWER = 1, 2  # what an occurrence adds to a token's tally
DRAW_BLOCK = 256  # tokens that are weighed, or passed over, at once


@inline
def penalise(a: Arguments, seat: int, length: int, logits: Pointer, tallies: Pointer) -> None:
    history, penalty = row(a.history, seat), a.repetition_penalty[seat]
    for i in range(length):
        tallies[history[i]] = 0
    for i in range(length):
        tallies[history[i]] = IN_PROMPT if i < a.prompt_length[seat] else tallies[history[i]] + IN_ANSWER
    for i in range(length):
        token = history[i]
        if tallies[token]:
            value, times = (
                logits[token] / penalty if logits[token] > 0 else logits[token] * penalty,
                tallies[token] >> 1,
            )
            if times:
                value -= a.presence_penalty[seat] + a.frequency_penalty[seat] * np.float32(times)
            logits[token], tallies[token] = value, 0


@inline
def adjust(a: Arguments, r: int, logits: Pointer, scratch: Pointer) -> None:
    seat = a.seat[r]
    for c in range(0, a.width if a.biased[seat] else 0, LANES):
        store(logits + c, load(logits + c, a.width - c) + load(row(a.bias, seat) + c, a.width - c), a.width - c)
    if a.penalised[seat]:
        penalise(a, seat, a.length[r], logits, cast(scratch + a.candidates_at, "int32"))
    allowed = row(a.allowed, a.grammar[r])
    for c in range(0, a.width if a.grammar[r] >= 0 else 0, 32):
        bits = allowed[c >> 5]
        for i in range(min(32, a.width - c)):
            logits[c + i] = logits[c + i] if bits >> i & 1 else np.float32(-np.inf)


@inline
def peak_of(logits: Pointer, width: int) -> float:
    peaks = splat(-np.inf)
    for c in range(0, width, LANES):
        peaks = maximum(peaks, load(logits + c, width - c, -np.inf))
    return lane(largest(peaks), 0)


@inline
def cut_at(a: Arguments, values: Pointer, peak: float, weighed: bool, wanted: int, scratch: Pointer) -> Cut:
    masses, candidates = cast(scratch + a.masses_at, "int64"), cast(scratch + a.candidates_at, "int32")
    bins = cast(scratch + a.bins_at, "int64")
    count, wanted = shortlist(values, a.width, peak, masses, weighed, max(wanted, 1), candidates, bins)
    return find_cut(values, count, masses, weighed, wanted, candidates, bins)


@inline
def keep(logits: Pointer, masses: Pointer, width: int, cut: Cut, least: int) -> int:
    """Zero the masses of tokens past the cut, and those under `least`. Returns the total of the rest."""
    total = 0
    for i in range(width):
        masses[i] = mass = masses[i] * (is_kept(logits, i, cut) & (masses[i] >= least))
        total += mass
    return total


@inline
def draw(a: Arguments, r: int, logits: Pointer, peak: float, scratch: Pointer) -> int:
    seat, width = a.seat[r], a.width
    weights, masses = scratch + a.candidates_at, cast(scratch + a.masses_at, "int64")
    temperature, total, cut = a.temperature[seat], 0, Cut(0, width)
    for first in range(0, width, DRAW_BLOCK):
        size = min(DRAW_BLOCK, width - first)
        for c in range(0, size, LANES):
            store(weights + c, exp((load(logits + (first + c), size - c) - peak) / temperature) * MASS_UNIT)
        for i in range(size):
            masses[first + i] = mass = int(weights[i])
            total += mass
    if 0 < a.top_k[seat] < width:
        total = keep(logits, masses, width, cut_at(a, logits, peak, False, a.top_k[seat], scratch), 0)
    if a.top_p[seat] < 1:
        cut = cut_at(a, logits, peak, True, math.ceil(np.float64(total) * a.top_p[seat]), scratch)
    total = keep(logits, masses, width, cut, int(a.min_p[seat] * MASS_UNIT))
    point, token = min(int(np.float64(total) * (a.point[r] / POINT_UNIT)), total - 1), 0
    while token + DRAW_BLOCK < width:
        block = 0
        for i in range(DRAW_BLOCK):
            block += masses[token + i]
        if block > point:
            break
        point, token = point - block, token + DRAW_BLOCK
    while masses[token] <= point:
        point, token = point - masses[token], token + 1
    return token


@inline
def choose(a: Arguments, r: int, scratch: Pointer) -> int:
    seat, logits, token = a.seat[r], row(a.logits, r), a.best[r]
    if a.biased[seat] or a.penalised[seat] or a.grammar[r] >= 0:
        adjust(a, r, logits, scratch)
        peak, token = peak_of(logits, a.width), 0
        while logits[token] < peak:
            token += 1
    if not math.isfinite(logits[token]):
        return -1
    return draw(a, r, logits, logits[token], scratch) if a.temperature[seat] else token


@inline
def deliver(a: Arguments, r: int, place: int, token: int) -> None:
    out = row(a.out, r, place)
    out[0], out[1] = token, cast(row(a.logprobs, r), "int32")[token] if token >= 0 else 0


def sample_kernel(a: Arguments, r: int, address: int) -> None:
    scratch, logprobs, place = floats(address), row(a.logprobs, r), 1
    if math.isnan(a.best_values[r]):
        deliver(a, r, 0, a.best[r])
    else:
        deliver(a, r, 0, a.given[r] if a.given[r] >= 0 else choose(a, r, scratch))
        if a.alternatives[r]:
            cut = cut_at(a, logprobs, a.best_values[r], False, min(a.alternatives[r], a.width), scratch)
            for first in range(0, a.width, DRAW_BLOCK):
                end, hits = min(first + DRAW_BLOCK, a.width), 0
                for token in range(first, end):
                    hits += is_kept(logprobs, token, cut)
                for token in range(first, end if hits else first):
                    if is_kept(logprobs, token, cut) and place <= a.most:
                        deliver(a, r, place, token)
                        place += 1
    for unused in range(place, a.most + 1):
        deliver(a, r, unused, -1)


def sample(
    launch: Launcher, logits: Tensor, logprobs: LogProbs, samplers: Samplers, places: Places, most: int, out: Tensor
) -> Tensor:
    rows, width = logits.shape
    scratch = Regions(candidates=width, masses=2 * width, bins=2 * DIGITS)
    launch(
        sample_kernel,
        rows,
        scratch.size,
        **scratch.starts,
        **vars(samplers),
        **vars(places),
        logits=logits,
        logprobs=logprobs.values,
        best=logprobs.best,
        best_values=logprobs.best_values,
        width=width,
        most=most,
        out=out,
    )
    return out

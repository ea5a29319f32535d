"""Choosing tokens. A program takes one row of logits from its bias to its draw.

Nothing is sorted. Top-k, top-p and the alternatives each find a cut: the grade of the last token that they keep, by
bisection, and then which of the tokens with that grade is the last.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels import operands
from latentserve.kernels.operands import LogProbs, Places, Samplers
from latentserve.kernels.triton.runtime.launch import Launcher, kernel
from latentserve.kernels.triton.runtime.numerics import grade
from latentserve.kernels.triton.runtime.policy import sampling_tiles

MASS_UNIT, POINT_UNIT = tl.constexpr(operands.MASS_UNIT), tl.constexpr(operands.POINT_UNIT)
LOWEST = tl.constexpr(-(2**31))  # below every grade


@triton.jit
def weigh(values: tl.tensor, ids: tl.tensor, rule: tl.tuple, N: tl.constexpr) -> tl.tuple:
    """Some tokens' grades and masses. Under a temperature of 0 each counts 1, and past the rule's cut, nothing."""
    peak, temperature, bar, last, least = rule
    x = tl.load(values + ids, mask=ids < N, other=-float("inf"))
    grades, masses = grade(x), tl.where(temperature > 0, tl.exp((x - peak) / temperature) * MASS_UNIT, 1.0).to(tl.int64)
    kept = (ids < N) & ((grades > bar) | ((grades == bar) & (ids <= last))) & (masses >= least)
    return grades, tl.where(kept, masses, 0)


@triton.jit
def mass_from(values: tl.tensor, rule: tl.tuple, bar: tl.tensor, N: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Of the tokens whose grades reach the bar."""
    sums = tl.full((STEP,), 0, tl.int64)
    for first in range(0, N, STEP):
        grades, masses = weigh(values, first + tl.arange(0, STEP), rule, N)
        sums += tl.where(grades >= bar, masses, 0)
    return tl.sum(sums, 0)


@triton.jit
def reach(
    values: tl.tensor, rule: tl.tuple, only: tl.tensor, wanted: tl.tensor, N: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """The id at which the masses, added up in order, reach `wanted`: those of one grade, or all if that is LOWEST."""
    first, passed = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    while (wanted > 0) & (first < N):
        grades, masses = weigh(values, first + tl.arange(0, STEP), rule, N)
        masses = tl.where(grades == tl.where(only == LOWEST, grades, only), masses, 0)
        passed += tl.sum((tl.cumsum(masses, 0) < wanted).to(tl.int32), 0)
        first, wanted = first + STEP, wanted - tl.sum(masses, 0)
    return passed


@triton.jit
def find_cut(values: tl.tensor, rule: tl.tuple, wanted: tl.tensor, N: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """The grade and the id of the last of the fewest best tokens, one at least, whose masses reach `wanted`."""
    wanted, bar, above = tl.maximum(wanted.to(tl.int64), 1), tl.full((), LOWEST, tl.int64), tl.full((), 0, tl.int64)
    for bit in range(32):
        higher = bar + (tl.full((), 1 << 31, tl.int64) >> bit)
        mass = mass_from(values, rule, higher.to(tl.int32), N, STEP)
        bar, above = tl.where(mass >= wanted, higher, bar), tl.where(mass >= wanted, above, mass)
    return bar.to(tl.int32), reach(values, rule, bar.to(tl.int32), wanted - above, N, STEP)


@triton.jit
def counting(N: tl.constexpr) -> tl.tuple:
    """The rule under which every token has a mass of 1."""
    zero = tl.full((), 0.0, tl.float32)
    return zero, zero, tl.full((), LOWEST, tl.int32), tl.full((), N, tl.int32), tl.full((), 0, tl.int64)


@triton.jit
def draw(
    logits: tl.tensor, peak: tl.tensor, settings: tl.tuple, point: tl.tensor, N: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    temperature, top_k, top_p, min_p = settings
    _, _, lowest, last, nothing = counting(N)
    bar = lowest
    if (top_k > 0) & (top_k < N):
        bar, last = find_cut(logits, counting(N), top_k, N, STEP)
    if top_p < 1:
        rule = peak, temperature, bar, last, nothing
        wanted = tl.ceil(mass_from(logits, rule, lowest, N, STEP).to(tl.float64) * top_p.to(tl.float64))
        bar, last = find_cut(logits, rule, wanted, N, STEP)
    final = peak, temperature, bar, last, (min_p * MASS_UNIT).to(tl.int64)
    total = mass_from(logits, final, lowest, N, STEP)
    passed = (total.to(tl.float64) * (point.to(tl.float64) / POINT_UNIT)).to(tl.int64)
    return reach(logits, final, lowest, tl.minimum(passed + 1, total), N, STEP)


@triton.jit
def tally(
    history: tl.tensor, length: tl.tensor, prompt: tl.tensor, tallies: tl.tensor, N: tl.constexpr, STEP: tl.constexpr
) -> None:
    """A token's lowest bit says that the prompt has it, and the others how often the answer does."""
    for first in range(0, N, STEP):
        tl.store(tallies + first + tl.arange(0, STEP), 0, mask=first + tl.arange(0, STEP) < N)
    tl.debug_barrier()
    for first in range(0, length, STEP):
        places = first + tl.arange(0, STEP)
        own = tallies + tl.load(history + places, mask=places < length, other=0)
        tl.atomic_or(own, 1, mask=(places < length) & (places < prompt))
        tl.atomic_add(own, 2, mask=(places < length) & (places >= prompt))
    tl.debug_barrier()


@triton.jit
def adjust(
    logits: tl.tensor, bias: tl.tuple, penalties: tl.tuple, grammar: tl.tuple, N: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Each tuple starts with how many tokens it applies to: N or 0. Returns the first best token."""
    biased, biases = bias
    constrained, allowed = grammar
    penalised, tallies, repetition, presence, frequency = penalties
    peaks, best = tl.full((STEP,), -float("inf"), tl.float32), tl.arange(0, STEP)
    for first in range(0, N, STEP):
        ids = first + tl.arange(0, STEP)
        real = ids < N
        x = tl.load(logits + ids, mask=real, other=-float("inf")) + tl.load(biases + ids, mask=ids < biased, other=0.0)
        seen = tl.load(tallies + ids, mask=ids < penalised, other=0, cache_modifier=".cg")  # where atomics wrote
        x = tl.where(seen > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        x = tl.where(seen > 1, x - (presence + frequency * (seen >> 1).to(tl.float32)), x)
        bits = tl.load(allowed + ids // 32, mask=ids < constrained, other=-1)
        x = tl.where((bits >> ids % 32) & 1 == 1, x, -float("inf"))
        tl.store(logits + ids, x, mask=real)
        peaks, best = tl.where(x > peaks, x, peaks), tl.where(x > peaks, ids, best)
    tl.debug_barrier()
    return tl.min(tl.where(peaks == tl.max(peaks, 0), best, N), 0)


@triton.jit
def list_best(logprobs: tl.tensor, count: tl.tensor, out: tl.tensor, N: tl.constexpr, STEP: tl.constexpr) -> None:
    zero, _, _, _, nothing = counting(N)
    bar, last = find_cut(logprobs, counting(N), count, N, STEP)
    for first in range(0, N, STEP):
        ids = first + tl.arange(0, STEP)
        kept = weigh(logprobs, ids, (zero, zero, bar, last, nothing), N)[1].to(tl.int32)
        entries = out + 2 * (tl.cumsum(kept, 0) - 1)
        tl.store(entries, ids, mask=kept == 1)
        tl.store(entries + 1, tl.load(logprobs + ids, mask=kept == 1).to(tl.int32, bitcast=True), mask=kept == 1)
        out += 2 * tl.sum(kept, 0)


@kernel
def sample_kernel(
    logits_ptr: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    logprobs_ptr: tl.tensor,
    LOGPROBS_STRIDE: tl.constexpr,
    best: tl.tensor,
    best_values: tl.tensor,
    temperature: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    repetition_penalty: tl.tensor,
    presence_penalty: tl.tensor,
    frequency_penalty: tl.tensor,
    top_k: tl.tensor,
    prompt_length: tl.tensor,
    penalised: tl.tensor,
    biased: tl.tensor,
    history: tl.tensor,
    history_stride: tl.int64,
    bias: tl.tensor,
    bias_stride: tl.int64,
    seat: tl.tensor,
    length: tl.tensor,
    given: tl.tensor,
    alternatives: tl.tensor,
    grammar: tl.tensor,
    point: tl.tensor,
    allowed: tl.tensor,
    allowed_stride: tl.int64,
    tallies_ptr: tl.tensor,
    out_ptr: tl.tensor,
    most: tl.int32,
    N: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits, logprobs, tallies = (
        logits_ptr + row * LOGITS_STRIDE,
        logprobs_ptr + row * LOGPROBS_STRIDE,
        tallies_ptr + row * N,
    )
    own, sound = tl.load(seat + row), tl.load(best_values + row) == tl.load(best_values + row)
    chooses = sound & (tl.load(given + row) < 0)
    token = tl.where(sound & ~chooses, tl.load(given + row), tl.load(best + row))

    has_bias, has_penalty, has_grammar = (
        tl.load(biased + own) != 0,
        tl.load(penalised + own) != 0,
        tl.load(grammar + row) >= 0,
    )
    if chooses & has_penalty:
        tally(history + own * history_stride, tl.load(length + row), tl.load(prompt_length + own), tallies, N, STEP)
    if chooses & (has_bias | has_penalty | has_grammar):
        sizes = tl.load(repetition_penalty + own), tl.load(presence_penalty + own), tl.load(frequency_penalty + own)
        penalties = tl.where(has_penalty, N, 0), tallies, sizes[0], sizes[1], sizes[2]
        mask = tl.where(has_grammar, N, 0), allowed + tl.load(grammar + row) * allowed_stride
        token = adjust(logits, (tl.where(has_bias, N, 0), bias + own * bias_stride), penalties, mask, N, STEP)
    peak = tl.load(logits + token)
    possible = tl.abs(peak) < float("inf")
    if chooses & possible & (tl.load(temperature + own) > 0):
        settings = tl.load(temperature + own), tl.load(top_k + own), tl.load(top_p + own), tl.load(min_p + own)
        token = draw(logits, peak, settings, tl.load(point + row), N, STEP)
    found, out = possible | ~chooses, out_ptr + row * 2 * (1 + most)
    tl.store(out, tl.where(found, token, -1))
    tl.store(out + 1, tl.where(found, tl.load(logprobs + token).to(tl.int32, bitcast=True), 0))

    count = tl.where(sound, tl.minimum(tl.minimum(tl.load(alternatives + row), most), N), 0)
    if count > 0:
        list_best(logprobs, count, out + 2, N, STEP)
    for first in range(2 * (1 + count), 2 * (1 + most), STEP):
        unused = first + tl.arange(0, STEP)
        tl.store(out + unused, unused % 2 - 1, mask=unused < 2 * (1 + most))


def sample(
    launch: Launcher, logits: Tensor, logprobs: LogProbs, samplers: Samplers, places: Places, most: int
) -> Tensor:
    (rows, width), tiles = logits.shape, sampling_tiles(logits.shape[1])
    out = logits.new_empty((rows, 1 + most, 2), dtype=torch.int32)
    launch(
        sample_kernel,
        (rows,),
        tiles,
        logits_ptr=logits,
        LOGITS_STRIDE=logits.stride(0),
        logprobs_ptr=logprobs.values,
        LOGPROBS_STRIDE=logprobs.values.stride(0),
        best=logprobs.best,
        best_values=logprobs.best_values,
        **vars(samplers),
        history_stride=samplers.history.stride(0),
        bias_stride=samplers.bias.stride(0),
        **vars(places),
        allowed_stride=places.allowed.stride(0),
        tallies_ptr=out.new_empty(rows, width),
        out_ptr=out,
        most=most,
        N=width,
        STEP=tiles.columns,
    )
    return out

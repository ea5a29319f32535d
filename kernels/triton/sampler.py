"""Log-softmax and the sampler. A program takes one row of logits from its bias and penalties to its token.

Nothing is sorted. Top-k, top-p and the top logprobs each find a cutoff: the sort key of the last token that they keep,
and which of the tokens with that key is the last. One pass over the row sums it into a few buckets, and a second lists
the tokens in the cutoff's bucket. The search goes on in that list alone. A token's probability is held as an integer
*mass*, `floor(exp((logit - max) / temperature) * MASS_UNIT)`, so sums are exact in any order.

A *filter* is the tuple (highest logit, temperature, cutoff key, cutoff token id, least mass). It says which tokens are
kept, and what mass each has. Under a temperature of 0 each token has a mass of 1, so that a sum of masses is a count.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels import operands
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import LogProbs, Places, Samplers
from latentserve.kernels.ops import Ops
from latentserve.kernels.triton.runtime.launch import Launcher, kernel, row_arguments
from latentserve.kernels.triton.runtime.numerics import sort_key
from latentserve.kernels.triton.runtime.policy import log_softmax_config, sampler_config

MASS_UNIT = tl.constexpr(operands.MASS_UNIT)
POINT_UNIT = tl.constexpr(operands.POINT_UNIT)
LOWEST_KEY = tl.constexpr(-(2**31))  # below every value's sort key
HIGHEST_KEY = tl.constexpr(2**31 - 1)
BUCKETS = tl.constexpr(8)
BUCKET_NATS = tl.constexpr(2.0)  # the width of a row's first buckets, down from its highest logit


@kernel
def log_softmax_kernel(
    logits_ptr: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    best_ptr: tl.tensor,
    best_values_ptr: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program writes one row's logprobs, its greedy token, and that token's logprob."""
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    logits_ptr += row * LOGITS_STRIDE

    lane_max = tl.full((BLOCK,), -float("inf"), tl.float32)
    lane_best = lanes
    for first in range(0, N, BLOCK):
        logits = tl.load(logits_ptr + first + lanes, mask=first + lanes < N, other=-float("inf"))
        is_higher = logits > lane_max  # never true of NaN, so the best token is always a real one
        lane_max = tl.where(is_higher, logits, lane_max)
        lane_best = tl.where(is_higher, first + lanes, lane_best)
    row_max = tl.max(lane_max, 0)
    tl.store(best_ptr + row, tl.min(tl.where(lane_max == row_max, lane_best, N), 0))

    sums = tl.full((BLOCK,), 0.0, tl.float32)
    for first in range(0, N, BLOCK):
        sums += tl.exp(tl.load(logits_ptr + first + lanes, mask=first + lanes < N, other=-float("inf")) - row_max)
    log_sum = tl.log(tl.sum(sums, 0))
    tl.store(best_values_ptr + row, row_max - row_max - log_sum)  # the loop's formula below, for the same bits

    for first in range(0, N, BLOCK):
        logits = tl.load(logits_ptr + first + lanes, mask=first + lanes < N)
        tl.store(out_ptr + row * OUT_STRIDE + first + lanes, logits - row_max - log_sum, mask=first + lanes < N)


@implements(Ops.log_softmax)
def log_softmax(launch: Launcher, logits: Tensor, out: LogProbs) -> None:
    num_rows, vocab_size = logits.shape
    config = log_softmax_config(vocab_size)
    logprobs, best, best_values = out
    launch(
        log_softmax_kernel,
        (num_rows,),
        config,
        **row_arguments("logits", logits),
        **row_arguments("out", logprobs),
        best_ptr=best,
        best_values_ptr=best_values,
        N=vocab_size,
        BLOCK=config.block_n,
    )


# Filters and cutoffs


@triton.jit
def counting_filter(N: tl.constexpr) -> tl.tuple:
    """Return the filter under which every token has a mass of 1."""
    zero = tl.full((), 0.0, tl.float32)
    return zero, zero, tl.full((), LOWEST_KEY, tl.int32), tl.full((), N, tl.int32), tl.full((), 0, tl.int64)


@triton.jit
def load_masses(logits: tl.tensor, ids: tl.tensor, token_filter: tl.tuple, N: tl.constexpr) -> tl.tuple:
    """Return some tokens' sort keys and masses. A token that the filter drops has no mass."""
    row_max, temperature, cutoff_key, cutoff_id, least_mass = token_filter
    x = tl.load(logits + ids, mask=ids < N, other=-float("inf"))
    keys = sort_key(x)
    masses = tl.where(temperature > 0, tl.exp((x - row_max) / temperature) * MASS_UNIT, 1.0).to(tl.int64)
    is_kept = (ids < N) & ((keys > cutoff_key) | ((keys == cutoff_key) & (ids <= cutoff_id))) & (masses >= least_mass)
    return keys, tl.where(is_kept, masses, 0)


@triton.jit
def load_ids(listed: tl.tensor, count: tl.tensor, positions: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Return some token ids from a list of `count`, and N past its end. With no list, they are the positions."""
    ids = positions
    if listed is not None:
        ids = tl.load(listed + positions, mask=positions < count, other=N)
    return ids


@triton.jit
def masses_at_or_above(
    logits: tl.tensor,
    token_filter: tl.tuple,
    edges: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """For each of some sort keys, sum the masses of the listed tokens whose keys are no lower."""
    # A thread adds its four neighbours together first, to save registers.
    sums = tl.full((edges.shape[0], BLOCK // 4), 0, tl.int64)
    for first in range(0, count, BLOCK):
        keys, masses = load_masses(logits, load_ids(listed, count, first + tl.arange(0, BLOCK), N), token_filter, N)
        keys = tl.reshape(keys, (1, BLOCK // 4, 4))
        sums += tl.sum(tl.where(keys >= edges[:, None, None], tl.reshape(masses, keys.shape), 0), 2)
    return tl.sum(sums, 1)


@triton.jit
def first_buckets(
    logits: tl.tensor, token_filter: tl.tuple, row_max: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """Cut a whole row into buckets. Returns the lowest sort key of each, and the mass at or above it."""
    temperature = token_filter[1]
    buckets = tl.arange(0, BUCKETS)
    depths = (BUCKETS - buckets) * BUCKET_NATS * tl.where(temperature > 0, temperature, 1.0)
    edges = tl.where(buckets == 0, LOWEST_KEY, sort_key(row_max - depths))
    return edges, masses_at_or_above(logits, token_filter, edges, None, N, N, BLOCK)


@triton.jit
def list_bucket(
    logits: tl.tensor,
    token_filter: tl.tuple,
    buckets: tl.tuple,
    target: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Write to `out`, in order, the listed tokens of the bucket in which the masses, best first, reach `target`.

    Returns their count, their lowest and highest keys, and the mass that they have yet to reach. `out` may be `listed`.
    """
    edges, masses_above = buckets
    is_reached = masses_above >= target
    bucket_low = tl.max(tl.where(is_reached, edges, LOWEST_KEY), 0)
    bucket_high = tl.min(tl.where(is_reached, HIGHEST_KEY, edges - 1), 0)
    num_written = tl.full((), 0, tl.int32)
    lowest = tl.full((BLOCK,), HIGHEST_KEY, tl.int32)
    highest = tl.full((BLOCK,), LOWEST_KEY, tl.int32)
    for first in range(0, count, BLOCK):
        ids = load_ids(listed, count, first + tl.arange(0, BLOCK), N)
        keys, masses = load_masses(logits, ids, token_filter, N)
        is_inside = (masses > 0) & (keys >= bucket_low) & (keys <= bucket_high)
        lowest = tl.where(is_inside, tl.minimum(lowest, keys), lowest)
        highest = tl.where(is_inside, tl.maximum(highest, keys), highest)
        places = num_written + tl.cumsum(is_inside.to(tl.int32), 0) - 1
        tl.debug_barrier()
        tl.store(out + places, ids, mask=is_inside)
        num_written += tl.sum(is_inside.to(tl.int32), 0)
    tl.debug_barrier()
    return num_written, tl.min(lowest, 0), tl.max(highest, 0), target - tl.max(tl.where(is_reached, 0, masses_above), 0)


@triton.jit
def find_cutoff(
    logits: tl.tensor,
    token_filter: tl.tuple,
    buckets: tl.tuple,
    target: tl.tensor,
    listed: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Take tokens, best first, until their masses reach `target` (one at least). Return the last one's key and id.

    `buckets` are the row's `first_buckets`, and `listed` is scratch for N token ids.
    """
    target = tl.maximum(target.to(tl.int64), 1)
    count, low, high, target = list_bucket(logits, token_filter, buckets, target, None, N, listed, N, BLOCK)
    while low < high:
        num_keys = high.to(tl.int64) - low + 1
        edges = (low + num_keys * tl.arange(0, BUCKETS) // BUCKETS).to(tl.int32)
        finer = edges, masses_at_or_above(logits, token_filter, edges, listed, count, N, BLOCK)
        count, low, high, target = list_bucket(logits, token_filter, finer, target, listed, count, listed, N, BLOCK)
    # The tokens that are left tie, so they have equal masses.
    _, mass = load_masses(logits, load_ids(listed, count, 0, N), token_filter, N)
    return low, load_ids(listed, count, (target - 1) // tl.maximum(mass, 1), N)


@triton.jit
def find_top_k(
    logits: tl.tensor, row_max: tl.tensor, k: tl.tensor, listed: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """Return the key and the id of the k-th best token."""
    buckets = first_buckets(logits, counting_filter(N), row_max, N, BLOCK)
    return find_cutoff(logits, counting_filter(N), buckets, k, listed, N, BLOCK)


@triton.jit
def search_cumulative_mass(
    logits: tl.tensor, token_filter: tl.tuple, target: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Return the token id at which the masses, added in id order, reach `target`."""
    first = tl.full((), 0, tl.int32)
    num_passed = tl.full((), 0, tl.int32)
    while (target > 0) & (first < N):
        _, masses = load_masses(logits, first + tl.arange(0, BLOCK), token_filter, N)
        block_mass = tl.sum(masses, 0)
        if block_mass < target:
            num_passed += BLOCK
        else:
            num_passed += tl.sum((tl.cumsum(masses, 0) < target).to(tl.int32), 0)
        first += BLOCK
        target -= block_mass
    return num_passed


@triton.jit
def draw_token(
    logits: tl.tensor,
    row_max: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    point: tl.tensor,
    listed: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Apply top-k, top-p and min-p, and return the token at the uniform draw `point` of the mass that is left."""
    _, _, cutoff_key, cutoff_id, any_mass = counting_filter(N)
    if (top_k > 0) & (top_k < N):
        cutoff_key, cutoff_id = find_top_k(logits, row_max, top_k, listed, N, BLOCK)
    if top_p < 1:
        after_top_k = row_max, temperature, cutoff_key, cutoff_id, any_mass
        buckets = first_buckets(logits, after_top_k, row_max, N, BLOCK)
        nucleus_mass = tl.ceil(tl.max(buckets[1], 0).to(tl.float64) * top_p.to(tl.float64))
        cutoff_key, cutoff_id = find_cutoff(logits, after_top_k, buckets, nucleus_mass, listed, N, BLOCK)
    final = row_max, temperature, cutoff_key, cutoff_id, (min_p * MASS_UNIT).to(tl.int64)
    total = tl.sum(masses_at_or_above(logits, final, tl.full((1,), LOWEST_KEY, tl.int32), None, N, N, BLOCK), 0)
    mass_before = (total.to(tl.float64) * (point.to(tl.float64) / POINT_UNIT)).to(tl.int64)
    return search_cumulative_mass(logits, final, tl.minimum(mass_before + 1, total), N, BLOCK)


@triton.jit
def store_top_logprobs(
    logprobs: tl.tensor,
    row_max: tl.tensor,
    count: tl.tensor,
    listed: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the (id, logprob) of the `count` likeliest tokens, in the order of their ids."""
    zero, _, _, _, any_mass = counting_filter(N)
    cutoff_key, cutoff_id = find_top_k(logprobs, row_max, count, listed, N, BLOCK)
    for first in range(0, N, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        kept = load_masses(logprobs, ids, (zero, zero, cutoff_key, cutoff_id, any_mass), N)[1].to(tl.int32)
        entries = out + 2 * (tl.cumsum(kept, 0) - 1)
        tl.store(entries, ids, mask=kept == 1)
        tl.store(entries + 1, tl.load(logprobs + ids, mask=kept == 1).to(tl.int32, bitcast=True), mask=kept == 1)
        out += 2 * tl.sum(kept, 0)


# Logits processors


@triton.jit
def count_tokens(
    history: tl.tensor,
    length: tl.tensor,
    prompt_length: tl.tensor,
    counts: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill `counts` by token id: bit 0 is set if the prompt has the token, and higher bits count it in the output."""
    for first in range(0, N, BLOCK):
        tl.store(counts + first + tl.arange(0, BLOCK), 0, mask=first + tl.arange(0, BLOCK) < N)
    tl.debug_barrier()
    for first in range(0, length, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        count_ptrs = counts + tl.load(history + positions, mask=positions < length, other=0)
        tl.atomic_or(count_ptrs, 1, mask=(positions < length) & (positions < prompt_length))
        tl.atomic_add(count_ptrs, 2, mask=(positions < length) & (positions >= prompt_length))
    tl.debug_barrier()


@triton.jit
def process_logits(
    logits: tl.tensor, bias: tl.tuple, penalties: tl.tuple, grammar: tl.tuple, N: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Apply the logit bias, the penalties and the grammar's bitmask in place, and return the argmax.

    Each tuple starts with how many tokens it applies to: N or 0.
    """
    num_biased, biases = bias
    num_penalised, token_counts, repetition, presence, frequency = penalties
    num_constrained, bitmask = grammar
    lane_max = tl.full((BLOCK,), -float("inf"), tl.float32)
    lane_best = tl.arange(0, BLOCK)
    for first in range(0, N, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, mask=ids < N, other=-float("inf"))
        x += tl.load(biases + ids, mask=ids < num_biased, other=0.0)
        # The counts are read from L2, where the atomics wrote them.
        counts = tl.load(token_counts + ids, mask=ids < num_penalised, other=0, cache_modifier=".cg")
        x = tl.where(counts > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        x = tl.where(counts > 1, x - (presence + frequency * (counts >> 1).to(tl.float32)), x)
        bits = tl.load(bitmask + ids // 32, mask=ids < num_constrained, other=-1)
        x = tl.where((bits >> ids % 32) & 1 == 1, x, -float("inf"))
        tl.store(logits + ids, x, mask=ids < N)
        is_higher = x > lane_max
        lane_max = tl.where(is_higher, x, lane_max)
        lane_best = tl.where(is_higher, ids, lane_best)
    tl.debug_barrier()
    return tl.min(tl.where(lane_max == tl.max(lane_max, 0), lane_best, N), 0)


@kernel
def sample_kernel(
    logits_ptr: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    logprobs_ptr: tl.tensor,
    LOGPROBS_STRIDE: tl.constexpr,
    best: tl.tensor,
    best_values: tl.tensor,
    # The fields of `Samplers`, with an entry for each running request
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
    # The fields of `Places`, with an entry for each row of logits
    seat: tl.tensor,
    length: tl.tensor,
    given: tl.tensor,
    alternatives: tl.tensor,
    grammar: tl.tensor,
    point: tl.tensor,
    allowed: tl.tensor,
    allowed_stride: tl.int64,
    scratch_ptr: tl.tensor,
    out_ptr: tl.tensor,
    max_logprobs: tl.int32,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits = logits_ptr + row * LOGITS_STRIDE
    logprobs = logprobs_ptr + row * LOGPROBS_STRIDE
    scratch = scratch_ptr + row * N  # first for the penalties' counts, and then for lists of tokens
    req_index = tl.load(seat + row)
    has_no_nan = tl.load(best_values + row) == tl.load(best_values + row)
    samples = has_no_nan & (tl.load(given + row) < 0)  # a row whose token is given is only scored
    token = tl.where(has_no_nan & ~samples, tl.load(given + row), tl.load(best + row))

    has_bias = tl.load(biased + req_index) != 0
    has_penalty = tl.load(penalised + req_index) != 0
    has_grammar = tl.load(grammar + row) >= 0
    if samples & has_penalty:
        token_ids = history + req_index * history_stride
        count_tokens(token_ids, tl.load(length + row), tl.load(prompt_length + req_index), scratch, N, BLOCK)
    if samples & (has_bias | has_penalty | has_grammar):
        repetition = tl.load(repetition_penalty + req_index)
        presence = tl.load(presence_penalty + req_index)
        frequency = tl.load(frequency_penalty + req_index)
        penalties = tl.where(has_penalty, N, 0), scratch, repetition, presence, frequency
        bitmask = tl.where(has_grammar, N, 0), allowed + tl.load(grammar + row) * allowed_stride
        logit_bias = tl.where(has_bias, N, 0), bias + req_index * bias_stride
        token = process_logits(logits, logit_bias, penalties, bitmask, N, BLOCK)
    row_max = tl.load(logits + token)
    has_candidate = tl.abs(row_max) < float("inf")
    if samples & has_candidate & (tl.load(temperature + req_index) > 0):
        token = draw_token(
            logits,
            row_max,
            tl.load(temperature + req_index),
            tl.load(top_k + req_index),
            tl.load(top_p + req_index),
            tl.load(min_p + req_index),
            tl.load(point + row),
            scratch,
            N,
            BLOCK,
        )
    has_token = has_candidate | ~samples
    out = out_ptr + row * 2 * (1 + max_logprobs)
    tl.store(out, tl.where(has_token, token, -1))
    tl.store(out + 1, tl.where(has_token, tl.load(logprobs + token).to(tl.int32, bitcast=True), 0))

    num_logprobs = tl.where(has_no_nan, tl.minimum(tl.minimum(tl.load(alternatives + row), max_logprobs), N), 0)
    if num_logprobs > 0:
        store_top_logprobs(logprobs, tl.load(best_values + row), num_logprobs, scratch, out + 2, N, BLOCK)
    for first in range(2 * (1 + num_logprobs), 2 * (1 + max_logprobs), BLOCK):
        unused = first + tl.arange(0, BLOCK)
        tl.store(out + unused, unused % 2 - 1, mask=unused < 2 * (1 + max_logprobs))  # (-1, 0) for each


@implements(Ops.sample)
def sample(
    launch: Launcher, logits: Tensor, logprobs: LogProbs, samplers: Samplers, places: Places, most: int, out: Tensor
) -> None:
    num_rows, vocab_size = logits.shape
    config = sampler_config(vocab_size)
    launch(
        sample_kernel,
        (num_rows,),
        config,
        **row_arguments("logits", logits),
        **row_arguments("logprobs", logprobs.values),
        best=logprobs.best,
        best_values=logprobs.best_values,
        **vars(samplers),
        history_stride=samplers.history.stride(0),
        bias_stride=samplers.bias.stride(0),
        **vars(places),
        allowed_stride=places.allowed.stride(0),
        scratch_ptr=out.new_empty(num_rows, vocab_size),
        out_ptr=out,
        max_logprobs=most,
        N=vocab_size,
        BLOCK=config.block_n,
    )

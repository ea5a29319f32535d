"""Recurrent layers: the short convolution and the gated delta rule.

Prefill and decode run the same recurrence, a token at a time, so a state's bits do not depend on how its tokens were
cut into steps. A task takes one sequence, and either some channels or one head.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.cpu.elementwise import logistic
from latentserve.kernels.cpu.runtime.arguments import partition
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Pointer, copy, floats_at, is_given, prefetch_stream, row
from latentserve.kernels.cpu.simd.vector import LANES, Vector, exp, fabs, fma, load, maximum, reduce_add, splat, store
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import STRIP, TAPS, UNIT_EPS, Decay
from latentserve.kernels.ops import Ops
from latentserve.kernels.state_indices import NONE, READ, WRITE_RUNNING, WRITE_SNAPSHOT, WRITES, ZEROS

CHANNELS = 512  # the channels in one task of the convolution
BLOCK = 8  # tokens whose vectors stay in the L1 cache while each strip of a state takes them

# Each token has four vectors, with a value for each row of the state: q, k, the decay alpha, and k * alpha.
QUERY, KEY, ALPHA, DECAYED_KEY, NUM_VECTORS = range(5)


class Scan(NamedTuple):
    """What both recurrences take."""

    cu_seqlens_q: Pointer
    state_indices: Pointer
    states: Pointer
    out: Pointer


@inline
def skip_stateless_tokens(scan: Scan, sequence: int, head: int, first: int, count: int) -> int:
    """Return the sequence's first token that reads a state.

    The tokens before it get an output of zeros, in the `count` columns from `first`.
    """
    token = scan.cu_seqlens_q[sequence]
    while token < scan.cu_seqlens_q[sequence + 1] and row(scan.state_indices, token)[READ] == NONE:
        for c in range(0, count, LANES):
            store(row(scan.out, token, head) + (first + c), splat(0), count - c)
        token += 1
    return token


class ConvolveArgs(NamedTuple):
    scan: Scan
    x: Pointer
    taps: Pointer
    bias: Pointer
    silu: bool
    width: int
    tasks_per_sequence: int


def convolve_kernel(a: ConvolveArgs, task: int, scratch: int) -> None:
    scan = a.scan
    sequence = task // a.tasks_per_sequence
    first = task % a.tasks_per_sequence * CHANNELS
    count = min(CHANNELS, a.width - first)
    earlier = floats_at(scratch)  # [TAPS - 1, CHANNELS]: the inputs of the previous tokens
    for token in range(skip_stateless_tokens(scan, sequence, 0, first, count), scan.cu_seqlens_q[sequence + 1]):
        indices = row(scan.state_indices, token)
        if indices[READ] != NONE:
            for tap in range(TAPS - 1):
                stored = row(scan.states, indices[READ], tap) + first
                for c in range(0, count, LANES):
                    value = splat(0) if indices[READ] == ZEROS else load(stored + c, count - c)
                    store(earlier + (tap * CHANNELS + c), value)
        latest = row(a.x, token) + first
        for c in range(0, count, LANES):
            remaining = count - c
            y = load(a.bias + (first + c), remaining) if is_given(a.bias) else splat(0)
            for tap in range(TAPS):
                x = load(earlier + (tap * CHANNELS + c)) if tap < TAPS - 1 else load(latest + c, remaining)
                y = fma(x, load(row(a.taps, tap) + (first + c), remaining), y)
                if tap:
                    store(earlier + ((tap - 1) * CHANNELS + c), x)
            store(row(scan.out, token) + (first + c), y * logistic(y) if a.silu else y, remaining)
        for write in WRITES:
            if indices[write] != NONE:
                for tap in range(TAPS - 1):
                    copy(earlier + tap * CHANNELS, row(scan.states, indices[write], tap) + first, count)


@implements(Ops.convolve)
def convolve(
    launch: Launcher,
    x: Tensor,
    taps: Tensor,
    states: Tensor,
    batch: Batch,
    bias: Tensor | None,
    silu: bool,
    out: Tensor,
) -> None:
    tasks_per_sequence = -(-x.shape[1] // CHANNELS)
    scan = Scan(batch.cu_seqlens_q, batch.moves, states, out)
    arguments = ConvolveArgs(scan, x, taps, bias, silu, x.shape[1], tasks_per_sequence)
    launch(convolve_kernel, len(batch.q_lens) * tasks_per_sequence, arguments, TAPS * CHANNELS)


class DeltaScratch(NamedTuple):
    vectors: int  # [BLOCK, NUM_VECTORS, pitch]
    working: int  # the head's state after a token that does not write the running state


class DeltaRuleArgs(NamedTuple):
    scan: Scan
    q: Pointer
    k: Pointer
    v: Pointer
    forget: Pointer
    write: Pointer
    decay_rates: Pointer
    decay_bias: Pointer
    decays_by_channel: bool
    scale: float
    heads: int
    heads_per_group: int
    key_width: int
    value_width: int
    pitch: int  # the key width, padded to whole vectors
    state_size: int  # of one head
    regions: DeltaScratch


@inline
def softplus(x: Vector) -> Vector:
    """Compute softplus by the series of ln(1 + u) in z = u / (2 + u), which is at most a third."""
    u = exp(0 - fabs(x))
    z = u / (u + 2)
    series = splat(0)
    for odd in range(15, 0, -2):
        series = fma(series, z * z, np.float32(2) / np.float32(odd))
    return fma(series, z, maximum(x, 0))


@inline
def l2_norm(x: Pointer, width: int, factor: float | np.float32, out: Pointer) -> None:
    """Write `x` at unit length, times `factor`."""
    squares = splat(0)
    for c in range(0, width, LANES):
        squares = fma(load(x + c, width - c), load(x + c, width - c), squares)
    for c in range(0, width, LANES):
        store(out + c, load(x + c, width - c) * np.float32(factor / math.sqrt(reduce_add(squares) + UNIT_EPS)))


@inline
def prepare_vectors(a: DeltaRuleArgs, token: int, head: int, vectors: Pointer) -> None:
    group = head // a.heads_per_group
    l2_norm(row(a.q, token, group), a.key_width, a.scale, vectors + QUERY * a.pitch)
    l2_norm(row(a.k, token, group), a.key_width, np.float32(1), vectors + KEY * a.pitch)
    forget = row(a.forget, token, head)
    bias = row(a.decay_bias, head)
    alpha = splat(0)
    for c in range(0, a.key_width, LANES):
        if a.decays_by_channel or c == 0:
            remaining = a.key_width - c
            x = (
                load(forget + c, remaining) + load(bias + c, remaining)
                if a.decays_by_channel
                else splat(forget[0]) + bias[0]
            )
            alpha = exp(softplus(x) * -a.decay_rates[head])
        store(vectors + (ALPHA * a.pitch + c), alpha)
        store(vectors + (DECAYED_KEY * a.pitch + c), alpha * load(vectors + (KEY * a.pitch + c)))


@inline
def run_strip(a: DeltaRuleArgs, first: int, end: int, head: int, column: int, state: Pointer, scratch: Pointer) -> None:
    """Take one strip of a state through the tokens from `first` up to `end`. `state` is the strip before them.

    The pass that adds one token also computes `predicted`, the value that the state gives for the next token's key:
    k @ (alpha * M).
    """
    scan = a.scan
    strip_offset = column * a.key_width
    strip_size = STRIP * a.key_width
    vectors = scratch + a.regions.vectors
    working = scratch + (a.regions.working + strip_offset)
    predicted = splat(0)
    for i in range(a.key_width):
        prefetch_stream(state, strip_size + i * STRIP)
        predicted = fma(load(state + i * STRIP), vectors[DECAYED_KEY * a.pitch + i], predicted)
    for token in range(first, end):
        indices = row(scan.state_indices, token)
        next_vectors = vectors + NUM_VECTORS * a.pitch * (token + 1 < end)
        error = load(row(a.v, token, head) + column, a.value_width - column) - predicted
        delta = error * logistic(splat(row(a.write, token)[head]))
        running = indices[WRITE_RUNNING]
        target = working if running == NONE else row(scan.states, running, head) + strip_offset
        result = splat(0)
        predicted = splat(0)
        for i in range(a.key_width):
            updated = fma(delta, vectors[KEY * a.pitch + i], load(state + i * STRIP) * vectors[ALPHA * a.pitch + i])
            store(target + i * STRIP, updated)
            result = fma(updated, vectors[QUERY * a.pitch + i], result)
            predicted = fma(updated, next_vectors[DECAYED_KEY * a.pitch + i], predicted)
        store(row(scan.out, token, head) + column, result, a.value_width - column)
        if indices[WRITE_SNAPSHOT] != NONE:
            copy(target, row(scan.states, indices[WRITE_SNAPSHOT], head) + strip_offset, strip_size)
        state = target
        vectors = next_vectors


def delta_rule_kernel(a: DeltaRuleArgs, task: int, address: int) -> None:
    scan = a.scan
    sequence, head = divmod(task, a.heads)
    scratch = floats_at(address)
    working = scratch + a.regions.working
    first = skip_stateless_tokens(scan, sequence, head, 0, a.value_width)
    sequence_end = scan.cu_seqlens_q[sequence + 1]
    while first < sequence_end:
        # A block of tokens ends before the next one that reads a state.
        end = first + 1
        while end < min(sequence_end, first + BLOCK) and row(scan.state_indices, end)[READ] == NONE:
            end += 1
        for token in range(first, end):
            prepare_vectors(a, token, head, scratch + (a.regions.vectors + (token - first) * NUM_VECTORS * a.pitch))

        source = row(scan.state_indices, first)[READ]
        if source == ZEROS:
            for i in range(0, a.state_size, LANES):
                store(working + i, splat(0))
        elif source == NONE:
            source = row(scan.state_indices, first - 1)[WRITE_RUNNING]
        state = row(scan.states, source, head) if source >= 0 else working
        for column in range(0, a.value_width, STRIP):
            run_strip(a, first, end, head, column, state + column * a.key_width, scratch)
        first = end


@implements(Ops.delta_rule)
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
) -> None:
    _, groups, key_width = q.shape
    _, heads, value_width = v.shape
    pitch = key_width + -key_width % LANES
    state_size = math.prod(states.shape[2:])
    regions, scratch = partition(DeltaScratch(vectors=BLOCK * NUM_VECTORS * pitch, working=state_size))
    arguments = DeltaRuleArgs(
        scan=Scan(batch.cu_seqlens_q, batch.moves, states, out),
        q=q,
        k=k,
        v=v,
        forget=forget,
        write=write,
        decay_rates=decay.rates,
        decay_bias=decay.bias,
        decays_by_channel=forget.shape[2] > 1,
        scale=1 / math.sqrt(key_width),
        heads=heads,
        heads_per_group=heads // groups,
        key_width=key_width,
        value_width=value_width,
        pitch=pitch,
        state_size=state_size,
        regions=regions,
    )
    launch(delta_rule_kernel, len(batch.q_lens) * heads, arguments, scratch)

"""The short convolution and the gated delta rule. A program keeps part of one sequence's state in its registers."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels import operands, state_indices
from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import Decay
from latentserve.kernels.triton.runtime.launch import Launcher, blocks, kernel
from latentserve.kernels.triton.runtime.numerics import narrow, widen
from latentserve.kernels.triton.runtime.policy import Tiles

NONE, STRIP, UNIT_EPS = map(tl.constexpr, (state_indices.NONE, operands.STRIP, operands.UNIT_EPS))
CHANNELS = 128


@triton.jit
def read_state(held: tl.tensor, states: tl.tensor, slot: tl.tensor, SIZE: tl.constexpr, live: tl.tensor) -> tl.tensor:
    if slot >= 0:
        held = tl.load(states + slot.to(tl.int64) * SIZE, mask=live, other=0.0)
    elif slot != NONE:
        held = tl.zeros_like(held)
    return held


@triton.jit
def write_state(held: tl.tensor, states: tl.tensor, move: tl.tensor, SIZE: tl.constexpr, live: tl.tensor) -> None:
    for write in tl.static_range(1, 3):
        slot = tl.load(move + write)
        if slot >= 0:
            tl.store(states + slot.to(tl.int64) * SIZE, held, mask=live)


@kernel
def convolve_kernel(
    x_ptr: tl.tensor,
    X_STRIDE: tl.constexpr,
    taps_ptr: tl.tensor,
    TAPS_STRIDE: tl.constexpr,
    bias_ptr: tl.tensor,
    states_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cu_seqlens_q: tl.tensor,
    all_moves: tl.tensor,
    SILU: tl.constexpr,
    C: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live, states, taps = columns < C, states_ptr + columns, taps_ptr + columns
    bias = tl.zeros([COLUMNS], tl.float32) if bias_ptr is None else tl.load(bias_ptr + columns, mask=live)
    third, second, first = tl.zeros_like(bias), tl.zeros_like(bias), tl.zeros_like(bias)  # tokens back
    reads = 0
    for token in range(tl.load(cu_seqlens_q + sequence), tl.load(cu_seqlens_q + sequence + 1)):
        move, at = all_moves + 3 * token, tl.cast(token, tl.int64)
        slot, x = tl.load(move), widen(tl.load(x_ptr + at * X_STRIDE + columns, mask=live))
        reads += (slot != NONE).to(tl.int32)
        third = read_state(third, states, slot, 3 * C, live)
        second = read_state(second, states + C, slot, 3 * C, live)
        first = read_state(first, states + 2 * C, slot, 3 * C, live)
        y = bias + third * tl.load(taps, mask=live) + second * tl.load(taps + TAPS_STRIDE, mask=live)
        y = y + first * tl.load(taps + 2 * TAPS_STRIDE, mask=live) + x * tl.load(taps + 3 * TAPS_STRIDE, mask=live)
        y = y / (1 + tl.exp(-y)) if SILU else y
        if reads == 0:
            y = tl.zeros_like(y)
        tl.store(out_ptr + at * C + columns, narrow(y, out_ptr.dtype.element_ty), mask=live)
        third, second, first = second, first, x
        write_state(third, states, move, 3 * C, live)
        write_state(second, states + C, move, 3 * C, live)
        write_state(first, states + 2 * C, move, 3 * C, live)


def convolve(
    launch: Launcher, x: Tensor, taps: Tensor, states: Tensor, batch: Batch, bias: Tensor | None, silu: bool
) -> Tensor:
    out, grid = x.new_empty(x.shape), (len(batch.q_lens), blocks(x.shape[1], CHANNELS))
    tensors = x, x.stride(0), taps, taps.stride(0), bias, states, out, batch.cu_seqlens_q, batch.moves
    launch(convolve_kernel, grid, Tiles(1, CHANNELS, warps=4, stages=1), *tensors, silu, x.shape[1], CHANNELS)
    return out


@triton.jit
def at_unit_length(places: tl.tensor, live: tl.tensor) -> tl.tensor:
    x = widen(tl.load(places, mask=live, other=0.0))
    return x / tl.sqrt(tl.sum(x * x) + UNIT_EPS)


@kernel
def delta_rule_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    forget: tl.tensor,
    write: tl.tensor,
    STRIDES: tl.constexpr,
    rates: tl.tensor,
    bias: tl.tensor,
    states_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cu_seqlens_q: tl.tensor,
    all_moves: tl.tensor,
    BY_ROW: tl.constexpr,
    H: tl.constexpr,
    EACH: tl.constexpr,
    D: tl.constexpr,
    V: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """STRIDES are those of the first five operands, by token and then by head."""
    sequence, head, strip = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    rows, columns = tl.arange(0, ROWS), strip * STRIP + tl.arange(0, STRIP)
    STRIPS: tl.constexpr = (V + STRIP - 1) // STRIP
    states = states_ptr + ((head * STRIPS + strip) * D + rows[:, None]) * STRIP + tl.arange(0, STRIP)[None, :]
    live, own = rows < D, rows if BY_ROW else rows * 0
    rate, shift = tl.load(rates + head), tl.load(bias + head * (D if BY_ROW else 1) + own, mask=live, other=0.0)
    matrix, reads = tl.zeros([ROWS, STRIP], tl.float32), 0
    for token in range(tl.load(cu_seqlens_q + sequence), tl.load(cu_seqlens_q + sequence + 1)):
        move, at = all_moves + 3 * token, tl.cast(token, tl.int64)
        reads += (tl.load(move) != NONE).to(tl.int32)
        matrix = read_state(matrix, states, tl.load(move), H * STRIPS * D * STRIP, live[:, None])
        query = at_unit_length(q + at * STRIDES[0] + head // EACH * STRIDES[1] + rows, live)
        key = at_unit_length(k + at * STRIDES[2] + head // EACH * STRIDES[3] + rows, live)
        value = widen(tl.load(v + at * STRIDES[4] + head * STRIDES[5] + columns, mask=columns < V, other=0.0))
        x = widen(tl.load(forget + at * STRIDES[6] + head * STRIDES[7] + own, mask=live, other=0.0)) + shift
        u = tl.exp(-tl.abs(x))  # ln(1 + u), with what the sum's rounding loses put back
        softplus = tl.where(x > 0, x, 0.0) + tl.log(1 + u) + (u - ((1 + u) - 1)) / (1 + u)
        matrix *= tl.exp(-rate * softplus)[:, None]
        strength = 1 / (1 + tl.exp(-widen(tl.load(write + at * STRIDES[8] + head * STRIDES[9]))))
        matrix += key[:, None] * (strength * (value - tl.sum(key[:, None] * matrix, axis=0)))[None, :]
        result = tl.sum(query[:, None] * matrix, axis=0) * D**-0.5
        if reads == 0:
            result = tl.zeros_like(result)
        tl.store(out_ptr + (at * H + head) * V + columns, narrow(result, out_ptr.dtype.element_ty), mask=columns < V)
        write_state(matrix, states, move, H * STRIPS * D * STRIP, live[:, None])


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
) -> Tensor:
    (_, heads, width), depth, inputs, out = v.shape, q.shape[2], (q, k, v, forget, write), q.new_empty(v.shape)
    rows, strides = triton.next_power_of_2(depth), tuple(stride for one in inputs for stride in one.stride()[:2])
    tensors = decay.rates, decay.bias.contiguous(), states, out, batch.cu_seqlens_q, batch.moves
    sizes = forget.shape[2] > 1, heads, heads // q.shape[1], depth, width, rows
    grid, tiles = (len(batch.q_lens), heads, states.shape[2]), Tiles(rows, operands.STRIP, warps=2, stages=1)
    launch(delta_rule_kernel, grid, tiles, *inputs, strides, *tensors, *sizes)
    return out

"""The recurrent layers: the short causal convolution, and the gated delta rule of linear attention.

A program keeps part of one sequence's state in its registers, and goes a token at a time. Each token has three state
indices. The first names the state that is read before the token, and the others name those that are written after it.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels import operands
from latentserve.kernels.batch import Batch
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import Decay
from latentserve.kernels.ops import Ops
from latentserve.kernels.state_indices import NONE
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, kernel, row_arguments
from latentserve.kernels.triton.runtime.numerics import round_to, to_float32
from latentserve.kernels.triton.runtime.policy import TileConfig

NO_STATE = tl.constexpr(NONE)
STRIP = tl.constexpr(operands.STRIP)  # the columns of the delta rule's state that one program has
L2_NORM_EPS = tl.constexpr(operands.UNIT_EPS)
CONVOLUTION_CONFIG = TileConfig(block_m=1, block_n=128)


@triton.jit
def read_state(state: tl.tensor, states: tl.tensor, index: tl.tensor, SIZE: tl.constexpr, mask: tl.tensor) -> tl.tensor:
    """Return the stored state with this index. The index ZEROS gives zeros, and NONE gives `state` unchanged."""
    if index >= 0:
        state = tl.load(states + index.to(tl.int64) * SIZE, mask=mask, other=0.0)
    elif index != NO_STATE:
        state = tl.zeros_like(state)
    return state


@triton.jit
def write_state(state: tl.tensor, states: tl.tensor, indices: tl.tensor, SIZE: tl.constexpr, mask: tl.tensor) -> None:
    """Store the running state wherever the last two of a token's state indices say."""
    for write in tl.static_range(1, 3):
        index = tl.load(indices + write)
        if index >= 0:
            tl.store(states + index.to(tl.int64) * SIZE, state, mask=mask)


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
    state_indices: tl.tensor,
    SILU: tl.constexpr,
    C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each program takes some channels of one sequence. Its state is their last three inputs."""
    sequence = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = columns < C
    states = states_ptr + columns
    taps = taps_ptr + columns
    bias = tl.zeros([BLOCK_N], tl.float32) if bias_ptr is None else tl.load(bias_ptr + columns, mask=mask)
    three_back = tl.zeros_like(bias)
    two_back = tl.zeros_like(bias)
    one_back = tl.zeros_like(bias)
    num_reads = 0  # the tokens before a sequence's first read give zeros
    for token in range(tl.load(cu_seqlens_q + sequence), tl.load(cu_seqlens_q + sequence + 1)):
        indices = state_indices + 3 * token
        row = tl.cast(token, tl.int64)
        source = tl.load(indices)
        x = to_float32(tl.load(x_ptr + row * X_STRIDE + columns, mask=mask))
        num_reads += (source != NO_STATE).to(tl.int32)
        three_back = read_state(three_back, states, source, 3 * C, mask)
        two_back = read_state(two_back, states + C, source, 3 * C, mask)
        one_back = read_state(one_back, states + 2 * C, source, 3 * C, mask)

        y = bias + three_back * tl.load(taps, mask=mask)
        y += two_back * tl.load(taps + TAPS_STRIDE, mask=mask)
        y += one_back * tl.load(taps + 2 * TAPS_STRIDE, mask=mask)
        y += x * tl.load(taps + 3 * TAPS_STRIDE, mask=mask)
        if SILU:
            y = y / (1 + tl.exp(-y))
        if num_reads == 0:
            y = tl.zeros_like(y)
        tl.store(out_ptr + row * C + columns, round_to(y, out_ptr.dtype.element_ty), mask=mask)

        three_back, two_back, one_back = two_back, one_back, x
        write_state(three_back, states, indices, 3 * C, mask)
        write_state(two_back, states + C, indices, 3 * C, mask)
        write_state(one_back, states + 2 * C, indices, 3 * C, mask)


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
    channels = x.shape[1]
    launch(
        convolve_kernel,
        (len(batch.q_lens), cdiv(channels, CONVOLUTION_CONFIG.block_n)),
        CONVOLUTION_CONFIG,
        **row_arguments("x", x),
        **row_arguments("taps", taps),
        bias_ptr=bias,
        states_ptr=states,
        out_ptr=out,
        cu_seqlens_q=batch.cu_seqlens_q,
        state_indices=batch.moves,
        SILU=silu,
        C=channels,
        BLOCK_N=CONVOLUTION_CONFIG.block_n,
    )


@triton.jit
def load_l2_normalized(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = to_float32(tl.load(pointers, mask=mask, other=0.0))
    return x / tl.sqrt(tl.sum(x * x) + L2_NORM_EPS)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    lost_in_sum = small - ((1 + small) - 1)  # putting it back makes this a log1p
    return tl.where(x > 0, x, 0.0) + tl.log(1 + small) + lost_in_sum / (1 + small)


@kernel
def delta_rule_kernel(
    q: tl.tensor,
    Q_STRIDES: tl.constexpr,
    k: tl.tensor,
    K_STRIDES: tl.constexpr,
    v: tl.tensor,
    V_STRIDES: tl.constexpr,
    forget: tl.tensor,
    FORGET_STRIDES: tl.constexpr,
    write: tl.tensor,
    WRITE_STRIDES: tl.constexpr,
    decay_rates: tl.tensor,
    decay_bias: tl.tensor,
    states_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cu_seqlens_q: tl.tensor,
    state_indices: tl.tensor,
    DECAY_BY_CHANNEL: tl.constexpr,
    H: tl.constexpr,
    HEADS_PER_KEY: tl.constexpr,
    D: tl.constexpr,
    V: tl.constexpr,
    PADDED_D: tl.constexpr,
) -> None:
    """Each program takes a [D, STRIP] part of one head's state. Strides are by token and then by head."""
    STRIPS: tl.constexpr = (V + STRIP - 1) // STRIP
    STATE_SIZE: tl.constexpr = H * STRIPS * D * STRIP
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    strip = tl.program_id(2)
    channels = tl.arange(0, PADDED_D)
    columns = strip * STRIP + tl.arange(0, STRIP)
    states = states_ptr + ((head * STRIPS + strip) * D + channels[:, None]) * STRIP + tl.arange(0, STRIP)[None, :]
    mask = channels < D
    decay_channels = channels if DECAY_BY_CHANNEL else channels * 0
    rate = tl.load(decay_rates + head)
    bias = tl.load(decay_bias + head * (D if DECAY_BY_CHANNEL else 1) + decay_channels, mask=mask, other=0.0)
    state = tl.zeros([PADDED_D, STRIP], tl.float32)
    num_reads = 0  # the tokens before a sequence's first read give zeros
    for token in range(tl.load(cu_seqlens_q + sequence), tl.load(cu_seqlens_q + sequence + 1)):
        indices = state_indices + 3 * token
        row = tl.cast(token, tl.int64)
        num_reads += (tl.load(indices) != NO_STATE).to(tl.int32)
        state = read_state(state, states, tl.load(indices), STATE_SIZE, mask[:, None])
        query = load_l2_normalized(q + row * Q_STRIDES[0] + head // HEADS_PER_KEY * Q_STRIDES[1] + channels, mask)
        key = load_l2_normalized(k + row * K_STRIDES[0] + head // HEADS_PER_KEY * K_STRIDES[1] + channels, mask)
        value = to_float32(tl.load(v + row * V_STRIDES[0] + head * V_STRIDES[1] + columns, mask=columns < V, other=0.0))

        forget_ptrs = forget + row * FORGET_STRIDES[0] + head * FORGET_STRIDES[1] + decay_channels
        forget_gate = softplus(to_float32(tl.load(forget_ptrs, mask=mask, other=0.0)) + bias)
        state *= tl.exp(-rate * forget_gate)[:, None]
        beta = 1 / (1 + tl.exp(-to_float32(tl.load(write + row * WRITE_STRIDES[0] + head * WRITE_STRIDES[1]))))
        state += key[:, None] * (beta * (value - tl.sum(key[:, None] * state, axis=0)))[None, :]

        output = tl.sum(query[:, None] * state, axis=0) * D**-0.5
        if num_reads == 0:
            output = tl.zeros_like(output)
        tl.store(out_ptr + (row * H + head) * V + columns, round_to(output, out_ptr.dtype.element_ty), mask=columns < V)
        write_state(state, states, indices, STATE_SIZE, mask[:, None])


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
    _, heads, value_width = v.shape
    _, key_heads, key_width = q.shape
    config = TileConfig(block_m=triton.next_power_of_2(key_width), block_n=operands.STRIP, num_warps=2)
    launch(
        delta_rule_kernel,
        (len(batch.q_lens), heads, states.shape[2]),
        config,
        q=q,
        Q_STRIDES=q.stride()[:2],
        k=k,
        K_STRIDES=k.stride()[:2],
        v=v,
        V_STRIDES=v.stride()[:2],
        forget=forget,
        FORGET_STRIDES=forget.stride()[:2],
        write=write,
        WRITE_STRIDES=write.stride()[:2],
        decay_rates=decay.rates,
        decay_bias=decay.bias.contiguous(),
        states_ptr=states,
        out_ptr=out,
        cu_seqlens_q=batch.cu_seqlens_q,
        state_indices=batch.moves,
        DECAY_BY_CHANNEL=forget.shape[2] > 1,
        H=heads,
        HEADS_PER_KEY=heads // key_heads,
        D=key_width,
        V=value_width,
        PADDED_D=config.block_m,
    )

"""The GEMM with its fused norm, bias, gate and residual; MLA's THD and HTR projections; and the embedding lookup.

Weights are [N, C], so the GEMM's K is C. They are the left operand of each dot: it is the one that Hopper takes from
registers, where quantised weights are unpacked, and it leaves the tokens on the side that may be as short as 16.

A GEMM has a build for each `policy.Phase`, and all add along K in the same order. A matrix with few outputs uses
split-K, and its shape alone decides the splits. They are added in order, by one program or by a second launch. So a
row's sum does not depend on how many rows there are.
"""

import math
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import Matrix, Norm
from latentserve.kernels.ops import Ops
from latentserve.kernels.triton.dequantize import SUM_GAIN, dequantize_tile, input_channels, load_balance, load_values
from latentserve.kernels.triton.elementwise import gated_activation
from latentserve.kernels.triton.gemm_inputs import can_fuse_norm, prepare_inputs
from latentserve.kernels.triton.norm import FUSED_NORM_BLOCK, norm_arguments, normalise, row_statistics
from latentserve.kernels.triton.quantization import TILE_K, layout_of
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import (
    Launcher,
    cdiv,
    head_arguments,
    head_row_ptrs,
    kernel,
    row_arguments,
)
from latentserve.kernels.triton.runtime.numerics import dot, load_rows, round_to, store_rows, to_float32

MIN_TILE = tl.constexpr(policy.MIN_TILE)
QUANTIZED_TILE_K = tl.constexpr(TILE_K)

# The main loop, which the experts share. LAYOUT is a quantised weight's `quantization.Layout`, or None for floats.


@triton.jit
def load_weights(
    weight_ptr: tl.tensor,
    k_start: tl.tensor,
    outputs: tl.tensor,
    output_mask: tl.tensor,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Load an [outputs, BLOCK_K] tile of weights."""
    if LAYOUT is None:
        tile = load_rows(weight_ptr + outputs.to(tl.int64) * C, output_mask, k_start + tl.arange(0, BLOCK_K), C)
    else:
        tile = dequantize_tile((weight_ptr, k_start, outputs, output_mask), C, BLOCK_K, LAYOUT)
    return tile


@triton.jit
def accumulate(
    x_rows: tl.tensor,
    row_mask: tl.tensor,
    weight_ptr: tl.tensor,
    outputs: tl.tensor,
    k_start: tl.tensor,
    norm: tl.tuple,
    N: tl.constexpr,
    C: tl.constexpr,
    K_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
    GATE: tl.constexpr,
    norm_weight_ptr: tl.tensor = None,
    norm_bias_ptr: tl.tensor = None,
) -> tl.tuple:
    """Return x @ weight.T over K_SIZE inputs from `k_start`, for some outputs and, under a GATE, their up projections.

    For a fused norm, `norm` has the rows' statistics. For a quantised weight, x comes from `prepare_inputs`.
    """
    X_WIDTH: tl.constexpr = C if LAYOUT is None else (C + QUANTIZED_TILE_K - 1) // QUANTIZED_TILE_K * QUANTIZED_TILE_K
    acc = tl.full((outputs.shape[0], x_rows.shape[0]), 0.0, tl.float32)
    up_acc = acc
    for offset in range(0, K_SIZE, BLOCK_K):
        inputs = k_start + offset + tl.arange(0, BLOCK_K)
        x = load_rows(x_rows, row_mask, inputs, X_WIDTH)
        if norm_weight_ptr is not None:
            x = normalise(x, norm, norm_weight_ptr, norm_bias_ptr, inputs, C)
        x = tl.trans(round_to(x, weight_ptr.dtype.element_ty))
        weights = load_weights(weight_ptr, k_start + offset, outputs, outputs < N, C, BLOCK_K, LAYOUT)
        acc = dot(weights, x, acc)
        if GATE is not None:
            up_weights = load_weights(weight_ptr, k_start + offset, outputs + N, outputs < N, C, BLOCK_K, LAYOUT)
            up_acc = dot(up_weights, x, up_acc)
        if LAYOUT is not None and x_rows.shape[0] == MIN_TILE:
            # Touching the sums makes Triton wait for each wgmma. To let a short one run on, it would copy every weight.
            acc += 0.0
            up_acc += 0.0
    if LAYOUT is not None and LAYOUT.scales_pairs:
        acc *= SUM_GAIN
        up_acc *= SUM_GAIN
    return tl.trans(acc), tl.trans(up_acc)


@triton.jit
def bias_and_gate(
    acc: tl.tensor, up_acc: tl.tensor, bias_ptr: tl.tensor, outputs: tl.tensor, N: tl.constexpr, GATE: tl.constexpr
) -> tl.tensor:
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + outputs, mask=outputs < N)[None, :]
        if GATE is not None:
            up_acc += tl.load(bias_ptr + N + outputs, mask=outputs < N)[None, :]
    if GATE is not None:
        acc = gated_activation(acc, up_acc, GATE)
    return acc


@triton.jit
def gemm_tile(
    x_rows: tl.tensor,
    row_mask: tl.tensor,
    weight_ptr: tl.tensor,
    outputs: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
    GATE: tl.constexpr = None,
    bias_ptr: tl.tensor = None,
) -> tl.tensor:
    """Return gate(x @ weight.T + bias) for some outputs, over the whole of K."""
    acc, up_acc = accumulate(x_rows, row_mask, weight_ptr, outputs, 0, None, N, C, C, BLOCK_K, LAYOUT, GATE)
    return bias_and_gate(acc, up_acc, bias_ptr, outputs, N, GATE)


def shape_of(weight: Matrix) -> policy.GemmShape:
    shape = policy.GemmShape(weight.values.itemsize, weight.outputs, weight.shape[-1], bool(weight.gated))
    layout = layout_of(weight)
    return shape._replace(bits=layout.bits, scales_pairs=layout.scales_pairs) if layout else shape


def gemm_constants(weight: Matrix, config: policy.TileConfig) -> dict[str, Any]:
    """Return the constants that describe a weight and its tiles to a kernel."""
    tile = {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n, "BLOCK_K": config.block_k}
    return {"N": weight.outputs, "C": weight.shape[-1], "LAYOUT": layout_of(weight), **tile}


def needs_prepared_inputs(x: Tensor, weight: Matrix, phase: policy.Phase) -> bool:
    """Return whether x takes a launch before the GEMM. A decode step's programs round it themselves, to save one."""
    return bool(layout_of(weight)) or (phase == "prompt" and x.dtype != weight.values.dtype)


# Linear layers


@triton.jit
def add_residual_and_store(
    y: tl.tensor,
    first_token: tl.tensor,
    num_tokens: tl.tensor,
    outputs: tl.tensor,
    residual_ptr: tl.tensor,
    RESIDUAL_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Store a tile plus its residual. A large one goes in parts, as registers cannot hold all of its residual too."""
    if residual_ptr is not None and y.shape[0] * y.shape[1] > 64 * 128:
        HALF: tl.constexpr = y.shape[0] // 2
        halves = tl.split(tl.permute(tl.reshape(y, (2, HALF, y.shape[1])), (1, 2, 0)))
        for half in tl.static_range(2):
            first = first_token + half * HALF
            add_residual_and_store(
                halves[half], first, num_tokens, outputs, residual_ptr, RESIDUAL_STRIDE, out_ptr, OUT_STRIDE, N
            )
    else:
        tokens = first_token + tl.arange(0, y.shape[0])
        if residual_ptr is not None:
            y += to_float32(load_rows(residual_ptr + tokens * RESIDUAL_STRIDE, tokens < num_tokens, outputs, N))
        store_rows(out_ptr + tokens * OUT_STRIDE, tokens < num_tokens, outputs, N, y)


@kernel
def linear_kernel(
    x_ptr: tl.tensor,
    X_STRIDE: tl.constexpr,
    residual_ptr: tl.tensor,
    RESIDUAL_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    eps: tl.float32,
    partials_ptr: tl.tensor,
    num_tokens: tl.int32,
    GATE: tl.constexpr,
    SPLIT_K: tl.constexpr,
    K_SIZE: tl.constexpr,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Each program computes one tile of the output, over all splits of K, which have K_SIZE inputs each.

    If the grid's third axis is above 1, a program takes one split instead, and `add_splits_kernel` adds them up.
    """
    first_token = tl.program_id(0).to(tl.int64) * BLOCK_M
    tokens = first_token + tl.arange(0, BLOCK_M)
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    x_rows = x_ptr + tokens * X_STRIDE
    row_mask = tokens < num_tokens
    norm = None
    if norm_weight_ptr is not None:
        norm = row_statistics(x_rows, row_mask, eps, norm_bias_ptr is not None, C, FUSED_NORM_BLOCK)
    if SPLIT_K == 1:
        acc, up_acc = accumulate(
            x_rows,
            row_mask,
            weight_ptr,
            outputs,
            0,
            norm,
            N,
            C,
            C,
            BLOCK_K,
            LAYOUT,
            GATE,
            norm_weight_ptr,
            norm_bias_ptr,
        )
    else:
        acc = tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)
        up_acc = acc
        for split in tl.range(tl.program_id(2), SPLIT_K, tl.num_programs(2), disable_licm=True):
            split_acc, _ = accumulate(
                x_rows,
                row_mask,
                weight_ptr,
                outputs,
                split * K_SIZE,
                norm,
                N,
                C,
                K_SIZE,
                BLOCK_K,
                LAYOUT,
                None,
                norm_weight_ptr,
                norm_bias_ptr,
            )
            acc += split_acc
        if tl.num_programs(2) > 1:
            store_rows(partials_ptr + (tokens * SPLIT_K + tl.program_id(2)) * N, row_mask, outputs, N, acc)
            return
    y = bias_and_gate(acc, up_acc, bias_ptr, outputs, N, GATE)
    add_residual_and_store(y, first_token, num_tokens, outputs, residual_ptr, RESIDUAL_STRIDE, out_ptr, OUT_STRIDE, N)


@kernel
def add_splits_kernel(
    partials_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    RESIDUAL_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    bias_ptr: tl.tensor,
    num_tokens: tl.int32,
    SPLIT_K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    first_token = tl.program_id(0).to(tl.int64) * BLOCK_M
    tokens = first_token + tl.arange(0, BLOCK_M)
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    row_mask = tokens < num_tokens
    acc = tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)
    for split in range(SPLIT_K):
        acc += load_rows(partials_ptr + (tokens * SPLIT_K + split) * N, row_mask, outputs, N)
    y = bias_and_gate(acc, acc, bias_ptr, outputs, N, None)
    add_residual_and_store(y, first_token, num_tokens, outputs, residual_ptr, RESIDUAL_STRIDE, out_ptr, OUT_STRIDE, N)


@implements(Ops.linear)
def linear(
    launch: Launcher, x: Tensor, weight: Matrix, norm: Norm | None, residual: Tensor | None, out: Tensor
) -> None:
    shape = shape_of(weight)
    build = partial(_linear, x, weight, norm, residual, out)
    launch.run_build(build, policy.linear_phase(launch.card, shape, len(x)), policy.phases(shape))


def _linear(
    x: Tensor,
    weight: Matrix,
    norm: Norm | None,
    residual: Tensor | None,
    out: Tensor,
    launch: Launcher,
    phase: policy.Phase,
) -> None:
    if needs_prepared_inputs(x, weight, phase) or (norm and (phase == "prompt" or not can_fuse_norm(weight))):
        x = prepare_inputs(launch, x, weight, norm)
        norm = None
    num_tokens, outputs = out.shape
    shape = shape_of(weight)
    config = policy.linear_config(launch.card, shape, phase)
    split_k, split_size = policy.split_k(shape)
    tiles = cdiv(num_tokens, config.block_m), cdiv(outputs, config.block_n)
    splits_in_parallel = split_k > 1 and policy.leaves_card_idle(num_tokens, math.prod(tiles))
    partials = None
    if split_k > 1:  # even if it is empty, so that any number of tokens runs the same compiled kernel
        partials = x.new_empty((num_tokens if splits_in_parallel else 0, split_k, outputs), dtype=torch.float32)
    epilogue = {
        **row_arguments("residual", residual),
        **row_arguments("out", out),
        "bias_ptr": weight.bias,
        "partials_ptr": partials,
        "num_tokens": num_tokens,
        "SPLIT_K": split_k,
    }
    launch(
        linear_kernel,
        (*tiles, split_k if splits_in_parallel else 1),
        config,
        **row_arguments("x", x),
        weight_ptr=weight.values,
        **norm_arguments(norm),
        GATE=weight.gate,
        K_SIZE=split_size,
        **epilogue,
        **gemm_constants(weight, config),
    )
    if split_k > 1:
        config = policy.row_config(outputs)
        grid = cdiv(num_tokens, config.block_m), cdiv(outputs, config.block_n), int(splits_in_parallel)
        launch(add_splits_kernel, grid, config, **epilogue, N=outputs, BLOCK_M=config.block_m, BLOCK_N=config.block_n)


# The THD and HTR projections


@kernel
def project_kernel(
    x_ptr: tl.tensor,
    X_STRIDE: tl.constexpr,
    x_head_units: tl.int32,
    X_UNIT: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    out_head_units: tl.int32,
    OUT_UNIT: tl.constexpr,
    weight_ptr: tl.tensor,
    WEIGHT_STRIDE: tl.constexpr,
    num_tokens: tl.int32,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    head = tl.program_id(2)
    row_mask = tokens < num_tokens
    x_rows = head_row_ptrs(x_ptr, X_STRIDE, x_head_units, X_UNIT, tokens, head)
    y = gemm_tile(x_rows, row_mask, weight_ptr + head.to(tl.int64) * WEIGHT_STRIDE, outputs, N, C, BLOCK_K, LAYOUT)
    store_rows(head_row_ptrs(out_ptr, OUT_STRIDE, out_head_units, OUT_UNIT, tokens, head), row_mask, outputs, N, y)


def project(launch: Launcher, x: Tensor, weight: Matrix, out: Tensor) -> Tensor:
    """Run a GEMM for each head, by strides, with no transpose or copy. x [T, H, C], weight [H, N, C] -> [T, H, N]."""
    num_tokens, heads, outputs = out.shape
    config = policy.gemm_config(launch.card, shape_of(weight), "batch")
    launch(
        project_kernel,
        (cdiv(num_tokens, config.block_m), cdiv(outputs, config.block_n), heads),
        config,
        **head_arguments("x", x),
        **head_arguments("out", out),
        **row_arguments("weight", weight.values),
        num_tokens=num_tokens,
        **gemm_constants(weight, config),
    )
    return out


# The embedding


@kernel
def embed_kernel(
    token_ids: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: tl.int32,
    OUT_STRIDE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    row_mask = tokens < num_tokens
    ids = tl.load(token_ids + tokens, mask=row_mask, other=0).to(tl.int64)
    if LAYOUT is None:
        values = load_rows(table_ptr + ids * C, row_mask, columns, C)
    else:
        tile = table_ptr, tl.program_id(1) * BLOCK_N, ids, row_mask
        values = load_values(tile, C, BLOCK_N, LAYOUT, UNROTATE=LAYOUT.balance is not None)
        if LAYOUT.balance is not None:
            values *= load_balance(table_ptr, columns, C, LAYOUT)
    store_rows(out_ptr + tokens * OUT_STRIDE, row_mask, input_channels(table_ptr, columns, C, LAYOUT), C, values)


@implements(Ops.embed)
def embed(launch: Launcher, token_ids: Tensor, weight: Matrix, out: Tensor) -> None:
    num_tokens, width = out.shape
    layout = layout_of(weight)
    config = policy.TileConfig(policy.MIN_TILE, TILE_K) if layout else policy.row_config(width)
    launch(
        embed_kernel,
        (cdiv(num_tokens, config.block_m), cdiv(width, config.block_n)),
        config,
        token_ids=token_ids,
        table_ptr=weight.values,
        **row_arguments("out", out),
        num_tokens=num_tokens,
        C=width,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        LAYOUT=layout,
    )


@implements(Ops.project_k_thd)
def project_k_thd(launch: Launcher, q_nope: Tensor, w_k: Matrix, out: Tensor) -> None:
    project(launch, q_nope, w_k, out)


@implements(Ops.project_v_htr)
def project_v_htr(launch: Launcher, mixed: Tensor, w_v: Matrix, out: Tensor) -> None:
    project(launch, mixed, w_v, out)

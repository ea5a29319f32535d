"""Preparing a GEMM's activations once, so that its programs only have to copy them to the tensor cores.

One launch applies the norm and rounds to the GEMM's input type. For a quantised weight, it also applies the weight's
order of channels, its balance and its Hadamard rotation, and puts the result in the order that `dequantize.py` needs.
"""

import triton.language as tl
from torch import Tensor

from latentserve.kernels.operands import Matrix, Norm
from latentserve.kernels.triton.dequantize import hadamard_transform, input_channels, load_balance, to_tensor_core_order
from latentserve.kernels.triton.norm import norm_arguments, normalise, row_statistics
from latentserve.kernels.triton.quantization import TILE_K, layout_of
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, kernel, row_arguments
from latentserve.kernels.triton.runtime.numerics import load_rows, store_rows, to_float32


@kernel
def prepare_inputs_kernel(
    x_ptr: tl.tensor,
    X_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    eps: tl.float32,
    weight_ptr: tl.tensor,
    WEIGHT_STRIDE: tl.constexpr,
    topk_ids: tl.tensor,
    COPIES: tl.constexpr,
    C: tl.constexpr,
    WIDTH: tl.constexpr,
    NORM_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Each program writes blocks of one row. With `topk_ids`, a row of x gives COPIES rows, one for each expert."""
    row = tl.program_id(0).to(tl.int64)
    rows = row + tl.arange(0, 1)
    row_mask = tl.full((1,), True, tl.int1)
    x_rows = x_ptr + rows // COPIES * X_STRIDE
    if topk_ids is not None:
        weight_ptr += tl.load(topk_ids + row).to(tl.int64) * WEIGHT_STRIDE
    if norm_weight_ptr is not None:
        statistics = row_statistics(x_rows, row_mask, eps, norm_bias_ptr is not None, C, NORM_BLOCK)
    for block in range(tl.program_id(1), (WIDTH + BLOCK - 1) // BLOCK, tl.num_programs(1)):
        k = block * BLOCK + tl.arange(0, BLOCK)
        channels = input_channels(weight_ptr, k, C, LAYOUT)
        x = to_float32(load_rows(x_rows, row_mask, channels, C))
        if norm_weight_ptr is not None:
            x = normalise(x, statistics, norm_weight_ptr, norm_bias_ptr, channels, C)
        if LAYOUT is not None:
            if LAYOUT.balance is not None:
                x = hadamard_transform(x * load_balance(weight_ptr, k, C, LAYOUT))
            x = to_tensor_core_order(x, LAYOUT)
        store_rows(out_ptr + rows * WIDTH, row_mask, k, WIDTH, x)


def can_fuse_norm(weight: Matrix) -> bool:
    """Return whether a GEMM's programs may each apply the norm themselves, to save a launch."""
    return not layout_of(weight) and weight.shape[-1] <= policy.MAX_FUSED_NORM_WIDTH


def prepare_inputs(
    launch: Launcher, x: Tensor, weight: Matrix, norm: Norm | None = None, topk_ids: Tensor | None = None
) -> Tensor:
    """Prepare x [T, C] for a GEMM with this weight. For a quantised one, C is padded to whole tiles.

    For a stack of experts, `topk_ids` names the expert of each assignment. If the experts ask different things of their
    inputs, the result has a row for each assignment.
    """
    inputs = x.shape[1]
    layout = layout_of(weight)
    if not layout or (layout.balance is None and layout.order is None):
        topk_ids = None
    num_rows = len(x) if topk_ids is None else topk_ids.numel()
    width = cdiv(inputs, TILE_K) * TILE_K if layout else inputs
    out = x.new_empty((num_rows, width), dtype=weight.values.dtype)
    config = policy.gemm_inputs_config(width)
    launch(
        prepare_inputs_kernel,
        (num_rows, 1 if norm else cdiv(width, config.block_n)),
        config,
        **row_arguments("x", x),
        out_ptr=out,
        **norm_arguments(norm),
        **row_arguments("weight", weight.values if layout else None),
        topk_ids=topk_ids,
        COPIES=num_rows // max(1, len(x)),
        C=inputs,
        WIDTH=width,
        NORM_BLOCK=policy.FUSED_NORM_BLOCK if can_fuse_norm(weight) else config.block_n,  # for the fused norm's bits
        BLOCK=config.block_n,
        LAYOUT=layout,
    )
    return out

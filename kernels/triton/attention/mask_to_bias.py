"""Turning a boolean mask into a bias."""

import torch
import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import filter_value
from latentserve.kernels.triton.runtime.launch import Launcher, blocks, kernel
from latentserve.kernels.triton.runtime.numerics import narrow
from latentserve.kernels.triton.runtime.policy import FLAT_TILES


@kernel
def mask_to_bias_kernel(
    visible: tl.tensor,
    batch_stride: tl.int64,
    head_stride: tl.int64,
    query_stride: tl.int64,
    key_stride: tl.int64,
    out_ptr: tl.tensor,
    size: tl.int64,
    num_heads: tl.int64,
    num_queries: tl.int64,
    num_keys: tl.int64,
    FILTER: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * STEP
    while first < size:
        places = first + tl.arange(0, STEP)
        rows, keys = places // num_keys, places % num_keys
        planes, queries = rows // num_queries, rows % num_queries
        source = planes // num_heads * batch_stride + planes % num_heads * head_stride
        seen = tl.load(visible + source + queries * query_stride + keys * key_stride, mask=places < size)
        bias = tl.where(seen != 0, 0.0, tl.full((STEP,), FILTER, tl.float32))
        tl.store(out_ptr + places, narrow(bias, out_ptr.dtype.element_ty), mask=places < size)
        first += tl.num_programs(0).to(tl.int64) * STEP


def mask_to_bias(launch: Launcher, visible: Tensor, out: Tensor, max_programs: int) -> Tensor:
    """visible [B, H, Tq, Tk], with a stride of 0 on each axis that is broadcast."""
    step = FLAT_TILES.columns
    grid = (min(blocks(out.numel(), step), max_programs),)
    operands = visible.view(torch.uint8), *visible.stride(), out, out.numel(), *out.shape[1:]
    launch(mask_to_bias_kernel, grid, FLAT_TILES, *operands, filter_value(out.dtype), step)
    return out

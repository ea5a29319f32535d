"""Multi-LoRA in two launches, as in Punica's BGMV: shrink to the ranks, and expand to the outputs.

A program takes one row, and finds its adapter's factors by their addresses in the bank's table. Ranks are not
constants, so a new adapter compiles nothing.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels import low_rank as layout
from latentserve.kernels.dispatch import implements
from latentserve.kernels.low_rank import Bank
from latentserve.kernels.ops import Ops
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, kernel
from latentserve.kernels.triton.runtime.policy import LIST_CONFIG, WARP, TileConfig

BLOCK_N = tl.constexpr(layout.COLUMNS)
BLOCK_RANKS = tl.constexpr(layout.RANKS)
BLOCK_K = tl.constexpr(256)
# The words of an adapter's entry in the table
ENTRY, RANK, DOWN, UP, SPANS = map(tl.constexpr, (layout.ENTRY, layout.RANK, layout.DOWN, layout.UP, layout.SPANS))
# The expand kernel adds to its output in place. It has no spare warp, whose reads would race with the others' writes.
EXPAND_CONFIG = TileConfig(block_m=1, block_n=layout.COLUMNS, num_warps=layout.COLUMNS // WARP)


@triton.jit
def find_factor(address_and_stride: tl.tensor, experts: tl.tensor, row: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Return a pointer to the row's own matrix of a LoRA factor: that of its expert, or else of its head."""
    matrix = row % heads if experts is None else tl.load(experts + row)
    return tl.load(address_and_stride).to(tl.pointer_type(tl.float32)) + matrix * tl.load(address_and_stride + 1)


@kernel
def low_rank_down_kernel(
    x: tl.tensor,
    token_stride: tl.int64,
    head_stride: tl.int64,
    table: tl.tensor,
    lora_indices: tl.tensor,
    experts: tl.tensor,
    shrunk: tl.tensor,
    max_rank: tl.int32,
    heads: tl.int32,
    width: tl.int32,
    IS_EMBEDDING: tl.constexpr,
) -> None:
    """Each program multiplies one row by some ranks of LoRA's A. For an embedding, the row is a token id."""
    row = tl.program_id(0).to(tl.int64)
    first_rank = tl.program_id(1) * BLOCK_RANKS
    entry = table + tl.load(lora_indices + row // heads) * ENTRY
    ranks = first_rank + tl.arange(0, BLOCK_RANKS)
    if first_rank >= tl.load(entry + RANK):
        return
    a_rows = find_factor(entry + DOWN, experts, row, heads) + ranks.to(tl.int64) * width
    x_row = x + row // heads * token_stride + row % heads * head_stride
    if IS_EMBEDDING:
        sums = tl.load(a_rows + tl.load(x_row))
    else:
        acc = tl.full((BLOCK_RANKS, BLOCK_K), 0.0, tl.float32)
        for k_start in range(0, width, BLOCK_K):
            inputs = k_start + tl.arange(0, BLOCK_K)[None, :]
            values = tl.load(x_row + inputs, mask=inputs < width, other=0.0)
            acc += values * tl.load(a_rows[:, None] + inputs, mask=inputs < width, other=0.0)
        sums = tl.sum(acc, 1)
    tl.store(shrunk + row * max_rank + ranks, sums)


@kernel
def low_rank_up_kernel(
    out: tl.tensor,
    token_stride: tl.int64,
    head_stride: tl.int64,
    table: tl.tensor,
    lora_indices: tl.tensor,
    experts: tl.tensor,
    shrunk: tl.tensor,
    max_rank: tl.int32,
    heads: tl.int32,
    width: tl.int32,
) -> None:
    """Each program multiplies one shrunk row by some columns of LoRA's B, and adds the result to the output."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    columns = tl.arange(0, BLOCK_N)
    entry = table + tl.load(lora_indices + row // heads) * ENTRY
    if tl.load(entry + RANK) == 0:
        return
    # A block of columns has a span of three numbers: its first row in B, its first rank, and how many ranks it has.
    span = tl.load(entry + SPANS).to(tl.pointer_type(tl.int32)) + 3 * block
    b_rows = find_factor(entry + UP, experts, row, heads) + tl.load(span) * BLOCK_N
    first_rank = row * max_rank + tl.load(span + 1)
    acc = tl.full((BLOCK_N,), 0.0, tl.float32)
    for rank in range(tl.load(span + 2)):
        acc += tl.load(shrunk + first_rank + rank) * tl.load(b_rows + rank * BLOCK_N + columns)
    outputs = block * BLOCK_N + columns
    out_ptrs = out + row // heads * token_stride + row % heads * head_stride + outputs
    tl.store(out_ptrs, tl.load(out_ptrs, mask=outputs < width) + acc, mask=outputs < width)


def add_lora(
    launch: Launcher, x: Tensor, bank: Bank, lora_indices: Tensor, out: Tensor, experts: Tensor | None = None
) -> Tensor:
    """Add each row's LoRA term to `out`. For an MoE layer, `experts` [T, top_k] names each row's expert."""
    _, outputs, inputs, max_rank = bank.shape
    heads = out.shape[1] if out.ndim == 3 else 1
    shrunk = out.new_empty(len(out) * heads, max_rank)
    common = {
        "table": bank.table,
        "lora_indices": lora_indices,
        "experts": experts,
        "shrunk": shrunk,
        "max_rank": max_rank,
        "heads": heads,
    }
    launch(
        low_rank_down_kernel,
        (len(shrunk), max_rank // layout.RANKS),
        LIST_CONFIG,
        x=x,
        token_stride=x.stride(0),
        head_stride=x.stride(1) if x.ndim > 1 else 0,
        **common,
        width=inputs,
        IS_EMBEDDING=not x.is_floating_point(),
    )
    launch(
        low_rank_up_kernel,
        (len(shrunk), cdiv(outputs, layout.COLUMNS)),
        EXPAND_CONFIG,
        out=out,
        token_stride=out.stride(0),
        head_stride=out.stride(1),
        **common,
        width=outputs,
    )
    return out


@implements(Ops.low_rank)
def low_rank(launch: Launcher, x: Tensor, bank: Bank, adapters: Tensor, total: Tensor) -> None:
    add_lora(launch, x, bank, adapters, total)

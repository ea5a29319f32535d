"""Rounding attention's queries to the dtype of `tl.dot`'s operands (the dots' type), through memory.

Hopper's tensor cores take an operand from shared memory only if it is loaded as it is used. A query that was rounded on
its way would go through the registers at every key tile, and the dots could no longer overlap.

GQA's queries are small beside a split's keys, so each program rounds its own. MLA's are not, and get a launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, head_arguments, head_row_ptrs, kernel
from latentserve.kernels.triton.runtime.numerics import load_rows, store_rows


@triton.jit
def round_queries(query_rows: tl.tensor, row_mask: tl.tensor, scratch_rows: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Copy a block of queries to rows of the program's own, and return those."""
    columns = tl.arange(0, triton.next_power_of_2(E))
    queries = load_rows(query_rows, row_mask, columns, E)
    tl.debug_barrier()  # every warp has read the last block
    store_rows(scratch_rows, row_mask, columns, E, queries)
    tl.debug_barrier()
    return scratch_rows


@kernel
def join_queries_kernel(
    latent_ptr: tl.tensor,
    LATENT_STRIDE: tl.constexpr,
    latent_head_units: tl.int32,
    LATENT_UNIT: tl.constexpr,
    rope_ptr: tl.tensor,
    ROPE_STRIDE: tl.constexpr,
    rope_head_units: tl.int32,
    ROPE_UNIT: tl.constexpr,
    out_ptr: tl.tensor,
    num_tokens: tl.int32,
    H: tl.constexpr,
    R: tl.constexpr,
    E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PADDED_R: tl.constexpr,
    PADDED_E: tl.constexpr,
) -> None:
    pairs = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    tokens = pairs // H
    heads = pairs % H
    row_mask = tokens < num_tokens
    latent_columns = tl.arange(0, PADDED_R)
    rope_columns = tl.arange(0, PADDED_E)
    out_rows = out_ptr + pairs.to(tl.int64) * (R + E)
    latent_rows = head_row_ptrs(latent_ptr, LATENT_STRIDE, latent_head_units, LATENT_UNIT, tokens, heads)
    rope_rows = head_row_ptrs(rope_ptr, ROPE_STRIDE, rope_head_units, ROPE_UNIT, tokens, heads)
    store_rows(out_rows, row_mask, latent_columns, R, load_rows(latent_rows, row_mask, latent_columns, R))
    store_rows(out_rows + R, row_mask, rope_columns, E, load_rows(rope_rows, row_mask, rope_columns, E))


def join_queries(launch: Launcher, q_latent: Tensor, q_rope: Tensor) -> Tensor:
    """Lay out queries as cache rows are, in the dots' type. q_latent [T, H, R], q_rope [T, H, E] -> [T, H, R + E]."""
    num_tokens, heads, rank = q_latent.shape
    rope_width = q_rope.shape[2]
    config = policy.head_rows_config(rank)
    out = q_latent.new_empty((num_tokens, heads, rank + rope_width), dtype=launch.dtype)
    launch(
        join_queries_kernel,
        (cdiv(num_tokens * heads, config.block_m),),
        config,
        **head_arguments("latent", q_latent),
        **head_arguments("rope", q_rope),
        out_ptr=out,
        num_tokens=num_tokens,
        H=heads,
        R=rank,
        E=rope_width,
        BLOCK_M=config.block_m,
        PADDED_R=policy.padded(rank),
        PADDED_E=policy.padded(rope_width),
    )
    return out

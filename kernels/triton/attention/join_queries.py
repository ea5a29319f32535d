"""Laying out absorbed queries as cache rows are: the latent, then the rope, in the products' type.

Attention reads each query once for every split. Hopper's tensor cores also take an operand from shared memory only if
it is loaded as it is used; a query rounded inside the attention kernel would fill the registers instead.
"""

import triton.language as tl
from torch import Tensor

from latentserve.kernels.triton.runtime.launch import Launcher, blocks, head_rows, kernel, strided
from latentserve.kernels.triton.runtime.numerics import load_rows, store_rows
from latentserve.kernels.triton.runtime.policy import latent_tiles, padded


@kernel
def join_queries_kernel(
    q_latent_ptr: tl.tensor,
    LATENT_STRIDE: tl.constexpr,
    latent_step: tl.int32,
    LATENT_UNIT: tl.constexpr,
    q_rope_ptr: tl.tensor,
    ROPE_STRIDE: tl.constexpr,
    rope_step: tl.int32,
    ROPE_UNIT: tl.constexpr,
    out_ptr: tl.tensor,
    num_tokens: tl.int32,
    H: tl.constexpr,
    R: tl.constexpr,
    E: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_R: tl.constexpr,
    PADDED_E: tl.constexpr,
) -> None:
    pairs, latent, rope = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_R), tl.arange(0, PADDED_E)
    tokens, heads = pairs // H, pairs % H
    out_rows, live = out_ptr + pairs.to(tl.int64) * (R + E), tokens < num_tokens
    latent_rows = head_rows(q_latent_ptr, LATENT_STRIDE, latent_step, LATENT_UNIT, tokens, heads)
    rope_rows = head_rows(q_rope_ptr, ROPE_STRIDE, rope_step, ROPE_UNIT, tokens, heads)
    store_rows(out_rows, live, latent, R, load_rows(latent_rows, live, latent, R))
    store_rows(out_rows + R, live, rope, E, load_rows(rope_rows, live, rope, E))


def join_queries(launch: Launcher, q_latent: Tensor, q_rope: Tensor) -> Tensor:
    """q_latent [T, H, R], q_rope [T, H, E] -> [T, H, R + E]."""
    (tokens, heads, rank), rope_width = q_latent.shape, q_rope.shape[2]
    tiles, out = (
        latent_tiles(rank or rope_width),
        q_latent.new_empty((tokens, heads, rank + rope_width), dtype=launch.dtype),
    )
    operands = *strided(q_latent), *strided(q_rope), out, tokens
    sizes = heads, rank, rope_width, tiles.rows, padded(rank), padded(rope_width)
    launch(join_queries_kernel, (blocks(tokens * heads, tiles.rows),), tiles, *operands, *sizes)
    return out

"""Looking up rows of a matrix."""

import triton.language as tl
from torch import Tensor

from latentserve.kernels.triton.runtime.launch import Launcher, blocks, kernel
from latentserve.kernels.triton.runtime.numerics import load_rows, store_rows
from latentserve.kernels.triton.runtime.policy import row_tiles


@kernel
def embed_kernel(
    token_ids: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: tl.int32,
    OUT_STRIDE: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = tokens < num_tokens
    ids = tl.load(token_ids + tokens, mask=live, other=0).to(tl.int64)
    store_rows(out_ptr + tokens * OUT_STRIDE, live, columns, C, load_rows(table_ptr + ids * C, live, columns, C))


def embed(launch: Launcher, token_ids: Tensor, table: Tensor, out: Tensor) -> Tensor:
    tokens, width = out.shape
    tiles = row_tiles(width)
    grid = blocks(tokens, tiles.rows), blocks(width, tiles.columns)
    launch(embed_kernel, grid, tiles, token_ids, table, out, tokens, out.stride(0), width, tiles.rows, tiles.columns)
    return out

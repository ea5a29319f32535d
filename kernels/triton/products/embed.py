"""Looking up rows of a matrix."""

import triton.language as tl
from torch import Tensor

from latentserve.kernels.blocks import HADAMARD_SIZE
from latentserve.kernels.operands import Matrix
from latentserve.kernels.triton.products.blocks import inputs_at, widened
from latentserve.kernels.triton.products.weights import layout_of
from latentserve.kernels.triton.runtime.launch import Launcher, blocks, kernel
from latentserve.kernels.triton.runtime.numerics import load_rows, store_rows
from latentserve.kernels.triton.runtime.policy import MIN_TILE, Tiles, row_tiles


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
    LAYOUT: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = tokens < num_tokens
    ids = tl.load(token_ids + tokens, mask=live, other=0).to(tl.int64)
    if LAYOUT is None:
        values = load_rows(table_ptr + ids * C, live, columns, C)
    else:
        values = tl.trans(widened(table_ptr, tl.program_id(1) * COLUMNS, ids, live, C, LAYOUT))
    store_rows(out_ptr + tokens * OUT_STRIDE, live, inputs_at(table_ptr, columns, C, LAYOUT), C, values)


def embed(launch: Launcher, token_ids: Tensor, table: Matrix, out: Tensor) -> Tensor:
    (tokens, width), layout = out.shape, layout_of(table)
    tiles = Tiles(MIN_TILE, HADAMARD_SIZE) if layout else row_tiles(width)
    grid, sizes = (blocks(tokens, tiles.rows), blocks(width, tiles.columns)), (width, tiles.rows, tiles.columns)
    launch(embed_kernel, grid, tiles, token_ids, table.values, out, tokens, out.stride(0), *sizes, layout)
    return out

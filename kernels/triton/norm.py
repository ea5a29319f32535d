"""RMSNorm and, with a bias, LayerNorm. The linear and cache kernels call the same two steps."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.operands import Norm
from latentserve.kernels.triton.runtime.launch import Launcher, blocks, kernel
from latentserve.kernels.triton.runtime.numerics import load_rows, store_rows, widen
from latentserve.kernels.triton.runtime.policy import row_tiles


@triton.jit
def sum_rows(x: tl.tensor, IN_PAIRS: tl.constexpr) -> tl.tensor:
    """Sum each row in the order of its register layout or, IN_PAIRS, as a tree that no layout changes."""
    if IN_PAIRS and x.shape[1] > 2:
        total = sum_rows(tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2), IN_PAIRS)
    else:
        total = tl.sum(x, 1)
    return total


@triton.jit
def measure(
    rows: tl.tensor,
    live: tl.tensor,
    eps: tl.tensor,
    CENTRED: tl.constexpr,
    C: tl.constexpr,
    STEP: tl.constexpr,
    IN_PAIRS: tl.constexpr,
) -> tl.tuple:
    """Each row's mean, or 0 unless CENTRED, and the reciprocal of its spread about that."""
    mean = tl.full(rows.shape, 0.0, tl.float32)
    if CENTRED:
        sums = tl.full((rows.shape[0], STEP), 0.0, tl.float32)
        for first in range(0, C, STEP):
            sums += widen(load_rows(rows, live, first + tl.arange(0, STEP), C))
        mean = sum_rows(sums, IN_PAIRS) / C
    squares = tl.full((rows.shape[0], STEP), 0.0, tl.float32)
    for first in range(0, C, STEP):
        columns = first + tl.arange(0, STEP)
        x = tl.where(columns[None, :] < C, widen(load_rows(rows, live, columns, C)) - mean[:, None], 0.0)
        squares += x * x
    return mean, tl.rsqrt(sum_rows(squares, IN_PAIRS) / C + eps)


@triton.jit
def normalise(
    x: tl.tensor, spread: tl.tuple, gain_ptr: tl.tensor, shift_ptr: tl.tensor, columns: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Apply what `measure` found to some columns of the rows."""
    mean, scale = spread
    x = (widen(x) - mean[:, None]) * scale[:, None] * tl.load(gain_ptr + columns, mask=columns < C, other=0.0)[None, :]
    if shift_ptr is not None:
        x += tl.load(shift_ptr + columns, mask=columns < C, other=0.0)[None, :]
    return x


@triton.jit
def norm_rows(
    rows: tl.tensor,
    out_rows: tl.tensor,
    live: tl.tensor,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    eps: tl.tensor,
    C: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # The layout follows the type stored. The fused cache write stores bf16 and the spliced one fp32, yet they agree.
    spread = measure(rows, live, eps, shift_ptr is not None, C, STEP, IN_PAIRS=True)
    for first in range(0, C, STEP):
        columns = first + tl.arange(0, STEP)
        x = load_rows(rows, live, columns, C)
        store_rows(out_rows, live, columns, C, normalise(x, spread, gain_ptr, shift_ptr, columns, C))


@kernel
def norm_kernel(
    x_ptr: tl.tensor,
    X_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    eps: tl.float32,
    num_tokens: tl.int32,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows, out_rows = x_ptr + tokens * X_STRIDE, out_ptr + tokens * OUT_STRIDE
    norm_rows(rows, out_rows, tokens < num_tokens, gain_ptr, shift_ptr, eps, C, STEP)


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, Tensor | None, float]:
    """`gain_ptr`, `shift_ptr` and `eps`."""
    return (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)


def apply_norm(launch: Launcher, x: Tensor, norm: Norm, out: Tensor) -> Tensor:
    tokens, width = x.shape
    tiles = row_tiles(width)
    operands = x, x.stride(0), out, out.stride(0), *norm_arguments(norm)
    launch(norm_kernel, (blocks(tokens, tiles.rows),), tiles, *operands, tokens, width, tiles.rows, tiles.columns)
    return out

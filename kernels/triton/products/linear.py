"""The matrix product, with its norm, bias, gate and residual. The projections and the experts share its loop.

A narrow matrix's depth is cut into splits, by its shape alone. They are added in order, by one program or by a second
launch, so a row's sum does not depend on how many rows there are.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.operands import Matrix, Norm
from latentserve.kernels.triton.elementwise import gated
from latentserve.kernels.triton.norm import apply_norm, measure, norm_arguments, normalise
from latentserve.kernels.triton.products.blocks import inputs_at, widened
from latentserve.kernels.triton.products.weights import layout_of
from latentserve.kernels.triton.runtime.launch import Launcher, blocks, kernel
from latentserve.kernels.triton.runtime.numerics import dot, load_rows, narrow, store_rows, widen
from latentserve.kernels.triton.runtime.policy import (
    FUSED_NORM_WIDTH,
    Tiles,
    depth_splits,
    product_tiles,
    row_tiles,
    widening_tiles,
)


@triton.jit
def load_weights(
    weight_ptr: tl.tensor,
    first: tl.tensor,
    outputs: tl.tensor,
    wanted: tl.tensor,
    C: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """[DEPTH, outputs], from the place `first` of the depth."""
    if LAYOUT is None:
        tile = tl.trans(load_rows(weight_ptr + outputs.to(tl.int64) * C, wanted, first + tl.arange(0, DEPTH), C))
    else:
        tile = narrow(widened(weight_ptr, first, outputs, wanted, C, LAYOUT), weight_ptr.dtype.element_ty)
    return tile


@triton.jit
def products(
    rows: tl.tensor,
    live: tl.tensor,
    weight_ptr: tl.tensor,
    outputs: tl.tensor,
    begin: tl.tensor,
    norm: tl.tuple,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    GATE: tl.constexpr,
) -> tl.tuple:
    """x @ weight.T over SPAN inputs from `begin`, in order, for some outputs and for their up-projections."""
    y = tl.full((rows.shape[0], outputs.shape[0]), 0.0, tl.float32)
    up = y
    for first in range(0, SPAN, DEPTH):
        inputs = inputs_at(weight_ptr, begin + first + tl.arange(0, DEPTH), C, LAYOUT)
        x = load_rows(rows, live, inputs, C)
        if gain_ptr is not None:
            x = normalise(x, norm, gain_ptr, shift_ptr, inputs, C)
        x = narrow(x, weight_ptr.dtype.element_ty)
        y = dot(x, load_weights(weight_ptr, begin + first, outputs, outputs < N, C, DEPTH, LAYOUT), y)
        if GATE is not None:
            up = dot(x, load_weights(weight_ptr, begin + first, outputs + N, outputs < N, C, DEPTH, LAYOUT), up)
    return y, up


@triton.jit
def activate(
    y: tl.tensor, up: tl.tensor, bias_ptr: tl.tensor, outputs: tl.tensor, N: tl.constexpr, GATE: tl.constexpr
) -> tl.tensor:
    if bias_ptr is not None:
        y += tl.load(bias_ptr + outputs, mask=outputs < N)[None, :]
        if GATE is not None:
            up += tl.load(bias_ptr + N + outputs, mask=outputs < N)[None, :]
    if GATE is not None:
        y = gated(y, up, GATE)
    return y


@triton.jit
def multiply(
    rows: tl.tensor,
    live: tl.tensor,
    weight_ptr: tl.tensor,
    outputs: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    GATE: tl.constexpr = None,
    bias_ptr: tl.tensor = None,
) -> tl.tensor:
    """gate(x @ weight.T) for some `outputs`, where x's rows start at the pointers `rows`."""
    y, up = products(rows, live, weight_ptr, outputs, 0, None, None, None, N, C, C, DEPTH, LAYOUT, GATE)
    return activate(y, up, bias_ptr, outputs, N, GATE)


@triton.jit
def deliver(
    y: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    outputs: tl.tensor,
    residual_ptr: tl.tensor,
    RESIDUAL_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    N: tl.constexpr,
) -> None:
    if residual_ptr is not None:
        y += widen(load_rows(residual_ptr + tokens * RESIDUAL_STRIDE, live, outputs, N))
    store_rows(out_ptr + tokens * OUT_STRIDE, live, outputs, N, y)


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
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    eps: tl.float32,
    parts_ptr: tl.tensor,
    num_tokens: tl.int32,
    GATE: tl.constexpr,
    SPLITS: tl.constexpr,
    N: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """A program takes all splits of the depth or, where the grid has a third axis, one, for `add_splits_kernel`."""
    SPAN: tl.constexpr = (C + SPLITS * DEPTH - 1) // (SPLITS * DEPTH) * DEPTH
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    rows, live, norm = x_ptr + tokens * X_STRIDE, tokens < num_tokens, None
    if gain_ptr is not None:
        norm = measure(rows, live, eps, shift_ptr is not None, C, DEPTH, IN_PAIRS=False)
    if SPLITS == 1:
        y, up = products(rows, live, weight_ptr, outputs, 0, norm, gain_ptr, shift_ptr, N, C, C, DEPTH, LAYOUT, GATE)
    else:
        y = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        up = y
        for split in tl.range(tl.program_id(2), SPLITS, tl.num_programs(2), disable_licm=True):
            begin = split * SPAN
            part, _ = products(
                rows, live, weight_ptr, outputs, begin, norm, gain_ptr, shift_ptr, N, C, SPAN, DEPTH, LAYOUT, None
            )
            y += part
        if tl.num_programs(2) > 1:
            store_rows(parts_ptr + (tokens * SPLITS + tl.program_id(2)) * N, live, outputs, N, y)
            return
    y = activate(y, up, bias_ptr, outputs, N, GATE)
    deliver(y, tokens, live, outputs, residual_ptr, RESIDUAL_STRIDE, out_ptr, OUT_STRIDE, N)


@kernel
def add_splits_kernel(
    parts_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    RESIDUAL_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    bias_ptr: tl.tensor,
    num_tokens: tl.int32,
    SPLITS: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    outputs, live = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tokens < num_tokens
    y = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for split in range(SPLITS):
        y += load_rows(parts_ptr + (tokens * SPLITS + split) * N, live, outputs, N)
    y = activate(y, y, bias_ptr, outputs, N, None)
    deliver(y, tokens, live, outputs, residual_ptr, RESIDUAL_STRIDE, out_ptr, OUT_STRIDE, N)


def plan_product(launch: Launcher, weight: Matrix) -> tuple[Tiles, dict[str, Any]]:
    """The tiles for a weight, and the constants that tell a kernel of both."""
    outputs, inputs, layout = weight.outputs, weight.shape[-1], layout_of(weight)
    tiles = product_tiles(launch.card, weight.values.itemsize, outputs, inputs, bool(weight.gated))
    tiles = widening_tiles(tiles) if layout else tiles
    sizes = {"N": outputs, "C": inputs, "ROWS": tiles.rows, "COLUMNS": tiles.columns, "DEPTH": tiles.depth}
    return tiles, sizes | {"LAYOUT": layout}


def linear(
    launch: Launcher, x: Tensor, weight: Matrix, norm: Norm | None, residual: Tensor | None, out: Tensor
) -> Tensor:
    if norm and x.shape[1] > FUSED_NORM_WIDTH:
        x, norm = apply_norm(launch, x, norm, x.new_empty(x.shape, dtype=weight.values.dtype)), None
    tiles, sizes = plan_product(launch, weight)
    (tokens, inputs), outputs = x.shape, weight.outputs
    splits = depth_splits(tiles, outputs, inputs, bool(weight.gated))
    apart = splits > 1 and tokens <= 2 * tiles.rows  # more tokens fill the card by themselves
    parts = x.new_empty((tokens * apart, splits, outputs), dtype=torch.float32) if splits > 1 else None
    grid = blocks(tokens, tiles.rows), blocks(outputs, tiles.columns), splits if apart else 1
    ends = residual, 0 if residual is None else residual.stride(0), out, out.stride(0)
    parameters = weight.values, weight.bias, *norm_arguments(norm)
    launch(linear_kernel, grid, tiles, x, x.stride(0), *ends, *parameters, parts, tokens, weight.gate, splits, **sizes)
    if apart:
        tiles = row_tiles(outputs)
        grid = blocks(tokens, tiles.rows), blocks(outputs, tiles.columns), 1
        shape = splits, outputs, tiles.rows, tiles.columns
        launch(add_splits_kernel, grid, tiles, parts, *ends, weight.bias, tokens, *shape)
    return out

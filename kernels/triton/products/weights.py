"""Weights on the card: plain rows in the type of the product that reads them, or blocks."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from latentserve.kernels.blocks import Blocks
from latentserve.kernels.operands import Gate, Matrix
from latentserve.kernels.triton.products.blocks import Layout, views


@dataclass(frozen=True, kw_only=True)
class Coded(Matrix):
    """Its values are a buffer for each matrix."""

    layout: Layout
    each: Blocks  # with no memory
    count: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.each.shape if self.count is None else (self.count, *self.each.shape)

    def widened(self) -> Matrix:
        matrices = [self.each.with_parts(views(buffer, self.layout, self.each)).values() for buffer in self.values]
        return Matrix(torch.stack(matrices).view(self.shape), self.bias, self.gated, self.opened)


def layout_of(weight: Matrix) -> Layout | None:
    return weight.layout if isinstance(weight, Coded) else None


def pack(matrix: Matrix, dtype: torch.dtype, device: torch.device) -> Matrix:
    return Matrix(matrix.values.to(device, dtype).contiguous(), _on_card(matrix.bias, device), matrix.gated)


def pack_stack(
    matrices: Iterable[Tensor],
    count: int,
    gated: Gate | bool,
    bias: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Matrix:
    stack = torch.empty(0)
    for index, matrix in enumerate(matrices):
        if index == 0:
            stack = torch.empty(count, *matrix.shape, dtype=dtype, device=device)
        stack[index] = matrix
    return pack(Matrix(stack, bias, gated), dtype, device)


def pack_blocks(
    matrices: Iterable[Blocks],
    count: int | None,
    gated: Gate | bool,
    bias: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Coded:
    first = next(matrices := iter(matrices))
    layout, each = Layout.of(first), first.with_parts({name: own.to("meta") for name, own in first.parts.items()})
    buffers = torch.empty(count or 1, layout.size // dtype.itemsize, dtype=dtype, device=device)
    for buffer, matrix in zip(buffers, chain([first], matrices), strict=True):
        for name, view in views(buffer, layout, each).items():
            view.copy_(matrix.parts[name])
    return Coded(buffers, _on_card(bias, device), gated, layout=layout, each=each, count=count)


def _on_card(bias: Tensor | None, device: torch.device) -> Tensor | None:
    return None if bias is None else bias.to(device, torch.float32).contiguous()

"""Weights on the card: plain rows in the type of the product that reads them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from latentserve.kernels.operands import Gate, Matrix


def pack(matrix: Matrix, dtype: torch.dtype, device: torch.device) -> Matrix:
    bias = None if matrix.bias is None else matrix.bias.to(device, torch.float32).contiguous()
    return Matrix(matrix.values.to(device, dtype).contiguous(), bias, matrix.gated)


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

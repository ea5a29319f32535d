"""The reference backend, which the others are checked against.

torch's GEMMs change their order of summation with the batch, so this backend is not batch-invariant.
"""

from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.blocks import Blocks
from latentserve.kernels.dispatch import Shapes, kernels_in
from latentserve.kernels.operands import Gate, Matrix
from latentserve.kernels.reference import attention, elementwise, gemm, recurrence, sampler
from latentserve.kernels.reference.elementwise import at_least_fp32


class ReferenceBackend(Backend):
    """A backend in plain torch, whose packed weight is just a `Matrix`. Subclass it to try a kernel of your own."""

    name = "reference"
    plain_torch = True
    kernels = kernels_in(attention, elementwise, gemm, recurrence, sampler)

    @property
    def bytes_per_weight(self) -> float:
        return 4

    def pack(self, matrix: Matrix, *, exact: bool = False) -> Matrix:
        Shapes(self, "pack").matrix(matrix)
        bias = None if matrix.bias is None else at_least_fp32(matrix.bias).to(self.device)
        return Matrix(at_least_fp32(matrix.values).to(self.device), bias, matrix.gated)

    def pack_stack(
        self, matrices: Iterable[Tensor], count: int, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Matrix:
        return self.pack(Matrix(torch.stack(list(matrices)), bias, gated))

    def pack_blocks(
        self, matrices: Iterable[Blocks], count: int | None, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Matrix:
        """Keep FP8 and NVFP4 as they are, as the largest models come in them. Dequantise the others once, for speed."""
        checked = Shapes(self, "pack_blocks").quantized_stack(matrices, count)
        first = next(checked)
        matrices = chain([first], checked)
        if not (first.form.fp8 or first.form.fp8_factors):
            return super().pack_blocks(matrices, count, gated=gated, bias=bias)
        kept = tuple(
            matrix.with_parts({name: self.keep(part) for name, part in matrix.parts.items()}) for matrix in matrices
        )
        shape = first.shape if count is None else (count, *first.shape)
        bias = None if bias is None else self.keep(at_least_fp32(bias))
        return gemm.QuantizedMatrix(torch.empty(shape, device="meta"), bias, gated, matrices=kept)

    def unpack(self, weight: Matrix) -> Matrix:
        return gemm.dequantized(weight)

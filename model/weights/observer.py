"""A stand-in for a backend, which rounds each of a layer's matrices as that matrix's inputs pass through it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.blocks import Blocks, Calibrator
from latentserve.kernels.operands import Matrix, Norm, Routing
from latentserve.kernels.ops import Weight
from latentserve.model.weights.source import WeightSource, dequantized
from latentserve.model.weights.specs import Matrices


class Observer:
    """The layer runs unquantised, once. A weight that is to be rounded is still its need, and is read only now."""

    def __init__(self, plain: Backend, calibrator: Calibrator, source: WeightSource) -> None:
        self.plain, self.calibrator, self.source = plain, calibrator, source
        self.rounded = defaultdict[str, list[Blocks]](list)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)

    def linear(self, x: Tensor, weight: Weight, *, norm: Norm | None = None, **options: Any) -> Tensor:
        if not isinstance(weight, Matrices):
            return self.plain.linear(x, weight, norm=norm, **options)
        return self._multiply(self.plain.norm(x, norm) if norm else x, weight, next(self._each(weight)), **options)

    def experts(
        self, x: Tensor, routing: Routing, gate_up: Matrices, down: Matrices, residual: Tensor | None
    ) -> Tensor:
        """An expert is rounded for the tokens that chose it."""
        total = torch.zeros_like(x) if residual is None else residual.clone()
        for expert, (first, second) in enumerate(zip(self._each(gate_up), self._each(down), strict=True)):
            tokens, places = torch.where(routing.experts == expert)
            result = self._multiply(self._multiply(x[tokens], gate_up, first), down, second)
            total[tokens] += result * routing.weights[tokens, places, None]
        return total

    def _each(self, need: Matrices) -> Iterator[Matrix]:
        bias = need.bias(self.source)
        for index, values in enumerate(need.values(self.source)):
            yield Matrix(
                dequantized(values), bias[index] if need.count and bias is not None else bias, need.gate or False
            )

    def _multiply(self, x: Tensor, need: Matrices, matrix: Matrix, **options: Any) -> Tensor:
        self.rounded[need.name].append(self.calibrator.round(matrix.values, x))
        return self.plain.linear(x, self.plain.pack(matrix), **options)

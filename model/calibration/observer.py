"""A stand-in for a backend, which rounds each of a layer's matrices as that matrix's inputs pass through it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.contract import Backend, Weight
from latentserve.kernels.operands import Matrix, Norm, Routing
from latentserve.kernels.rounding import Calibrator, Rounded


@dataclass
class Waiting:
    matrices: Iterable[Matrix]  # a stack's are read only as they are needed
    rounded: list[Rounded] = field(default_factory=list)


class Observer:
    """The layer runs unquantised, once."""

    def __init__(self, plain: Backend, calibrator: Calibrator) -> None:
        self.plain, self.calibrator = plain, calibrator
        self.weights: list[Waiting] = []  # in the order of packing

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)

    def pack(self, matrix: Matrix, *, exact: bool = False) -> Weight:
        return self.plain.pack(matrix, exact=True) if exact else self._wait([matrix])

    def pack_stack(self, matrices: Iterable[Tensor], count: int, *, gated: bool = False) -> Weight:
        return self._wait(Matrix(values, gated=gated) for values in matrices)

    def linear(self, x: Tensor, weight: Weight, *, norm: Norm | None = None, **options: Any) -> Tensor:
        if not isinstance(weight, Waiting):
            return self.plain.linear(x, weight, norm=norm, **options)
        (matrix,) = weight.matrices
        return self._multiply(self.plain.norm(x, norm) if norm else x, matrix, weight, **options)

    def experts(self, x: Tensor, routing: Routing, gate_up: Waiting, down: Waiting, residual: Tensor) -> Tensor:
        """An expert is rounded for the tokens that chose it."""
        total = residual.clone()
        for expert, (first, second) in enumerate(zip(gate_up.matrices, down.matrices, strict=True)):
            tokens, places = torch.where(routing.experts == expert)
            result = self._multiply(self._multiply(x[tokens], first, gate_up), second, down)
            total[tokens] += result * routing.weights[tokens, places, None]
        return total

    def _wait(self, matrices: Iterable[Matrix]) -> Waiting:
        self.weights.append(Waiting(matrices))
        return self.weights[-1]

    def _multiply(self, x: Tensor, matrix: Matrix, weight: Waiting, **options: Any) -> Tensor:
        weight.rounded.append(self.calibrator.round(matrix.values, x))
        return self.plain.linear(x, self.plain.pack(matrix), **options)

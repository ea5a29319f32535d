"""Calibrating int4: an interceptor quantises each of a layer's matrices as that matrix's inputs pass through it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.blocks import Blocks, Calibrator
from latentserve.kernels.interceptor import Call, Interceptor
from latentserve.kernels.operands import Matrix, Norm, Routing
from latentserve.model.weights.source import WeightSource, dequantized
from latentserve.model.weights.specs import MatrixSpec


class Observer(Interceptor):
    """Runs a layer once, unquantised. A weight to quantise arrives as its spec, and is read when an op uses it."""

    def __init__(self, host: Backend, calibrator: Calibrator, source: WeightSource) -> None:
        super().__init__(host)
        self.host = host
        self.calibrator = calibrator
        self.source = source
        self.quantized = defaultdict[str, list[Blocks]](list)  # by a weight's name: its matrix, or each expert's

    def intercept(self, call: Call) -> Any:
        if not any(isinstance(weight, MatrixSpec) for weight in call.weights):
            return call()
        if call.method == "linear":
            return self._linear(**call.arguments)
        if call.method == "experts":
            return self._experts(**call.arguments)
        raise NotImplementedError(f"{call.method} reads a weight that is to be quantised, and cannot be calibrated.")

    def _linear(self, x: Tensor, weight: MatrixSpec, *, norm: Norm | None = None, **options: Any) -> Tensor:
        if norm:
            x = self.host.norm(x, norm)
        return self._quantize_and_run(x, weight, next(self._read(weight)), **options)

    def _experts(
        self, x: Tensor, routing: Routing, gate_up: MatrixSpec, down: MatrixSpec, residual: Tensor | None
    ) -> Tensor:
        """Quantise each expert for the tokens that chose it."""
        total = torch.zeros_like(x) if residual is None else residual.clone()
        matrices = zip(self._read(gate_up), self._read(down), strict=True)
        for expert, (gate_up_matrix, down_matrix) in enumerate(matrices):
            tokens, choices = torch.where(routing.experts == expert)
            activations = self._quantize_and_run(x[tokens], gate_up, gate_up_matrix)
            result = self._quantize_and_run(activations, down, down_matrix)
            total[tokens] += result * routing.weights[tokens, choices, None]
        return total

    def _read(self, spec: MatrixSpec) -> Iterator[Matrix]:
        """Read a weight's matrix, or its experts' one at a time."""
        biases = spec.bias(self.source)
        for index, values in enumerate(spec.values(self.source)):
            bias = biases[index] if spec.count and biases is not None else biases
            yield Matrix(dequantized(values), bias, spec.gate or False)

    def _quantize_and_run(self, x: Tensor, spec: MatrixSpec, matrix: Matrix, **options: Any) -> Tensor:
        self.quantized[spec.name].append(self.calibrator.round(matrix.values, x))
        return self.host.linear(x, self.host.pack(matrix), **options)

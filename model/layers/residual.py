"""What goes from layer to layer, and the norms around a branch that adds to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.operands import Norm
from latentserve.kernels.ops import Ops, Weight


class HiddenStates(NamedTuple):
    x: Tensor  # [T, C] the residual stream
    layer_inputs: Tensor | None = None  # [T, layers, P] if each layer has an embedding of its own
    chosen: Tensor | None = None  # [T, top_k] the keys that the latest indexer chose

    def rows(self, rows: slice) -> "HiddenStates":
        return HiddenStates(self.x[rows], *(None if part is None else part[rows] for part in self[1:]))

    @staticmethod
    def joined(flows: Sequence["HiddenStates"]) -> "HiddenStates":
        parts: list[Any] = [None if own[0] is None else torch.cat(own) for own in zip(*flows, strict=True)]
        return HiddenStates(*parts)


@dataclass(frozen=True, eq=False)
class Norms:
    before: Norm | None
    after: Norm | None

    def close(self, backend: Ops, x: Tensor, inner: Tensor, weight: Weight) -> Tensor:
        """x + after(inner @ weight.T)."""
        if not self.after:
            return backend.linear(inner, weight, residual=x)
        return self.add(backend, x, backend.linear(inner, weight))

    def add(self, backend: Ops, x: Tensor, result: Tensor) -> Tensor:
        """x + after(result)."""
        return backend.scale(backend.norm(result, self.after) if self.after else result, residual=x)

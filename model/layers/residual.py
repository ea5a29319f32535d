"""The residual stream that goes from layer to layer, and the norms around a branch that adds to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.operands import Norm
from latentserve.kernels.ops import Ops, Weight


class HiddenStates(NamedTuple):
    """All that one layer hands to the next, and so all that one pipeline stage sends to the next."""

    x: Tensor  # [T, C] fp32: the residual stream
    per_layer_inputs: Tensor | None = None  # [T, layers, P]: Gemma 4's per-layer embeddings
    topk_indices: Tensor | None = None  # [T, top_k]: the keys that the latest sparse-attention indexer picked
    deepstack: Tensor | None = None  # [T, D, C]: what Qwen3-VL's images add to the output of each of the next D layers

    def rows(self, rows: slice) -> "HiddenStates":
        """Return the states of some of the tokens."""
        return HiddenStates(self.x[rows], *(None if tensor is None else tensor[rows] for tensor in self[1:]))

    @staticmethod
    def concat(chunks: Sequence["HiddenStates"]) -> "HiddenStates":
        """Concatenate the states of consecutive chunks of tokens."""
        fields: list[Any] = [None if field[0] is None else torch.cat(field) for field in zip(*chunks, strict=True)]
        return HiddenStates(*fields)


@dataclass(frozen=True, eq=False)
class BranchNorms:
    """The norms of a residual branch, x + post(f(pre(x))). Llama has only `pre`, OLMo only `post`, and Gemma both."""

    pre: Norm | None = None
    post: Norm | None = None

    def project_and_add(self, ops: Ops, residual: Tensor, activations: Tensor, weight: Weight) -> Tensor:
        """End a branch with its output projection: residual + post(activations @ weight.T)."""
        if not self.post:
            return ops.linear(activations, weight, residual=residual)
        return self.add(ops, residual, ops.linear(activations, weight))

    def add(self, ops: Ops, residual: Tensor, output: Tensor) -> Tensor:
        """End a branch whose output is already projected: residual + post(output)."""
        return ops.scale(ops.norm(output, self.post) if self.post else output, residual=residual)

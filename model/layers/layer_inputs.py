"""An embedding for each layer, as Gemma 4 has, and the branch that lets a layer's own into the stream."""

import math
from dataclasses import dataclass

from torch import Tensor

from latentserve.kernels.operands import Gate, Norm
from latentserve.kernels.ops import Ops, Weight
from latentserve.model.layers.residual import Norms
from latentserve.model.spec import LayerInputsSpec, ModelSpec
from latentserve.model.weights.specs import Place


@dataclass(frozen=True, eq=False)
class LayerInputs:
    """(norm(x @ projection.T / sqrt(C)) + sqrt(P) * table[token]) / sqrt(2), for each layer."""

    width: int
    table: Weight
    projection: Weight
    norm: Norm

    @classmethod
    def needing(cls, spec: ModelSpec, width: int, at: Place) -> "LayerInputs":
        return cls(
            width=width,
            table=at.linear("embed_tokens_per_layer", spec.vocab_size, len(spec.layers) * width, precision="8 bits"),
            projection=at.linear("per_layer_model_projection", len(spec.layers) * width, at.hidden, precision="8 bits"),
            norm=at.norm("per_layer_projection_norm", width, eps=at.eps * at.hidden, factor=math.sqrt(0.5)),
        )

    def forward(self, backend: Ops, token_ids: Tensor, x: Tensor) -> Tensor:
        """token_ids [T], and their embeddings x [T, C] -> [T, layers, P]."""
        own = backend.embed(token_ids, self.table)
        projected = backend.linear(x, self.projection, out=backend.empty(*own.shape))
        each = projected.view(-1, self.width)
        backend.norm(each, self.norm, out=each)
        return backend.scale(own, math.sqrt(self.width / 2), residual=projected).unflatten(1, (-1, self.width))


@dataclass(frozen=True, eq=False)
class InputBranch:
    layer: int
    gate: Gate
    norms: Norms
    w_gate: Weight
    w_out: Weight

    @classmethod
    def needing(cls, spec: LayerInputsSpec, at: Place, layer: int) -> "InputBranch":
        w_gate = at.linear("per_layer_input_gate", spec.width, at.hidden)
        w_out = at.linear("per_layer_projection", at.hidden, spec.width)
        return cls(layer, spec.gate, Norms(None, at.norm("post_per_layer_input_norm")), w_gate, w_out)

    def forward(self, backend: Ops, x: Tensor, layer_inputs: Tensor | None) -> Tensor:
        assert layer_inputs is not None
        inner = backend.gate(backend.linear(x, self.w_gate), layer_inputs[:, self.layer], self.gate)
        return self.norms.close(backend, x, inner, self.w_out)

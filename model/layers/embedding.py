"""What comes before the layers and after them: the token embedding, Gemma 4's per-layer embeddings, and the LM head."""

import math
from typing import NamedTuple

from torch import Tensor

from latentserve.kernels.ops import Ops
from latentserve.model.layers.residual import BranchNorms, HiddenStates
from latentserve.model.spec import ModelSpec, PerLayerEmbeddingSpec
from latentserve.model.weights.scope import WeightScope
from latentserve.model.weights.specs import LinearSpec, Rows


def vocabulary_matrix(spec: ModelSpec, module: str) -> LinearSpec:
    """Return the weight spec of "model.embed_tokens" or "lm_head"."""
    return LinearSpec((Rows(module, spec.vocab_size),), spec.hidden_size, precision="8 bits")


class ImageEmbeddings(NamedTuple):
    """A vision tower's outputs, which take the place of some tokens' embeddings."""

    rows: Tensor  # [n] int64: those tokens' rows in the batch
    values: Tensor  # [n, 1 + D, C] fp32: each one's embedding, and then what it adds to each of the first D layers
    pad_token_id: int | None = None  # if set, the token whose per-layer embeddings they take


class Embedding:
    """Turns token ids into the first layer's hidden states."""

    def __init__(self, spec: ModelSpec, weights: WeightScope) -> None:
        self.weight = weights.load(vocabulary_matrix(spec, "model.embed_tokens"))
        self.scale = spec.embedding_scale
        self.per_layer = None
        if spec.per_layer_embedding:
            self.per_layer = PerLayerEmbedding(spec, spec.per_layer_embedding.width, weights)

    def forward(self, ops: Ops, token_ids: Tensor, images: ImageEmbeddings | None = None) -> HiddenStates:
        """token_ids [T] int32 -> x [T, C]. With `images`, torch copies rows, so the call cannot be recorded."""
        if images and images.pad_token_id is not None:
            token_ids = token_ids.index_fill(0, images.rows, images.pad_token_id)
        x = ops.embed(token_ids, self.weight)
        if self.scale != 1:
            x = ops.scale(x, self.scale)
        deepstack = None
        if images:
            x.index_copy_(0, images.rows, images.values[:, 0])
            if depth := images.values.shape[1] - 1:
                # Adding minus zero changes no value's bits, not even a zero's.
                deepstack = x.new_full((len(x), depth, x.shape[1]), -0.0)
                deepstack.index_copy_(0, images.rows, images.values[:, 1:])
        per_layer_inputs = self.per_layer.forward(ops, token_ids, x) if self.per_layer else None
        return HiddenStates(x, per_layer_inputs, deepstack=deepstack)


class LMHead:
    """The final norm and the projection to logits. A `tied` head shares the embedding's packed matrix."""

    def __init__(self, spec: ModelSpec, weights: WeightScope, *, tied: bool) -> None:
        self.norm = weights.norm("norm", factor=spec.logits_scale)
        self.weight = weights.load(vocabulary_matrix(spec, "model.embed_tokens" if tied else "lm_head"))
        self.logits_cap = spec.logits_cap

    def forward(self, ops: Ops, x: Tensor, out: Tensor | None = None) -> Tensor:
        """x [n, C] -> logits [n, vocabulary]."""
        logits = ops.linear(x, self.weight, norm=self.norm, out=out)
        return ops.cap(logits, self.logits_cap, out=logits) if self.logits_cap else logits


class PerLayerEmbedding:
    """Gemma 4's extra input of width P for each layer.

    It is (norm(x @ projection.T / sqrt(C)) + sqrt(P) * table[token]) / sqrt(2). The first division is folded into the
    norm's epsilon, and the last into the norm's weight and the table's scale.
    """

    def __init__(self, spec: ModelSpec, width: int, weights: WeightScope) -> None:
        all_layers = len(spec.layers) * width
        self.width = width
        self.table = weights.linear("embed_tokens_per_layer", spec.vocab_size, all_layers, precision="8 bits")
        self.projection = weights.linear("per_layer_model_projection", all_layers, spec.hidden_size, precision="8 bits")
        self.norm = weights.norm(
            "per_layer_projection_norm", width, eps=spec.norm_eps * spec.hidden_size, factor=math.sqrt(0.5)
        )

    def forward(self, ops: Ops, token_ids: Tensor, x: Tensor) -> Tensor:
        """token_ids [T] and their embeddings x [T, C] -> [T, layers, P]."""
        looked_up = ops.embed(token_ids, self.table)
        projected = ops.linear(x, self.projection, out=ops.empty(*looked_up.shape))
        by_layer = projected.view(-1, self.width)
        ops.norm(by_layer, self.norm, out=by_layer)
        total = ops.scale(looked_up, math.sqrt(self.width / 2), residual=projected)
        return total.unflatten(1, (-1, self.width))


class PerLayerInputBranch:
    """The third residual branch of a Gemma 4 layer, which gates that layer's own embedding into the residual."""

    def __init__(self, spec: PerLayerEmbeddingSpec, weights: WeightScope, layer_index: int) -> None:
        self.layer_index = layer_index
        self.gate = spec.gate
        self.norms = BranchNorms(post=weights.norm("post_per_layer_input_norm"))
        self.w_gate = weights.linear("per_layer_input_gate", spec.width, weights.hidden_size)
        self.w_out = weights.linear("per_layer_projection", weights.hidden_size, spec.width)

    def forward(self, ops: Ops, x: Tensor, per_layer_inputs: Tensor | None) -> Tensor:
        """x [T, C] and per_layer_inputs [T, layers, P] -> [T, C]."""
        assert per_layer_inputs is not None
        activations = ops.gate(ops.linear(x, self.w_gate), per_layer_inputs[:, self.layer_index], self.gate)
        return self.norms.project_and_add(ops, x, activations, self.w_out)

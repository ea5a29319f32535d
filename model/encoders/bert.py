"""BERT's modules. Its attention is the decoder's GQA with no RoPE, and each LayerNorm follows its residual branch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch
from latentserve.kernels.ops import Ops
from latentserve.model.encoders.spec import BertSpec
from latentserve.model.layers.gqa import GqaAttention
from latentserve.model.layers.kv_cache import AttentionCache
from latentserve.model.layers.residual import BranchNorms, HiddenStates
from latentserve.model.layers.rope import RopeTables
from latentserve.model.spec import GqaSpec, MlpSpec, ModelSpec
from latentserve.model.weights.scope import WeightScope
from latentserve.model.weights.source import WeightSource
from latentserve.model.weights.specs import TensorShapes, WeightSpec


@dataclass(frozen=True)
class TableSpec(WeightSpec[Tensor]):
    """An embedding table as it is stored. No GEMM reads it, so it is not packed."""

    name: str
    rows: int
    width: int

    @property
    def tensors(self) -> TensorShapes:
        return {self.name: (self.rows, self.width)}

    def load(self, source: WeightSource, backend: Backend) -> Tensor:
        return source.tensor(self.name, self.rows, self.width).to(backend.device)


class BertEmbedding:
    """The normed sum of a token's word, token-type and position embeddings."""

    def __init__(self, model: ModelSpec, spec: BertSpec, weights: WeightScope) -> None:
        def table(kind: str, rows: int) -> Tensor:
            return weights.load(
                TableSpec(weights.name(f"embeddings.{kind}_embeddings.weight"), rows, model.hidden_size)
            )

        self.words = table("word", model.vocab_size)
        self.token_types = table("token_type", spec.token_types)
        self.positions = table("position", model.max_positions)
        self.norm = weights.norm("embeddings.LayerNorm", bias=True)
        self.pad_token_id = spec.pad_token_id

    def forward(self, ops: Ops, token_ids: Tensor, token_types: Tensor, positions: Tensor) -> Tensor:
        """Embed packed texts, in which positions count from each text's start. Each argument is [T] -> [T, C]."""
        if self.pad_token_id is not None:
            # RoBERTa counts a text's tokens other than padding, from pad_token_id + 1. Padding is at pad_token_id.
            counted = (token_ids != self.pad_token_id).int()
            counts = counted.cumsum(0)
            text_start = torch.arange(len(positions), device=positions.device) - positions
            count_in_text = counts - counts[text_start] + counted[text_start]
            positions = count_in_text * counted + self.pad_token_id
        x = self.words.index_select(0, token_ids).float()
        x += self.token_types.index_select(0, token_types.clamp(max=len(self.token_types) - 1))
        x += self.positions.index_select(0, positions)
        return ops.norm(x, self.norm, out=x)


class BertLayer:
    """One post-norm transformer layer, with a GELU MLP."""

    def __init__(self, model: ModelSpec, index: int, weights: WeightScope, ropes: RopeTables) -> None:
        attention = model.layers[index].mixer
        mlp = model.layers[index].feed_forward
        assert isinstance(attention, GqaSpec) and isinstance(mlp, MlpSpec)
        weights = weights / f"layers.{index}"
        self.attention = GqaAttention(attention, weights / "self_attn", BranchNorms(), ropes)
        self.attention_norm = weights.norm("attention.output.LayerNorm", bias=True)
        self.up = weights.linear("intermediate.dense", mlp.width, model.hidden_size, bias=True)
        self.down = weights.linear("output.dense", model.hidden_size, mlp.width, bias=True)
        self.mlp_norm = weights.norm("output.LayerNorm", bias=True)

    def forward(self, ops: Ops, hidden: HiddenStates, batch: Batch, cache: AttentionCache) -> HiddenStates:
        x = self.attention.forward(ops, hidden, batch, cache).x
        x = ops.norm(x, self.attention_norm, out=x)
        activations = ops.linear(x, self.up)
        x = ops.linear(ops.gelu(activations, out=activations), self.down, residual=x)
        return HiddenStates(ops.norm(x, self.mlp_norm, out=x))

    def write_kv(self, ops: Ops, hidden: HiddenStates, batch: Batch, cache: AttentionCache) -> None:
        self.attention.write_kv(ops, hidden.x, batch, cache)


class Classifier:
    """A reranker's head: a dense layer, tanh, and one logit."""

    def __init__(self, weights: WeightScope) -> None:
        hidden_size = weights.hidden_size
        self.dense = weights.linear("pooler.dense", hidden_size, hidden_size, bias=True, precision="exact")
        self.out = weights.linear("classifier", 1, hidden_size, bias=True, precision="exact")

    def forward(self, ops: Ops, cls_states: Tensor) -> Tensor:
        """The hidden state of each text's first token [B, C] -> [B, 1]."""
        pooled = ops.cap(ops.linear(cls_states, self.dense), 1.0)  # a soft cap at 1 is tanh
        return ops.linear(pooled, self.out)

"""BERT's layers. Its attention is the decoder's grouped one, with no rope, and each norm follows its branch."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import Norm
from latentserve.kernels.ops import Ops, Weight
from latentserve.model.encoders.spec import BertSpec
from latentserve.model.layers.gqa import GroupedAttention
from latentserve.model.layers.kv_cache import AttentionCache
from latentserve.model.layers.layer import root_of
from latentserve.model.layers.residual import HiddenStates, Norms
from latentserve.model.spec import GqaSpec, MlpSpec, ModelSpec
from latentserve.model.weights.specs import Need, Place, Shapes, Supply


@dataclass(frozen=True)
class Table(Need):
    """As it is stored. Nothing is multiplied by it, so it is not packed."""

    name: str
    rows: int
    width: int

    @property
    def tensors(self) -> Shapes:
        return {self.name: (self.rows, self.width)}

    def load(self, supply: Supply) -> Tensor:
        return supply.source.tensor(self.name, self.rows, self.width).to(supply.backend.device)


@dataclass(frozen=True, eq=False)
class Embeddings:
    words: Tensor
    types: Tensor
    places: Tensor
    norm: Norm
    padding: int | None

    @classmethod
    def needing(cls, model: ModelSpec, spec: BertSpec) -> "Embeddings":
        at, rows = root_of(model) / "embeddings", (model.vocab_size, spec.token_types, model.max_positions)
        names = (f"{at.at}.{name}_embeddings.weight" for name in ("word", "token_type", "position"))
        tables: list[Any] = [Table(name, count, at.hidden) for name, count in zip(names, rows, strict=True)]
        return cls(tables[0], tables[1], tables[2], _layer_norm(at), spec.padding)

    def forward(self, backend: Ops, token_ids: Tensor, types: Tensor, places: Tensor) -> Tensor:
        """Each is [T], and a place counts from its text's start."""
        if self.padding is not None:
            counted = (token_ids != self.padding).int()
            counts, first = counted.cumsum(0), torch.arange(len(places), device=places.device) - places
            places = (counts - counts[first] + counted[first]) * counted + self.padding
        x = self.words.index_select(0, token_ids).float()
        x += self.types.index_select(0, types.clamp(max=len(self.types) - 1))
        return backend.norm(x.add_(self.places.index_select(0, places)), self.norm, out=x)


@dataclass(frozen=True, eq=False)
class BertLayer:
    attention: GroupedAttention
    after_attention: Norm
    up: Weight
    down: Weight
    after_mlp: Norm

    @classmethod
    def needing(cls, model: ModelSpec, number: int) -> "BertLayer":
        at, attention, mlp = (
            root_of(model) / f"layers.{number}",
            model.mixers[number],
            model.layers[number].feed_forward,
        )
        assert isinstance(attention, GqaSpec) and isinstance(mlp, MlpSpec)
        return cls(
            attention=GroupedAttention.needing(attention, at / "self_attn", Norms(None, None)),
            after_attention=_layer_norm(at / "attention.output"),
            up=at.linear("intermediate.dense", mlp.width, at.hidden, bias=True),
            down=at.linear("output.dense", at.hidden, mlp.width, bias=True),
            after_mlp=_layer_norm(at / "output"),
        )

    def forward(self, backend: Ops, flow: HiddenStates, batch: Batch, cache: AttentionCache) -> HiddenStates:
        x = self.attention.forward(backend, flow, batch, cache).x
        inner = backend.linear(backend.norm(x, self.after_attention, out=x), self.up)
        x = backend.linear(backend.gelu(inner, out=inner), self.down, residual=x)
        return HiddenStates(backend.norm(x, self.after_mlp, out=x))

    def write(self, backend: Ops, flow: HiddenStates, batch: Batch, cache: AttentionCache) -> None:
        self.attention.write(backend, flow.x, batch, cache)


@dataclass(frozen=True, eq=False)
class Classifier:
    dense: Weight
    out: Weight

    @classmethod
    def needing(cls, model: ModelSpec) -> "Classifier":
        at = root_of(model)
        sizes = {"pooler.dense": at.hidden, "classifier": 1}
        return cls(*(at.linear(name, n, at.hidden, bias=True, precision="exact") for name, n in sizes.items()))

    def forward(self, backend: Ops, firsts: Tensor) -> Tensor:
        """Each text's first row [B, C] -> [B, 1]."""
        return backend.linear(backend.cap(backend.linear(firsts, self.dense), 1.0), self.out)


def _layer_norm(at: Place) -> Any:
    return replace(at.norm("LayerNorm"), bias=at.vector("LayerNorm.bias", at.hidden))

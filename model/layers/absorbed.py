"""The two halves of MLA's `kv_b_proj`, as the absorbed form takes them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.operands import Shape, Support
from latentserve.kernels.ops import Weight
from latentserve.model.sources.stored import widened
from latentserve.model.weights.needs import Linear, Need, Shapes, Supply


class Absorbed(NamedTuple):
    w_k: Weight
    w_v: Weight
    support: Support | None


@dataclass(frozen=True)
class Halves(Need):
    kv_b: Linear
    q: Linear  # whose zeros say which rope columns a head uses
    shape: Shape
    interleaved: bool

    @property
    def tensors(self) -> Shapes:
        return self.kv_b.tensors

    def load(self, supply: Supply) -> Absorbed:
        kv_b, q = (widened(next(need.values(supply.source))) for need in (self.kv_b, self.q))
        w_k, w_v = kv_b.unflatten(0, (self.shape.heads, -1)).split(
            [self.shape.nope_width, self.shape.value_width], dim=1
        )
        support = find_support(q, w_k, w_v, self.shape, interleaved=self.interleaved)
        return Absorbed(supply.backend.pack_heads(w_k), supply.backend.pack_heads(w_v.mT), support)


def find_support(q: Tensor, w_k: Tensor, w_v: Tensor, shape: Shape, *, interleaved: bool) -> Support | None:
    """The cache columns that each head uses, or None if all use all. w_k [H, D, R], w_v [H, V, R]."""
    rope = q.any(dim=1).unflatten(0, (shape.heads, -1))[:, shape.nope_width :]
    pairs, within_pair = (rope.unflatten(1, (-1, 2)), 2) if interleaved else (rope.unflatten(1, (2, -1)), 1)
    rotated = pairs.any(dim=within_pair, keepdim=True).expand_as(pairs).flatten(1)  # a turn mixes a pair's columns
    keys, values = torch.cat([w_k.any(dim=1), rotated], dim=1), w_v.any(dim=1)
    return None if keys.all() and values.all() else Support(keys, values)

"""One layer of the decoder."""

from dataclasses import dataclass

from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.contract import Backend
from latentserve.kernels.operands import Rope
from latentserve.model.attention import LatentAttention
from latentserve.model.cache import LayerCache
from latentserve.model.checkpoint import Weights
from latentserve.model.config import ModelConfig
from latentserve.model.feed_forward import Experts, Mlp, load_feed_forward
from latentserve.model.grouped_attention import GroupedAttention


@dataclass(frozen=True, eq=False)
class Layer:
    attention: LatentAttention | GroupedAttention
    feed_forward: Mlp | Experts

    def forward(self, backend: Backend, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """x [T, C] -> [T, C]. `backend` is the one that packed the weights, or a wrapper around it."""
        return self.feed_forward.forward(backend, self.attention.forward(backend, x, batch, cache))


@dataclass(frozen=True)
class Blueprint:
    """All that a layer is made from, but for its weights."""

    config: ModelConfig
    rope: Rope
    expanded: bool = False
    spliced: bool = False

    def build(self, backend: Backend, weights: Weights, number: int) -> Layer:
        parts = backend, weights, self.config, number
        attention: LatentAttention | GroupedAttention
        if self.config.family.attention == "latent":
            attention = LatentAttention(*parts, self.rope, expanded=self.expanded, spliced=self.spliced)
        else:
            attention = GroupedAttention(*parts, self.rope)
        return Layer(attention, load_feed_forward(*parts))

"""The decoder: token ids to hidden states, and hidden states to logits.

Expanded prefill aside, a pass only calls kernels and takes views, so that `Backend.step` can record and replay it.
"""

from dataclasses import dataclass

from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.contract import Backend
from latentserve.model.layers.cache import Cache, Pages, TokenBytes, new_cache, token_bytes
from latentserve.model.layers.ends import Ends
from latentserve.model.layers.layer import Layer
from latentserve.model.layers.rope import Ropes
from latentserve.model.spec import ModelSpec


@dataclass(frozen=True, eq=False)
class Decoder:
    spec: ModelSpec
    backend: Backend
    ropes: Ropes
    ends: Ends
    layers: tuple[Layer, ...]
    expands_prompts: bool
    int8_cache: bool
    weights_digest: str

    @property
    def token_bytes(self) -> TokenBytes:
        return token_bytes(self.spec, self.backend.dtype, self.int8_cache)

    def new_cache(self, pages: int, page_size: int, window_pages: int = 0, states: int = 1) -> Cache:
        return new_cache(self.backend, self.spec, Pages(pages, window_pages, states), page_size, self.int8_cache)

    def forward(self, token_ids: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """token_ids [T] int32 -> [T, C] fp32, before the final norm. `ropes` must cover the positions."""
        flow = self.ends.embed(self.backend, token_ids)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            flow = layer.forward(self.backend, flow, batch, layer_cache)
        return flow.x

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """hidden [n, C] -> [n, vocabulary]."""
        return self.ends.logits(self.backend, hidden, out)

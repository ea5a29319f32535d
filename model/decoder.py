"""The decoder: token ids to hidden states, and hidden states to logits.

Expanded prefill aside, a pass only calls kernels and takes views, so that `Backend.step` can record and replay it.
"""

from dataclasses import dataclass, field

from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch
from latentserve.kernels.ops import Ops
from latentserve.model.adapters.adapting import Banks, LoRAInterceptor
from latentserve.model.layers.embedding import Ends
from latentserve.model.layers.kv_cache import CacheSize, KVCache, new_cache
from latentserve.model.layers.layer import DecoderLayer
from latentserve.model.layers.residual import HiddenStates
from latentserve.model.layers.rope import RopeTables
from latentserve.model.pipeline import ModelPart
from latentserve.model.spec import ModelSpec


@dataclass(frozen=True, eq=False)
class Decoder:
    spec: ModelSpec
    part: ModelPart
    backend: Backend
    ropes: RopeTables
    ends: Ends
    layers: tuple[DecoderLayer, ...]  # of its part
    expands_prompts: bool
    int8_cache: bool
    weights_digest: str
    banks: Banks = field(default_factory=dict)

    def new_cache(self, pages: int, page_size: int, window_pages: int = 0, states: int = 1) -> KVCache:
        sizes = CacheSize(pages, window_pages, states), page_size, self.int8_cache
        return tuple(new_cache(self.backend, self.spec, self.part.layers, *sizes))

    def acting(self, adapters: Tensor | None, backend: Ops | None = None) -> Ops:
        """Its backend, or a wrapper around that, for rows that have these places in its banks."""
        backend = backend or self.backend
        return backend if adapters is None else LoRAInterceptor(backend, self.backend.opened, self.banks, adapters)

    def forward(
        self, token_ids: Tensor, batch: Batch, cache: KVCache, arriving: HiddenStates | None = None
    ) -> HiddenStates:
        """token_ids [T] int32 -> x [T, C] fp32, before the final norm. `ropes` must cover the positions.

        A later part of a model goes on from what is `arriving` from the one before.
        """
        backend = self.acting(batch.adapters)
        flow = arriving or self.ends.embed(backend, token_ids)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            flow = layer.forward(backend, flow, batch, layer_cache)
        return flow

    def logits(self, hidden: Tensor, adapters: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """hidden [n, C] -> [n, vocabulary]."""
        return self.ends.logits(self.acting(adapters), hidden, out)

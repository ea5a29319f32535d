"""The decoder: token ids to hidden states, and hidden states to logits.

A forward pass only calls ops and takes views, so `Backend.step` can record and replay it. The exception is MLA's
expanded (not absorbed) prefill.
"""

from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch
from latentserve.kernels.ops import Ops
from latentserve.model.layers.embedding import Embedding, ImageEmbeddings, LMHead
from latentserve.model.layers.kv_cache import CacheSize, KVCache, allocate_caches
from latentserve.model.layers.layer import DecoderLayer
from latentserve.model.layers.mla import MlaOptions
from latentserve.model.layers.mtp import MtpHead
from latentserve.model.layers.residual import HiddenStates
from latentserve.model.layers.rope import RopeTables
from latentserve.model.lora.interceptor import Banks, LoRAInterceptor
from latentserve.model.pipeline import ModelPart
from latentserve.model.spec import MlaSpec, ModelSpec
from latentserve.model.weights.specs import LoadedWeights


@dataclass(frozen=True, eq=False)
class Decoder:
    """A loaded model or, under pipeline parallelism, the part of it that this process holds. `load.py` makes one."""

    spec: ModelSpec
    part: ModelPart
    backend: Backend
    ropes: RopeTables
    embedding: Embedding | None
    layers: tuple[DecoderLayer, ...]
    lm_head: LMHead | None
    mla_options: MlaOptions
    int8_cache: bool
    weights: LoadedWeights  # every weight that the modules above hold, by its spec
    weights_digest: str
    banks: Banks = field(default_factory=dict)  # the LoRA adapters that a batch may name
    mtp_head: MtpHead | None = None  # it only proposes draft tokens, so its weights are not among `weights`

    @cached_property
    def expands_prompts(self) -> bool:
        """Whether prompt chunks take MLA's expanded form, in which case their steps cannot be recorded."""
        return self.mla_options.expanded and any(isinstance(mixer, MlaSpec) for mixer in self.spec.mixers)

    def new_cache(self, pages: int, page_size: int, window_pages: int = 0, states: int = 1) -> KVCache:
        """Allocate a KV cache for the layers that this decoder holds. `CacheSize` explains the counts."""
        size = CacheSize(pages, window_pages, states)
        return tuple(allocate_caches(self.backend, self.spec, self.part.layers, size, page_size, self.int8_cache))

    def ops_for(self, adapters: Tensor | None, inner: Ops | None = None) -> Ops:
        """Return ops that add each row's LoRA delta. adapters [T] index `banks`, and None means that no row has one.

        The ops wrap `inner`, which defaults to the backend.
        """
        inner = inner or self.backend
        return inner if adapters is None else LoRAInterceptor(inner, self.backend.opened, self.banks, adapters)

    def forward(
        self, token_ids: Tensor, batch: Batch, cache: KVCache, hidden: HiddenStates | None = None
    ) -> HiddenStates:
        """Run the layers, and return the hidden states before the final norm. token_ids [T] int32.

        A later pipeline stage passes the `hidden` states of the stage before. `ropes` must cover the positions.
        """
        ops = self.ops_for(batch.adapters)
        if hidden is None:
            hidden = self.embed(ops, token_ids)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            hidden = layer.forward(ops, hidden, batch, layer_cache)
        return hidden

    def logits(self, x: Tensor, adapters: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Compute logits, with each row's LoRA adapter. x [n, C] -> [n, vocabulary]."""
        return self.apply_lm_head(self.ops_for(adapters), x, out)

    def final_hidden_states(self, x: Tensor) -> Tensor:
        """Apply the final norm, to give what transformers calls `last_hidden_state`. x [n, C] -> [n, C]."""
        assert self.lm_head, "only the last pipeline stage has the final norm"
        return self.backend.norm(x, self.lm_head.norm) / self.spec.logits_scale  # which the norm's weight holds

    def embed(self, ops: Ops, token_ids: Tensor, images: ImageEmbeddings | None = None) -> HiddenStates:
        assert self.embedding, "only the first pipeline stage has the embedding"
        return self.embedding.forward(ops, token_ids, images)

    def apply_lm_head(self, ops: Ops, x: Tensor, out: Tensor | None = None) -> Tensor:
        assert self.lm_head, "only the last pipeline stage has the LM head"
        return self.lm_head.forward(ops, x, out)

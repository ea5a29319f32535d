"""The decoder: token ids to hidden states, and hidden states to logits.

Expanded prefill aside, a pass only calls kernels and takes views, so that `Backend.step` can record and replay it.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend, Weight
from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import Norm
from latentserve.model.attention import Attention
from latentserve.model.cache import Cache, LayerCache
from latentserve.model.checkpoint import Checkpoint, DummyWeights, Weights
from latentserve.model.config import ModelConfig, ModelError
from latentserve.model.feed_forward import Experts, Mlp, load_feed_forward


@dataclass(frozen=True, eq=False)
class Layer:
    attention: Attention
    feed_forward: Mlp | Experts

    def forward(self, backend: Backend, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """x [T, C] -> [T, C]. `backend` is the one that packed the weights, or a wrapper around it."""
        return self.feed_forward.forward(backend, self.attention.forward(backend, x, batch, cache))


@dataclass(frozen=True, eq=False)
class Decoder:
    config: ModelConfig
    backend: Backend
    embedding: Weight
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Weight
    expands_prompts: bool

    @classmethod
    def load(
        cls,
        folder: Path | str,
        backend: Backend,
        *,
        prefill_form: str = "absorbed",
        cache_write: str = "fused",
        dummy: bool = False,
    ) -> "Decoder":
        """Read and pack a checkpoint. With `dummy`, the weights are random and only config.json is read."""
        if prefill_form not in ("absorbed", "expanded"):
            raise ModelError(f"Unknown prefill form {prefill_form!r}. Choose absorbed or expanded.")
        if cache_write not in ("fused", "spliced"):
            raise ModelError(f"Unknown cache write {cache_write!r}. Choose fused or spliced.")
        config, expanded, spliced = ModelConfig.read(folder), prefill_form == "expanded", cache_write == "spliced"
        if config.sparse and expanded:
            raise ModelError("A model with sparse attention has no expanded prefill. Use --prefill-form absorbed.")

        weights = DummyWeights() if dummy else Checkpoint(Path(folder))
        # The largest matrices go first, while there is room for their unpacked copies.
        embedding, head = _pack_vocabulary(backend, weights, config)
        rope = config.rope.build(config.max_positions, backend.device)
        layers = tuple(
            Layer(
                Attention(backend, weights, config, layer, rope, expanded=expanded, spliced=spliced),
                load_feed_forward(backend, weights, config, layer),
            )
            for layer in range(config.num_layers)
        )
        final_norm = weights.norm("model.norm", config.hidden_size, config.rms_norm_eps, backend.device)
        if isinstance(weights, Checkpoint):
            weights.refuse_unread(config.num_layers)
        return cls(config, backend, embedding, layers, final_norm, head, expanded)

    @property
    def cache_bytes_per_token(self) -> int:
        shape, indexer = self.config.shape, self.config.indexer
        width = shape.rank + shape.rope_width + (indexer.width if indexer else 0)
        return len(self.layers) * width * self.backend.dtype.itemsize

    def new_cache(self, pages: int, page_size: int) -> Cache:
        shape, indexer = self.config.shape, self.config.indexer
        return tuple(
            LayerCache(
                rows=self.backend.new_cache(pages, page_size, shape.rank + shape.rope_width),
                index_keys=self.backend.new_cache(pages, page_size, indexer.width) if indexer else None,
            )
            for _ in self.layers
        )

    def forward(self, token_ids: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """token_ids [T] int32 -> [T, C] fp32, before the final norm. Positions must be below `max_positions`."""
        x = self.backend.embed(token_ids, self.embedding)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x = layer.forward(self.backend, x, batch, layer_cache)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """hidden [n, C] -> [n, vocabulary]."""
        return self.backend.linear(hidden, self.head, norm=self.final_norm)


def _pack_vocabulary(backend: Backend, weights: Weights, config: ModelConfig) -> tuple[Weight, Weight]:
    """The embedding and the head. As in transformers, a stored head that differs is used even if it is called tied."""
    shape = config.vocab_size, config.hidden_size
    table = weights.matrix("model.embed_tokens", *shape)
    tied = config.tied_head and (
        "lm_head.weight" not in weights or torch.equal(weights.matrix("lm_head", *shape).values, table.values)
    )
    embedding = backend.pack(table)
    del table
    return embedding, embedding if tied else backend.pack(weights.matrix("lm_head", *shape))
